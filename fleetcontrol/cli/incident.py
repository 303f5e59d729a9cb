"""The commands with which an incident is run from a terminal, through the API."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import positive
from fleetcontrol.cli.remote import Remote
from fleetcontrol.cli.status import describe, summary
from fleetcontrol.cli.tables import moment, print_table, print_worker_table

_ROUTES = {"vouch": "attest", "retire": "retire", "fence": "fence", "lift": "lift"}


class Command(NamedTuple):
    """`ask` gets the API's answer, which `--json` prints and `show` puts in words."""

    description: str
    add_arguments: Callable[[ArgumentParser], object]
    ask: Callable[[Remote, Namespace], Any]
    show: Callable[[Any], None]


def main(command: str, arguments: list[str]) -> int:
    description, add_arguments, ask, show = _COMMANDS[command]
    parser = ArgumentParser(f"fleetcontrol {command}", description=description)
    add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the API's answer")
    options = parser.parse_args(arguments, Namespace(command=command, failed=False))
    if getattr(options, "csv", False) and options.json:
        parser.error("use --csv or --json, and not both")
    if (answer := ask(Remote(), options)) is not None:
        print(json.dumps(answer, indent=2)) if options.json else show(answer)
    return int(options.failed)


def _one_by_one(options: Namespace, items: Iterable[Any], call: Callable[[Any], Any]) -> list[Any]:
    """One that is refused keeps none of the others from being done."""
    answers = []
    for item in items:
        try:
            answers.append(answer := call(item))
        except Failure as failure:
            options.failed = True
            print(f"fleetcontrol {options.command}: {item}: {failure}", file=sys.stderr)
        else:
            for warning in answer.get("warnings", ()):
                print(warning, file=sys.stderr)
    return answers


def _in_a_scope(parser: ArgumentParser) -> None:
    parser.add_argument("scope", nargs="?", default="", help="by default, all that you can see")


# Scopes and workers.


def _show_scopes(scopes: list[dict[str, Any]]) -> None:
    print_table(["scope", "state"], ([each["name"], each["state"]] for each in scopes))


def _worker_filters(parser: ArgumentParser) -> None:
    parser.add_argument("scope")
    parser.add_argument("--verdict", default="", help="only those with this one, like overdue")


def _show_workers(workers: list[dict[str, Any]]) -> None:
    print_worker_table(workers) if workers else print("No workers.")


def _about_workers(parser: ArgumentParser) -> None:
    parser.add_argument("workers", nargs="+", metavar="WORKER", help="a row's number, or a worker id that only one has")
    parser.add_argument("--reason", required=True, metavar="TEXT")


def _decide(remote: Remote, options: Namespace) -> list[Any]:
    def decide(typed: str) -> Any:
        return remote.post(f"workers/{_row_of(remote, typed)}/{_ROUTES[options.command]}", reason=options.reason)

    return _one_by_one(options, dict.fromkeys(each.strip() for each in options.workers), decide)


def _row_of(remote: Remote, typed: str) -> int:
    """A number that is also some other row's worker id is refused: vouching for the wrong one hides a worker."""
    named = [each["id"] for each in remote.each("workers", worker_id=typed) if each["worker_id"] == typed]
    number = typed.removeprefix("worker:")
    rows = {*named, *([int(number)] if number.isascii() and number.isdecimal() else [])}
    if not rows:
        raise Failure("No worker on the roster has that id. `fleetcontrol workers SCOPE` lists them.")
    if len(rows) > 1:
        raise Failure(f"That could be any of {', '.join(f'worker:{row}' for row in sorted(rows)[:20])}. Name one.")
    return int(rows.pop())


# Escalations.


def _escalation_filters(parser: ArgumentParser) -> None:
    _in_a_scope(parser)
    parser.add_argument("--all", action="store_true", help="those that are closed too")


def _escalations(remote: Remote, options: Namespace) -> list[Any]:
    return [
        each for each in remote.each("escalations", scope=options.scope) if options.all or each["state"] != "closed"
    ]


def _show_escalations(escalations: list[dict[str, Any]]) -> None:
    def cells(each: dict[str, Any]) -> list[object]:
        takes = ", ".join(f"{take['by']} until {moment(take['until'])}" for take in each["takes"])
        paging = each["next_page_at"] and f"{', '.join(each['next_page'])} at {moment(each['next_page_at'])}"
        return [each["id"], each["scope"], each["halt_epoch"], each["state"], moment(each["opened_at"]), takes, paging]

    print_table(["id", "scope", "epoch", "state", "opened", "taken by", "pages next"], map(cells, escalations))
    if not escalations:
        print("No escalations.")


# Interruptions.


def _interruption_filters(parser: ArgumentParser) -> None:
    _in_a_scope(parser)
    parser.add_argument("--all", action="store_true", help="those that were dealt with too")
    parser.add_argument("--effect", default="", help="only those whose effect is unknown, done or none")
    parser.add_argument("--csv", action="store_true", help="print them for a spreadsheet")


def _interruptions(remote: Remote, options: Namespace) -> list[Any] | None:
    query = {"scope": options.scope, "effect": options.effect, "dealt_with": "" if options.all else "false"}
    if not options.csv:
        return list(remote.each("interruptions", **query))
    sys.stdout.buffer.write(remote.download("interruptions/export", format="csv", **query))
    return None


def _show_interruptions(interruptions: list[dict[str, Any]]) -> None:
    def cells(each: dict[str, Any]) -> list[object]:
        told = [each[name] for name in ("id", "effect", "worker_id", "task", "action", "ref")]
        return [*told, moment(each["at"]), "; ".join(each["effects"]), each["dealt_with_by"]]

    headings = ["id", "effect", "worker", "task", "action", "ref", "when", "ran, or may have", "dealt with by"]
    print_table(headings, map(cells, interruptions))
    if not interruptions:
        print("No interruptions. A worker that is unaccounted for may have some that it has not told.")


def _about_interruptions(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", type=positive, metavar="ID")
    parser.add_argument("--note", default="", metavar="TEXT", help="what you found, or did")


def _deal_with(remote: Remote, options: Namespace) -> list[Any]:
    return _one_by_one(
        options, options.ids, lambda pk: remote.post(f"interruptions/{pk}/dealt-with", note=options.note)
    )


# The report.


def _marks(worker: dict[str, Any]) -> str:
    marks = {"late": worker["late"], "continues if out of contact": worker.get("out_of_contact") == "continue"}
    return ", ".join(filter(marks.get, marks))


def _show_report(report: dict[str, Any]) -> None:
    print(f"Incident report of {describe(report['record'])}")
    if report["record"]["state"] == "run":
        return print("That is a resume. Ask for the epoch of the pause or stop.")
    print(f"The halt {'goes on at' if report['goes_on'] else 'ended at'} {moment(report['until'])}. {summary(report)}")
    for line in report["caveats"]:
        print(line)
    workers = [
        [each["id"], each["worker_id"], each["verdict"], _marks(each), "; ".join(each["evidence"]), end]
        for each in report["workers"]
        for end in [each["ended"] and each["ended"]["reason"]]
    ]
    print("\nWorkers")
    print_table(["id", "worker", "verdict", "", "evidence", "ended"], workers)
    print("\nInterruptions")
    _show_interruptions(report["interruptions"])
    print("\nTimeline")
    print_table(["when", "who", "what"], ([moment(at["at"]), at["actor"], at["words"]] for at in report["timeline"]))
    return print(f"\nCheckpoint {report['checkpoint']}")


def _decision(description: str, done: str) -> Command:
    def show(workers: list[dict[str, Any]]) -> None:
        if workers:
            print(done)
            print_worker_table(workers)

    return Command(description, _about_workers, _decide, show)


_COMMANDS = {
    "scopes": Command(
        "List the scopes that you can see.",
        lambda parser: None,
        lambda remote, _: sorted(remote.each("scopes"), key=lambda each: each["name"].split("/")),
        _show_scopes,
    ),
    "workers": Command(
        "List the workers of a scope and all below it, worst first.",
        _worker_filters,
        lambda remote, options: list(remote.each("reconciliation", scope=options.scope, verdict=options.verdict)),
        _show_workers,
    ),
    "vouch": _decision(
        "State that these workers have stopped. It holds for this halt. Silence is not stoppage.", "Vouched for:"
    ),
    "retire": _decision(
        "Take these workers off the roster for good. In a halt, that also vouches for them.", "Retired:"
    ),
    "fence": _decision(
        "Disable these workers' credentials, shared ones too.",
        "Asked for. Each is cut off only once its verdict is fenced:",
    ),
    "lift": _decision(
        "Lift these workers' fences.", "Lifted. A shared credential stays disabled while another fence needs it:"
    ),
    "escalations": Command("List the open escalations.", _escalation_filters, _escalations, _show_escalations),
    "take": Command(
        "Take an escalation. That stops its paging for a while, and accounts for nobody.",
        lambda parser: parser.add_argument("id", type=positive, metavar="ID"),
        lambda remote, options: remote.post(f"escalations/{options.id}/take"),
        lambda taken: _show_escalations([taken]),
    ),
    "interruptions": Command(
        "List the work that a halt or an ending cut short. Those whose effect is unknown come first.",
        _interruption_filters,
        _interruptions,
        _show_interruptions,
    ),
    "dealt-with": Command(
        "Mark interruptions as dealt with.",
        _about_interruptions,
        _deal_with,
        lambda marked: _show_interruptions(marked) if marked else None,
    ),
    "report": Command(
        "Show the incident report of a pause or stop.",
        lambda parser: parser.add_argument("epoch", type=positive, metavar="EPOCH"),
        lambda remote, options: remote.get(f"epochs/{options.epoch}/report"),
        _show_report,
    ),
}
