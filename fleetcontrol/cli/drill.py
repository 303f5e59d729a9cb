"""`drill`."""

import json
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import positive
from fleetcontrol.cli.readiness import describe_finding
from fleetcontrol.cli.remote import Remote, Unreachable

_POLL_SECONDS = 0.25
_RESTART_SECONDS = 30
# By then the server has ended a rehearsal, or a roll call past its deadline, whatever went wrong.
_OVERRUN_SECONDS = 120


def main(command: str, arguments: list[str]) -> int:
    description = "Rehearse a halt with test workers. No real worker is halted. Exits 1 unless it passes."
    parser = ArgumentParser(f"fleetcontrol {command}", description=description)
    parser.add_argument("scope")
    parser.add_argument("--roll-call", action="store_true", help="instead, time the real workers' answers to a `run`")
    parser.add_argument("--wait", type=positive, metavar="SECONDS", help="a roll call's deadline (default: a halt's)")
    parser.add_argument("--json", action="store_true", help="print the API's last answer")
    options = parser.parse_args(arguments)
    if options.wait and not options.roll_call:
        parser.error("--wait goes with --roll-call")

    remote, kind = Remote(), "roll_call" if options.roll_call else "rehearsal"
    started = remote.post("drills", scope=options.scope, kind=kind, ack_within_seconds=options.wait)
    name = f"{kind.replace('_', ' ')} of {started['scope']}"
    print(f"Started drill {started['id']}, a {name}.", file=sys.stderr)
    shown: list[dict[str, Any]] = []
    for drill in _follow(remote, started, _OVERRUN_SECONDS + (options.wait or 3600) * options.roll_call):
        for finding in (each for each in drill["checks"] if each not in shown and each["detail"]):
            shown.append(finding)
            if finding["result"] == "waiting":
                print(finding["detail"], file=sys.stderr)
            else:
                print(describe_finding(finding), file=sys.stderr if options.json else sys.stdout, flush=True)
    print(json.dumps(drill, indent=2) if options.json else f"The {name} {'passed' if drill['passed'] else 'failed'}.")
    return 0 if drill["passed"] else 1


def _follow(remote: Remote, drill: dict[str, Any], wait_before_refusing: float) -> Iterator[dict[str, Any]]:
    """Yield each reading of a drill until it has ended, riding out a restart of the server."""
    started = heard = time.monotonic()
    while drill["passed"] is None:
        if time.monotonic() > started + wait_before_refusing:
            raise Failure(f"Drill {drill['id']} has not ended, so it has not passed. See the server's log.")
        time.sleep(_POLL_SECONDS)
        try:
            drill, heard = remote.get(f"drills/{drill['id']}"), time.monotonic()
        except Unreachable:
            if time.monotonic() > heard + _RESTART_SECONDS:
                raise
        yield drill
