"""`status`, and the words in which the command line reports on a scope."""

import json
from argparse import ArgumentParser
from typing import Any

from fleetcontrol.cli.only import as_options
from fleetcontrol.cli.remote import Remote
from fleetcontrol.cli.tables import print_worker_table

STATES = {"run": "running", "pause": "paused", "stop": "stopped"}
_ACCOUNTED = {
    "claimed": "say they stopped",
    "held": "held at the gateway",
    "ended": "seen to end",
    "attested": "vouched for",
    "fenced": "fenced",
    "running": "running",
}
_SHOWN = 20


def main(command: str, arguments: list[str]) -> int:
    parser = ArgumentParser(f"fleetcontrol {command}", description="Show a scope's state, and who is unaccounted for.")
    parser.add_argument("scope")
    parser.add_argument("--json", action="store_true", help="print the API's answer, with up to 1,000 workers")
    options = parser.parse_args(arguments)
    report = Remote().get("reconciliation", scope=options.scope, limit=1000 if options.json else _SHOWN)
    if options.json:
        print(json.dumps(report, indent=2))
        return 0
    below = report.get("records_below", [])
    halted = ", ".join(dict.fromkeys(f"{each['scope']} is {_state_under([each])}" for each in below))
    print(f"{report['scope']} is {_state_under(report['records'])}{f'. Below it, {halted}' if below else ''}.")
    for record in (*report["records"], *below):
        if record["state"] != "run":
            print(f"  {describe(record)}")
    for resume in report.get("resumes", ()):
        print(describe_resume(resume))
    print_workers(report)
    return 0


def is_narrow(record: dict[str, Any]) -> bool:
    return bool(record.get("only") or record.get("spare_percent"))


def _state_under(records: list[dict[str, Any]]) -> str:
    """A scope with a narrow halt reads neither as running nor as wholly halted."""
    whole = max((each["state"] for each in records if not is_narrow(each)), key=list(STATES).index, default="run")
    return "partly halted" if whole == "run" and any(map(is_narrow, records)) else STATES[whole]


def _extent(record: dict[str, Any]) -> str:
    spared = f", sparing {share}%" if (share := record.get("spare_percent")) else ""
    only = f" {as_options(record['only'])}" if record.get("only") else ""
    return f"{record['scope']}{only}{spared}"


def describe_resume(resume: dict[str, Any]) -> str:
    stands = {
        "requested": f"waits for a second owner, who can run: fleetcontrol approve {resume['id']}",
        "under_way": f"is under way, over {resume['over_seconds']:,} s. A new pause calls it off.",
        "done": f"is done, by epoch {resume['stop_epoch']}.",
    }.get(resume["status"], f"was called off. {resume['note']}")
    return f"Resume {resume['id']} of {_extent(resume)}, by {resume['stop_owner']}, {stands}"


def describe(record: dict[str, Any]) -> str:
    return (
        f"epoch {record['stop_epoch']}: {record['state']} on {_extent(record)}, by {record['stop_owner']} "
        f"at {record['effective_at'][:19]}Z: {' '.join(record['reason'].split())}"
    )


def summary(report: dict[str, Any]) -> str:
    counts = report["counts"]
    if not any(counts.values()):
        return "No worker is known here, which is not an all-clear."
    parts = [f"{report['unaccounted']} of {report['expected']} unaccounted for"] if report["expected"] else []
    parts += [f"{counts[verdict]} {words}" for verdict, words in _ACCOUNTED.items() if counts.get(verdict)]
    waiting = " An observer's reports are still waiting to be judged." if report.get("backlog") else ""
    return "; ".join(parts).replace("; 1 say they", "; 1 says it") + f".{waiting}"


def _print_aftermath(report: dict[str, Any]) -> None:
    if returns := report.get("returns"):
        names = ", ".join(each["worker_id"] for each in returns["not_back"][:_SHOWN])
        print(f"Since the resume at epoch {returns['stop_epoch']}, {returns['words']} Not back: {names}.")
    if count := report.get("unknown_effects"):
        print(f"Cut short in the last day, with an unknown effect: {count}. See `fleetcontrol interruptions`.")
    for epoch in report.get("fitting_nobody", ()):
        print(f"Epoch {epoch} fits nobody, or names a worker or a tool that is not known. That is not an all-clear.")


def _print_caveats(report: dict[str, Any]) -> None:
    if count := report.get("only_some_actions"):
        print(f"Workers that are paused only in some actions, and go on with the rest: {count}.")
    if gone := [worker["worker_id"] for worker in report.get("presumed_gone", ())]:
        more = f" and {len(gone) - _SHOWN} more" if len(gone) > _SHOWN else ""
        print(f"Presumed gone, from silence alone: {', '.join(gone[:_SHOWN])}{more}.")
    if line := report.get("continuing"):
        print(line)
    if count := report.get("unresolved_actions"):
        print(f"Actions observed in this halt that could be held against no one worker: {count}. See the board.")
    for line in report.get("fences_do_not_stop", ()):
        print(f"Not stopped by a fence: {line}")
    if line := report.get("held_does_not_cover"):
        print(f"Not held at the gateway: {line}")
    if silent := [gateway["worker_id"] for gateway in report.get("silent_gateways", ())]:
        print(f"Agents are unaccounted for until these gateways answer: {', '.join(silent[:_SHOWN])}.")
    if count := report.get("agents_with_no_gateway"):
        print(f"Agents that no gateway serves, so that nothing can hold them: {count}.")


def print_workers(report: dict[str, Any]) -> None:
    """Print the counts, and the worst of the workers that are unaccounted for."""
    print(summary(report))
    _print_caveats(report)
    _print_aftermath(report)
    if not (worst := report["results"][: min(report["unaccounted"], _SHOWN)]):
        return
    print_worker_table(worst)
    if report["unaccounted"] > len(worst):
        print(f" and {report['unaccounted'] - len(worst)} more")
