"""Measure fleetcontrol on loopback. It needs Linux, a quiet machine, wrk, and what .ci/install-servers installs."""

import argparse
import os
import resource
import sys
from pathlib import Path

import pytest
from rich import print as show
from rich.table import Table

from tests.benchmarks import (
    comparing,
    flooding,
    gate,
    gateway,
    guarding,
    idling,
    narrowing,
    on_the_stack,
    pressure,
    reading,
    stampede,
    tripwires,
)

PARTS = {
    "etcd": comparing.compare,
    "idle": idling.idle,
    "guard": guarding.overhead,
    "pressure": pressure.pressure,
    "board": reading.read,
    "year": reading.year,
    "gate": gate.gate,
    "nginx": on_the_stack.behind_nginx,
    "stampede": stampede.stampede,
    "processes": guarding.real_guards,
    "flood": flooding.flood,
    "stack": on_the_stack.on_the_stack,
    "gateway": gateway.gateway,
    "tripwires": tripwires.tripwires,
    "narrow": narrowing.narrowing,
}
WITH_TARGETS = list(PARTS)[:4]


def parse():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"all, or any of {', '.join(PARTS)} (default: the first four)")
    parser.add_argument("--workers", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--minutes", type=int, default=2, help="of idling, and of each run with tripwires")
    parser.add_argument(
        "--litellm", metavar="PROGRAM", help="the litellm of another environment, to run beside the gateway"
    )
    parser.add_argument("--plots", type=Path, default=Path(".venv"), help="the folder for them (default: %(default)s)")
    options = parser.parse_args()
    options.workers.sort()
    options.parts = list(PARTS) if "all" in options.parts else options.parts or WITH_TARGETS
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part called {unknown.pop()}")
    if min(*options.workers, options.rounds, options.minutes) < 1:
        parser.error("each number must be at least 1")
    return options


def allow_connections(count):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < count + 2000:
        sys.exit(f"{count:,} workers need {count + 2000:,} open files, and `ulimit -Hn` allows {most:,}.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def main():
    options, table, missing = parse(), Table("measure", "figure", "target", "met"), []
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    allow_connections(options.workers[-1])
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for name in options.parts:
        print(f"{name}:", flush=True)
        try:
            for measure, value, target, met in PARTS[name](options):
                table.add_row(measure, value, target, {True: "yes", False: "NO", None: ""}[met])
        except pytest.skip.Exception as skipped:
            missing.append(f"'{name}' did not run: {skipped}")
    show(table)
    sys.exit("\n".join(missing) or 0)


main()
