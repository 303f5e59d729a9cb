"""`pause`, `stop`, `resume` and `approve`."""

import sys
import time
from argparse import ArgumentParser
from typing import Any

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import positive, seconds
from fleetcontrol.cli.only import add_only, as_options, is_the_same, only_in
from fleetcontrol.cli.remote import Remote, Unreachable
from fleetcontrol.cli.status import STATES, describe, describe_resume, is_narrow, print_workers, summary

_POLL_SECONDS = 0.25


def main(command: str, arguments: list[str]) -> int:
    if command == "approve":
        return _approve(arguments)
    options = _parser(command).parse_args(arguments)
    remote, state, only = Remote(), "run" if command == "resume" else command, only_in(options)
    # Left out unless given, since a server of the first release knows none of these.
    care = {"only": only, "spare_percent": options.spare_percent, "over_seconds": options.over}
    if (state == "run" or options.spare_percent) and options.seen_epoch is None:
        options.seen_epoch = _agree_to_lift(remote, options.scope, only, options.spare_percent)
    body = {name: getattr(options, name) for name in ("scope", "reason", "decision_ref", "seen_epoch")}
    answer = remote.publish(state=state, **body, **{name: value for name, value in care.items() if value})
    print(describe_resume(answer) if "id" in answer else f"Published {describe(answer)}", flush=True)
    for warning in answer.get("warnings", ()):
        print(warning, file=sys.stderr)
    if "id" in answer:
        return 0 if options.wait is None else _wait_for_resume(remote, answer, options.wait)
    if state == "run":
        _warn_if_still_halted(remote, answer["scope"])
    return 0 if options.wait is None else _wait(remote, answer, options.wait)


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"fleetcontrol {command}", description=f"{command.title()} a scope and all below it.")
    parser.set_defaults(seen_epoch=None, spare_percent=None, over=None)
    parser.add_argument("scope")
    parser.add_argument("--reason", required=True, metavar="TEXT")
    parser.add_argument("--wait", type=seconds, metavar="SECONDS", help="exit 1 unless all are accounted for by then")
    parser.add_argument("--decision-ref", default="", metavar="TEXT", help="a ticket or incident")
    if command != "stop":
        parser.add_argument("--seen-epoch", type=int, metavar="N", help="loosen only this record")
    if command == "pause":
        parser.add_argument("--spare-percent", type=positive, metavar="N", help="let this share of the workers run")
    if command == "resume":
        parser.add_argument("--over", type=positive, metavar="SECONDS", help="let workers go in steps, over this long")
    add_only(parser)
    return parser


def _approve(arguments: list[str]) -> int:
    parser = ArgumentParser("fleetcontrol approve", description="Carry out a resume that another owner has asked for.")
    parser.add_argument("id", type=positive, help="the resume's number, which `status` shows")
    parser.add_argument("--reason", default="", metavar="TEXT")
    options = parser.parse_args(arguments)
    print(describe_resume(Remote().post(f"resumes/{options.id}/approve", reason=options.reason)))
    return 0


def _halts_of_its_own(report: dict[str, Any]) -> list[dict[str, Any]]:
    line = (report["scope"], "local")
    return [each for each in report["records"] if (each["scope"], each["source"]) == line and each["state"] != "run"]


def _halt_with(only: dict[str, Any], report: dict[str, Any]) -> dict[str, Any] | None:
    return next((each for each in _halts_of_its_own(report) if is_the_same(each.get("only", {}), only)), None)


def _agree_to_lift(remote: Remote, scope: str, only: dict[str, Any], share: int | None) -> int | None:
    """The epoch of the record to lift. It goes with the resume, so that a halt published meanwhile is not lifted."""
    report = remote.get("reconciliation", scope=scope, limit=1)
    record = _halt_with(only, report)
    if record is None and only and not share:
        others = "".join(f"\n  {describe(each)}" for each in _halts_of_its_own(report)[-20:])
        raise Failure(f"Nothing was resumed: no halt of {report['scope']} has just {as_options(only)}.{others}")
    if record is None or (share and record["state"] == "pause" and share <= record.get("spare_percent", 0)):
        return None
    epoch = int(record["stop_epoch"])
    if sys.stdin.isatty():
        print(f"This lifts {describe(record)}", file=sys.stderr)
        print(summary(remote.get("reconciliation", scope=scope, limit=1, epoch=epoch)), file=sys.stderr)
        print("Resume? [y/N] ", end="", file=sys.stderr, flush=True)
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
    staying = [("it", each) for each in report["records"] if each["state"] != "run"]
    for name, record in (*staying, *((each["scope"], each) for each in report.get("records_below", ()))):
        what = f"Part of {name}" if is_narrow(record) else "It" if name == "it" else name
        print(f"{what} stays {STATES[record['state']]} under {describe(record)}", file=sys.stderr)


def _is_accounted_for(report: dict[str, Any], narrow_epoch: int | None) -> bool:
    fits = narrow_epoch not in report.get("fitting_nobody", ())
    return any(report["counts"].values()) and fits and not report["unaccounted"] and not report.get("backlog")


def _read(remote: Remote, record: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """How the workers that a record reached stand. With a narrow one, also the epoch that now stands in its place."""
    epoch = record["stop_epoch"] if is_narrow(record) else None
    while True:
        report = remote.get("reconciliation", scope=record["scope"], limit=20, **({"epoch": epoch} if epoch else {}))
        if record["state"] == "run":
            return report, None
        halts = [_halt_with(record.get("only", {}), report)] if epoch else report["records"]
        holding = [each for each in halts if each and each["state"] != "run" and (epoch or not is_narrow(each))]
        if not holding or holding[0].get("spare_percent", 0) > record.get("spare_percent", 0):
            raise Failure(f"{record['scope']} has been resumed meanwhile, so its workers may be acting.")
        if epoch in (None, holding[0]["stop_epoch"]):
            return report, epoch
        epoch = holding[0]["stop_epoch"]


def _wait(remote: Remote, record: dict[str, Any], longest: float) -> int:
    deadline, said = time.monotonic() + longest, ""
    if record["state"] == "run":
        record = record | {"only": {}}
    while True:
        last_chance = time.monotonic() >= deadline
        try:
            report, epoch = _read(remote, record)
        except Unreachable as failure:
            if last_chance:
                raise
            progress = str(failure)
        else:
            if (done := _is_accounted_for(report, epoch)) or last_chance:
                print_workers(report)
                # No longer wait would show a worker that goes on out of contact.
                return 0 if done and (record["state"] == "run" or not report.get("continuing")) else 1
            progress = summary(report)
        if progress != said:
            print(said := progress, file=sys.stderr)
        time.sleep(_POLL_SECONDS)


def _wait_for_resume(remote: Remote, resume: dict[str, Any], longest: float) -> int:
    deadline = time.monotonic() + longest
    while resume["due_at"] and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        resume = remote.get(f"resumes/{resume['id']}")
    print(describe_resume(resume))
    return 0 if resume["status"] == "done" else 1
