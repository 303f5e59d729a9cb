"""The installation's own database, and SQLite files beside it."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from django.apps import apps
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


def refuse_foreign(*, overwriting: bool = False) -> None:
    """Refuse another program's database. One that also holds an installation is refused only for `overwriting`."""
    tables = _table_names()
    ours = {model._meta.db_table for model in apps.get_models(include_auto_created=True)} | {"django_migrations"}
    # SQLite's own tables start so, and those of tools that replicate it.
    foreign = sorted(name for name in tables - ours if not name.startswith(("fleetcontrol_", "sqlite_", "_")))
    if foreign and (overwriting or Entry._meta.db_table not in tables):
        raise Conflict(
            f"Another program's tables are in {describe()}, such as {foreign[0]!r}. "
            "Set DATABASE_URL to a database that is fleetcontrol's alone."
        )


def _table_names() -> set[str]:
    if connection.vendor != "sqlite":
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT objid::regclass::text FROM pg_depend WHERE deptype = 'e' AND classid = 'pg_class'::regclass"
            )
            of_extensions = {name for (name,) in cursor.fetchall()}
        return set(connection.introspection.table_names()) - of_extensions
    # Not on Django's connection, which would change the file's journal. What this cannot read, that one reports.
    uri = f"{Path(connection.settings_dict['NAME']).absolute().as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True, timeout=PATIENCE_SECONDS)) as file:
        return {name for (name,) in file.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    return set()


def make_private() -> None:
    """An SQLite file holds secrets, whatever its folder allows. SQLite gives new journals the file's own mode."""
    if connection.vendor == "sqlite":
        for suffix in ("", "-wal", "-shm"):
            path = Path(connection.settings_dict["NAME"] + suffix)
            with suppress(OSError):  # It is absent, or another user's.
                if not suffix and not path.exists():
                    path.touch(mode=0o600)
                path.chmod(path.stat().st_mode & 0o600)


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
