"""The parts of the `audit` command that read the database."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from django.db import Error

from fleetcontrol.cli import Failure
from fleetcontrol.management.database import require_servers_database
from fleetcontrol.operations.databases import describe, has_tables
from fleetcontrol.reports.exports import export
from fleetcontrol.reports.history import Search, search
from fleetcontrol.reports.verify_chain import Checkpoint, Verification
from fleetcontrol.reports.verify_database import current_head, verify
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority


def verify_all(checkpoint: Checkpoint | None) -> Verification:
    with _database():
        return verify(Authority(COMMAND_LINE), checkpoint, _Progress("Verifying"))


def export_to(path: Path | None, format: str, typed: dict[str, str]) -> None:
    with _database():
        entries, head = search(Authority(COMMAND_LINE), Search.in_zone(**typed)), current_head()
        with _output(path) as output:
            output.writelines(export(entries, format, head, _Progress("Exporting")))
            output.flush()
    print(f"Exported up to entry {head.entry:,}. Checkpoint: {head}", file=sys.stderr)


class _Progress:
    """On standard error: one line that changes on a terminal, and a line a second in a log."""

    def __init__(self, doing: str) -> None:
        self._doing, self._due = doing, 0.0

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due or done == total:
            self._due = time.monotonic() + 1
            end = "\r" if sys.stderr.isatty() and done != total else "\n"
            print(f"{self._doing}: entry {done:,} of {total:,}", end=end, file=sys.stderr, flush=True)


@contextmanager
def _database() -> Iterator[None]:
    """A mistyped folder must not become an empty history that passes."""
    try:
        require_servers_database()
        if not has_tables():
            raise Failure(f"No installation's database at {describe()}. Set FLEETCONTROL_DATA_DIR or DATABASE_URL.")
        yield
    except Error as error:
        raise Failure(f"The database failed: {error}") from None


@contextmanager
def _output(path: Path | None) -> Iterator[BinaryIO]:
    """A file gets its name only once it is whole, since part of an export would verify."""
    if path is None:
        yield sys.stdout.buffer
    elif path.is_char_device() or path.is_fifo() or path.parent in (Path("/dev"), Path("/dev/fd")):
        with path.open("ab") as output:
            yield output
    elif path.exists() or path.is_symlink():
        raise Failure(f"{path} exists, and an export replaces nothing. Give another name.")
    else:
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as output:
                yield output
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
