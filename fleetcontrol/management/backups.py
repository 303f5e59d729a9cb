"""The `backup`, `restore` and `move` commands' arguments. None of them migrates a database that it only reads."""

import signal
import sqlite3
import sys
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from fleetcontrol.cli import Failure, start_django
from fleetcontrol.cli.arguments import positive
from fleetcontrol.management.audit import checkpoint
from fleetcontrol.validation.refusals import Refusal

_DESCRIPTIONS = {
    "backup": "Copy the database to one file, while the server runs. The file lacks the secret key.",
    "restore": "Put a backup in place, with every server stopped. The installation comes up paused.",
    "move": "Move the data folder's SQLite database to the empty one at DATABASE_URL, with every server stopped.",
}


def main(command: str, arguments: list[str]) -> int:
    options = _parser(command).parse_args(arguments)
    start_django()
    from django.db import Error

    from fleetcontrol.management import backups_database

    # So that a half-written copy is deleted.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        getattr(backups_database, f"run_{command}")(**vars(options))
    except Refusal as refusal:
        raise Failure(refusal.message) from None
    except OSError as error:
        raise Failure(f"{error.filename}: {error.strerror}." if error.filename else str(error)) from None
    except (Error, sqlite3.Error) as error:
        raise Failure(f"The database failed: {error}") from None
    return 0


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"fleetcontrol {command}", description=_DESCRIPTIONS[command])
    add = parser.add_argument
    if command == "backup":
        add("file", type=_file, help="a new file, a folder to make one in, or - for standard output")
        return parser
    if command == "restore":
        add("file", type=_file, help="a backup, or - for standard input")
        add("--check", action="store_true", help="only check the backup, which needs no server stopped")
        add("--replace", action="store_true", help="replace an installation, keeping a copy in the data folder")
        add("--checkpoint", type=checkpoint, metavar="ENTRY:HASH", help="one that its history must hold")
        add("--past", type=positive, default=0, metavar="EPOCH", help="move the counter at least past this epoch")
    add("--unverified", action="store_true", help="go on even if the history does not verify")
    return parser


def _file(typed: str) -> Path | None:
    """None stands for the standard stream."""
    if not (name := typed.strip()):
        raise ArgumentTypeError("give a file's name")
    path = Path(name).expanduser()
    if name.endswith("/") and not path.is_dir():
        raise ArgumentTypeError(f"there is no folder {name}")
    return None if name == "-" else path
