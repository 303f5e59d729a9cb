"""`check-guard`, on the Node worker of the docs, on copies of it with one rule broken, and on the Python guard."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleetcontrol.demo.check_guard import CHECKS
from tests.installation import fleetcontrol
from tests.needs import node

EXAMPLE = (Path(__file__).parents[2] / "docs/examples/worker.mjs").read_text()
PYTHON = """
import os, urllib.request
from fleetcontrol.guard import Guard
with Guard() as guard:
    while True:
        with guard.action("send", "a check", wait=True):
            urllib.request.urlopen(os.environ["FLEETCONTROL_CHECK_URL"]).read()
"""
# The changes to the example, and the checks that they must fail.
BROKEN = [
    ({}, []),
    ({"sentAt + feed.lease_seconds": "Infinity"}, ["lease"]),
    ({" && inFlight === 0": ""}, ["claims-stay-claims"]),
    (
        {"epoch = 0, leaseEnds = -Infinity": "epoch = 0, leaseEnds = Infinity", "echoed === nonce && (": "true || ("},
        ["check-first", "no-accidental-resume", "lease"],
    ),
    ({'if (state !== "run" || ': "if ("}, ["claims-stay-claims", "no-action-after-halt", "no-accidental-resume"]),
]


def check(*command):
    ended = fleetcontrol("check-guard", "--", *command, timeout=240)
    found = re.findall(r"^(passed|FAILED|NOT CHECKED) +(\S+)$", ended.stdout, re.MULTILINE)
    assert [name for _, name in found] == list(CHECKS), ended.stdout + ended.stderr
    assert ended.returncode == any(result != "passed" for result, _ in found)
    return {name: result for result, name in found if result != "passed"}


def test_it_passes_good_workers_and_names_what_each_broken_one_breaks(tmp_path):
    commands, expected = [(sys.executable, "-c", PYTHON), ("true",)], [{}, dict.fromkeys(CHECKS, "NOT CHECKED")]
    for number, (changes, failing) in enumerate(BROKEN):
        source = EXAMPLE
        for old, new in changes.items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        (path := tmp_path / f"{number}.mjs").write_text(source)
        commands.append((node(), path))
        expected.append(dict.fromkeys(failing, "FAILED"))
    # Each spends most of its time watching.
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda command: check(*command), commands)) == expected
