"""The installation's own database, and SQLite files beside it."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connection, connections
from django.db.backends.sqlite3.base import DatabaseWrapper

from fleetcontrol.audit.models import Entry
from fleetcontrol.refusals import Conflict

FILE = "file"
# For the connections of a server that has only just ended to close.
PATIENCE_SECONDS = 3
_STOP_THEM = "Stop every `serve` and Celery process first."


@contextmanager
def opened(path: Path, alias: str = FILE) -> Iterator[DatabaseWrapper]:
    """Under the default alias, the file stands in for the installation's database on this thread."""
    options: dict[str, Any] = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path), "OPTIONS": {}}
    before = connections[alias] if alias == DEFAULT_DB_ALIAS else None
    with closing(DatabaseWrapper(connection.settings_dict | options, alias)) as file:
        connections[alias] = file
        try:
            yield file
        finally:
            if before:
                connections[alias] = before
            else:
                del connections[alias]


@contextmanager
def draft_in(folder: Path | None = None) -> Iterator[Path]:
    """An empty file that only this user can read, in a folder that is deleted afterwards with SQLite's journals."""
    with TemporaryDirectory(prefix=".fleetcontrol-", suffix=".partial", dir=folder or settings.DATA_DIR) as private:
        (draft := Path(private) / "draft").touch(mode=0o600)
        yield draft


def describe() -> str:
    name = connection.settings_dict["NAME"]
    return str(name) if connection.vendor == "sqlite" else f"the PostgreSQL database {name!r}"


def has_tables() -> bool:
    if connection.vendor == "sqlite" and not Path(connection.settings_dict["NAME"]).exists():
        return False
    return Entry._meta.db_table in connection.introspection.table_names()


def has_history() -> bool:
    """A `serve` that was merely started leaves none."""
    return has_tables() and Entry.objects.exists()


def is_damage(error: DatabaseError) -> bool:
    """As against a full disk or a lock, which say nothing of the file."""
    return getattr(error.__cause__, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def take_sole_use() -> None:
    """Refuse a database that another process has open. On SQLite, none can open it until this connection closes."""
    if connection.vendor == "sqlite":
        return _lock_file()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while others := _other_sessions():
        if time.monotonic() > deadline:
            raise Conflict(f"{others} other connection(s) are open to {describe()}. {_STOP_THEM}")
        time.sleep(0.1)
    return None


def _lock_file() -> None:
    try:
        with connection.cursor() as cursor:
            patience = f"PRAGMA busy_timeout={PATIENCE_SECONDS * 1000:.0f}"
            for statement in (patience, "PRAGMA locking_mode=EXCLUSIVE", "BEGIN EXCLUSIVE", "COMMIT"):
                cursor.execute(statement)
    except DatabaseError as error:
        if getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise Conflict(f"Another process has {describe()} open. {_STOP_THEM}") from None
        raise


def _other_sessions() -> int:
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()"
        )
        return int(cursor.fetchone()[0])
