"""`pause`, `stop` and `resume`."""

import sys
import time
from argparse import ArgumentParser
from typing import Any

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import seconds
from fleetcontrol.cli.remote import Remote, Unreachable
from fleetcontrol.cli.status import STATES, describe, print_workers, summary

_POLL_SECONDS = 0.25


def main(command: str, arguments: list[str]) -> int:
    parser = ArgumentParser(f"fleetcontrol {command}", description=f"{command.title()} a scope and all below it.")
    parser.add_argument("scope")
    parser.add_argument("--reason", required=True, metavar="TEXT")
    parser.add_argument("--wait", type=seconds, metavar="SECONDS", help="exit 1 unless all are accounted for by then")
    parser.add_argument("--decision-ref", default="", metavar="TEXT", help="a ticket or incident")
    if command != "stop":
        parser.add_argument("--seen-epoch", type=int, metavar="N", help="loosen only this record")
    options = parser.parse_args(arguments)

    remote, state, seen = Remote(), "run" if command == "resume" else command, getattr(options, "seen_epoch", None)
    if state == "run" and seen is None:
        seen = _agree_to_lift(remote, options.scope)
    record = remote.publish(
        scope=options.scope, state=state, reason=options.reason, decision_ref=options.decision_ref, seen_epoch=seen
    )
    print(f"Published {describe(record)}", flush=True)
    for warning in record.get("warnings", ()):
        print(warning, file=sys.stderr)
    if state == "run":
        _warn_if_still_halted(remote, record["scope"])
    return 0 if options.wait is None else _wait(remote, record, options.wait)


def _agree_to_lift(remote: Remote, scope: str) -> int | None:
    """The epoch of the record to lift. It goes with the resume, so that a halt published meanwhile is not lifted."""
    report = remote.get("reconciliation", scope=scope, limit=1)
    own = (each for each in report["records"] if (each["scope"], each["source"]) == (report["scope"], "local"))
    if (record := next(own, None)) is None or record["state"] == "run":
        return None
    epoch = int(record["stop_epoch"])
    if sys.stdin.isatty():
        print(f"This lifts {describe(record)}\nResume? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Failure("Nothing was resumed.")
    elif remote.get(f"epochs/{epoch}").get("overrules_you"):
        raise Failure(
            f"Nothing was resumed: someone else has published over your own record. In force is {describe(record)}\n"
            f"To lift that all the same, add --seen-epoch {epoch}."
        )
    else:
        print(f"Lifting {describe(record)}")
    return epoch


def _warn_if_still_halted(remote: Remote, scope: str) -> None:
    report = remote.get("reconciliation", scope=scope, limit=1)
    for record in report["records"]:
        if record["state"] != "run":
            print(f"It stays {STATES[record['state']]} under {describe(record)}", file=sys.stderr)
    for record in report.get("records_below", ()):
        print(f"{record['scope']} stays {STATES[record['state']]} under {describe(record)}", file=sys.stderr)


def _is_accounted_for(report: dict[str, Any]) -> bool:
    return any(report["counts"].values()) and not report["unaccounted"] and not report.get("backlog")


def _wait(remote: Remote, record: dict[str, Any], wait_before_refusing: float) -> int:
    deadline, said = time.monotonic() + wait_before_refusing, ""
    while True:
        report, last_chance = None, time.monotonic() >= deadline
        try:
            report = remote.get("reconciliation", scope=record["scope"], limit=20)
            progress = summary(report)
        except Unreachable as failure:
            if last_chance:
                raise
            progress = str(failure)
        if report and record["state"] != "run" and report["state"] == "run":
            raise Failure(f"{record['scope']} has been resumed meanwhile, so its workers may be acting.")
        if report and ((done := _is_accounted_for(report)) or last_chance):
            print_workers(report)
            return 0 if done else 1
        if progress != said:
            print(said := progress, file=sys.stderr)
        time.sleep(_POLL_SECONDS)
