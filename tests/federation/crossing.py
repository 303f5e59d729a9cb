"""Time a pause across three chained installations: `python -m tests.federation.crossing [ROUNDS]`."""

import logging
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from fleetcontrol.guard import Guard
from tests.installation import Installation
from tests.needs import eventually


def seconds_until(condition, since, every):
    while not condition():
        assert time.monotonic() < since + 60
        time.sleep(every)
    return time.monotonic() - since


def one_round(top, scope, guard):
    eventually(lambda: guard.state == "run")
    time.sleep(1)
    began = time.monotonic()
    top.publish(scope)
    down = seconds_until(lambda: guard.state == "pause", began, 0.002)
    back = seconds_until(lambda: top.verdicts(scope) == {"below": "claimed"}, began, 0.05)
    top.resume(scope)
    return down, back


def main(rounds):
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    logging.disable(logging.WARNING)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        installations = [Installation(folder / name) for name in "abc"]
        top, middle, bottom = stack.enter_context(ThreadPoolExecutor()).map(stack.enter_context, installations)
        (scope,) = {each.scope("fleet") for each in (top, middle, bottom)}
        for above, below in ((top, middle), (middle, bottom)):
            below.post("/upstreams", scope=scope, url=above.url, token=above.join_token(scope), worker_id="below")
        guard = stack.enter_context(Guard(bottom.url, bottom.join_token(scope)))
        timings = [one_round(top, scope, guard) for _ in range(rounds)]
    for name, seconds in zip(
        ("the bottom's worker is paused", "the top has the claim"), zip(*timings, strict=True), strict=True
    ):
        print(f"{name}: median {statistics.median(seconds):.3f} s, slowest {max(seconds):.3f} s")
    print(f"{rounds} rounds, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
