"""`status`, and the words in which the command line reports on a scope."""

import json
from argparse import ArgumentParser
from typing import Any

from fleetcontrol.cli.remote import Remote

STATES = {"run": "running", "pause": "paused", "stop": "stopped"}
_ACCOUNTED = {
    "claimed": "say they stopped",
    "held": "held at the gateway",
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
    halted = ", ".join(dict.fromkeys(f"{each['scope']} is {STATES[each['state']]}" for each in below))
    print(f"{report['scope']} is {STATES[report['state']]}{f'. Below it, {halted}' if below else ''}.")
    for record in (*report["records"], *below):
        if record["state"] != "run":
            print(f"  {describe(record)}")
    print_workers(report)
    return 0


def describe(record: dict[str, Any]) -> str:
    return (
        f"epoch {record['stop_epoch']}: {record['state']} on {record['scope']}, by {record['stop_owner']} "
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


def _print_caveats(report: dict[str, Any]) -> None:
    if gone := [worker["worker_id"] for worker in report.get("presumed_gone", ())]:
        more = f" and {len(gone) - _SHOWN} more" if len(gone) > _SHOWN else ""
        print(f"Presumed gone, from silence alone: {', '.join(gone[:_SHOWN])}{more}.")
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
    if not (worst := report["results"][: min(report["unaccounted"], _SHOWN)]):
        return
    rows = [["id", "worker", "scope", "verdict", "last seen"]]
    for worker in worst:
        seen = f"{worker['last_seen'][:19]}Z" if worker["last_seen"] else "never"
        rows.append([*(str(worker[key]) for key in ("id", "worker_id", "scope", "verdict")), seen])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("", "  ".join(map(str.ljust, row, widths)).rstrip())
    if report["unaccounted"] > len(worst):
        print(f" and {report['unaccounted'] - len(worst)} more")
