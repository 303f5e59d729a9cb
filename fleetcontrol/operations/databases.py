"""The installation's own database, SQLite files beside it, and copying every table between them."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connection, connections
from django.db.backends.base.base import BaseDatabaseWrapper as Database
from django.db.backends.sqlite3.base import DatabaseWrapper
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import AutoField, JSONField, Model, TextField
from django.db.models.functions import Cast

from fleetcontrol.audit.models import Entry
from fleetcontrol.validation.refusals import Conflict, Invalid

FILE = "file"
# For the connections of a server that has only just ended to close.
PATIENCE_SECONDS = 3
_STOP_THEM = "Stop every `serve` and Celery process first."
_CHUNK = 200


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


def migrations_of(database: Database, name: str) -> MigrationLoader:
    loader = MigrationLoader(database)
    if unknown := sorted(loader.applied_migrations.keys() - loader.disk_migrations.keys()):
        raise Invalid(
            f"{name} is from a newer fleetcontrol: this one lacks its migration {'.'.join(unknown[-1])}. "
            "Nothing was changed. Upgrade first."
        )
    return loader


def refuse_newer() -> None:
    """Refuse a database that a later release has migrated: this one could misread a halt, or spoil the history."""
    if has_tables():
        migrations_of(connections[DEFAULT_DB_ALIAS], describe())


def models_of(database: Database, name: str) -> list[type[Model]]:
    """A model for each table, as the database's own migrations left it: it may be older than this program."""
    loader = migrations_of(database, name)
    state = loader.project_state([key for key in loader.applied_migrations if key in loader.graph.nodes])
    found = state.apps.get_models(include_auto_created=True)
    return [MigrationRecorder.Migration, *(each for each in found if each._meta.managed and not each._meta.proxy)]


def copy_rows(models: list[type[Model]], source: Database, target: Database) -> None:
    """Into empty tables, in a transaction, since foreign keys are checked only at its end."""
    for model in models:
        _insert(model, _rows(model, source, target), target)
        if isinstance(model._meta.pk, AutoField) and (last := last_id(model, source)):
            set_last_id(model, target, last)


def last_id(model: type[Model], database: Database) -> int:
    """The highest ever given out, which a deleted row may have had."""
    with database.cursor() as cursor:
        if database.vendor == "sqlite":
            cursor.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = %s", [model._meta.db_table])
        else:
            cursor.execute("SELECT pg_sequence_last_value(pg_get_serial_sequence(%s, %s))", _key(model))
        return int(cursor.fetchone()[0] or 0)


def set_last_id(model: type[Model], database: Database, last: int) -> None:
    with database.cursor() as cursor:
        if database.vendor == "sqlite":
            cursor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [model._meta.db_table])
            cursor.execute("INSERT INTO sqlite_sequence VALUES (%s, %s)", [model._meta.db_table, last])
        else:
            cursor.execute("SELECT setval(pg_get_serial_sequence(%s, %s), %s)", [*_key(model), last])


def _key(model: type[Model]) -> list[str]:
    return [model._meta.db_table, str(model._meta.pk.column)]


def _rows(model: type[Model], source: Database, target: Database) -> Iterator[list[Any]]:
    """JSON travels as text, since decoding it would turn its null into SQL's."""
    fields = model._meta.local_concrete_fields
    columns = [Cast(f.attname, TextField()) if isinstance(f, JSONField) else f.attname for f in fields]
    kinds = [TextField() if isinstance(f, JSONField) else f for f in fields]
    for row in model._base_manager.using(source.alias).order_by("pk").values_list(*columns).iterator(_CHUNK):
        yield [kind.get_db_prep_save(value, target) for kind, value in zip(kinds, row, strict=True)]


def _insert(model: type[Model], rows: Iterator[list[Any]], target: Database) -> None:
    columns = [target.ops.quote_name(str(field.column)) for field in model._meta.local_concrete_fields]
    into = f"{target.ops.quote_name(model._meta.db_table)} ({', '.join(columns)})"
    with target.cursor() as cursor, target.wrap_database_errors:
        if target.vendor == "sqlite":
            blanks = ", ".join(["%s"] * len(columns))
            # Given them all as an iterator, Django would keep each row until the last.
            while chunk := list(islice(rows, _CHUNK)):
                cursor.executemany(f"INSERT INTO {into} VALUES ({blanks})", chunk)
            return
        with cursor.copy(f"COPY {into} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
