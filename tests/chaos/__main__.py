"""Run real guards and servers through seeded faults, and check the history against each promise."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from fleetcontrol.cli.arguments import positive
from tests.chaos.campaign import run
from tests.chaos.history import History
from tests.chaos.report import Report
from tests.chaos.sites import SITES
from tests.promises import BREAKAGES, broken_copy


def parse():
    parser = ArgumentParser("python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=secrets.randbelow(10**6), help="by default, a new one")
    add("--faults", type=positive, default=40, help="for each set-up (default: %(default)s)")
    add("--only", choices=SITES, help="one set-up, and not both in turn")
    add("--keep", action="store_true", help="keep the history and logs even if all is well")
    add("--check", type=Path, metavar="HISTORY", help="only check the history of an earlier run")
    promises = [promise for promise, *_ in BREAKAGES]
    add("--break", dest="broken", choices=promises, metavar="PROMISE", help="run on a copy that breaks this promise")
    return parser.parse_args()


def campaign(site, options):
    folder, say = Path(tempfile.mkdtemp(prefix=f"fleetcontrol-chaos-{site}-")), partial(print, flush=True)
    say(f"\n{site}: to deal the same faults again, give --only {site} --seed {options.seed} --faults {options.faults}")
    keep = True
    try:
        say(report := Report(run(site, folder, seed=options.seed, count=options.faults, say=say)))
        keep = options.keep or not report.passed
    except KeyboardInterrupt:
        keep = options.keep
        raise
    finally:
        say(f"The history and logs are in {folder}") if keep else shutil.rmtree(folder)
    return report.passed


def run_broken(options):
    arguments = ["--seed", options.seed, "--faults", options.faults, *(["--only", options.only] * bool(options.only))]
    with broken_copy(options.broken) as copy:
        command, env = [sys.executable, "-m", "tests.chaos", *map(str, arguments)], {"PYTHONPATH": str(copy)}
        with subprocess.Popen(command, cwd=copy, env=os.environ | env, process_group=0) as child:
            try:
                return child.wait() == 0
            finally:
                child.terminate()
                child.wait()


def main(options):
    if options.check:
        print(report := Report(History(options.check.read_text().splitlines())))
        return report.passed
    if options.broken:
        return run_broken(options)
    return all([campaign(site, options) for site in SITES if options.only in (None, site)])  # noqa: C419


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(not main(parse()))
    except KeyboardInterrupt:
        sys.exit("Interrupted. All that it started has been ended.")
