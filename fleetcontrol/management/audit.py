"""The `audit` command. It never migrates, which would put dropped triggers back before `verify` saw them missing."""

import sys
from argparse import ArgumentParser, ArgumentTypeError
from io import TextIOWrapper
from pathlib import Path

from fleetcontrol.cli import Failure, start_django
from fleetcontrol.reports.verify_chain import Checkpoint, Verification, verify_export
from fleetcontrol.validation.refusals import Refusal

FILTERS = {
    "scope": "this scope, those below it, and the records above it",
    "person": "what this user did",
    "state": "records of this state: run, pause or stop",
    "worker": "what concerns this worker id",
    "text": "entries that hold each of these words",
    "since": "from this day or time, like 2026-11-03 or '2026-11-03 14:30'",
    "until": "up to and including this day or time",
}


def main(command: str, arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.action == "verify" and options.file:
            return _report(_verify_file(options.file, options.checkpoint))
        start_django()
        from fleetcontrol.management import audit_database

        if options.action == "verify":
            return _report(audit_database.verify_all(options.checkpoint))
        typed = {name: getattr(options, name) for name in (*FILTERS, "zone")}
        by_name = "csv" if options.output and options.output.suffix.lower() == ".csv" else "jsonl"
        audit_database.export_to(options.output, options.format or by_name, typed)
    except Refusal as refusal:
        raise Failure(f"{refusal.field}: {refusal.message}" if refusal.field else refusal.message) from None
    except OSError as error:
        raise Failure(str(error)) from None
    return 0


def _parser() -> ArgumentParser:
    parser = ArgumentParser("fleetcontrol audit", description="Verify or export the history.")
    actions = parser.add_subparsers(dest="action", required=True)
    verify = actions.add_parser("verify", help="check the history, and exit 1 if any of it was altered")
    verify.add_argument("file", nargs="?", help="a full JSON Lines export (- for standard input), not the database")
    verify.add_argument("--checkpoint", type=checkpoint, metavar="ENTRY:HASH", help="from a notification or report")
    export = actions.add_parser("export", help="write the history, oldest first")
    export.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default, standard output")
    formats = ("jsonl", "csv")
    export.add_argument("--format", type=str.lower, choices=formats, help="by default jsonl, or csv for FILE.csv")
    for name, meaning in FILTERS.items():
        export.add_argument(f"--{name}", default="", help=f"only {meaning}")
    export.add_argument("--zone", default="UTC", help="the time zone of --since and --until; by default UTC")
    return parser


def checkpoint(typed: str) -> Checkpoint:
    try:
        return Checkpoint.parse(typed)
    except Refusal as refusal:
        raise ArgumentTypeError(refusal.message) from None


def _verify_file(name: str, checkpoint: Checkpoint | None) -> Verification:
    with TextIOWrapper(sys.stdin.buffer if name == "-" else Path(name).open("rb"), encoding="utf-8-sig") as lines:
        try:
            return verify_export(lines, checkpoint)
        except UnicodeDecodeError:
            raise Failure(f"{name} is not UTF-8 text. Save it as that, or export it again with --output.") from None


def _report(result: Verification) -> int:
    if result.intact:
        print(f"Intact: {result.head.entry:,} entries.", result.caveat, f"Checkpoint: {result.head}", sep="\n")
    else:
        print("The history does not verify.", *result.findings, sep="\n")
    return 0 if result.intact else 1
