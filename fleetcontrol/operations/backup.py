"""Taking a backup. It only reads, and from one snapshot, so no write waits for it.

This is a stored format. A change to the table or to the digest needs a new `FORMAT`, and must still read the old.
"""

import hashlib
import json
import sqlite3
from contextlib import closing
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from django.utils import timezone

from fleetcontrol.audit.hashing import rfc3339
from fleetcontrol.operations.databases import FILE, copy_rows, describe, draft_in, has_tables, models_of, opened
from fleetcontrol.reports.verify_chain import Checkpoint
from fleetcontrol.reports.verify_database import current_head
from fleetcontrol.settings.environment import sync
from fleetcontrol.validation.refusals import Conflict, Invalid, NotFound

FORMAT = 1
TABLE = "fleetcontrol_backup"
_SQLITE = b"SQLite format 3\0"


def seal(database: sqlite3.Connection, taken_at: datetime) -> None:
    at = rfc3339(taken_at)
    values = (FORMAT, at, version("fleetcontrol"), _digest(database, at))
    database.execute(
        f"CREATE TABLE {TABLE} AS SELECT ? AS format, ? AS taken_at, ? AS version, ? AS sha256",
        values,
    )


def unseal(copy: Path, name: str) -> datetime:
    """Check a private copy of the backup called `name`, make it a plain database, and return when it was taken."""
    with copy.open("rb") as file:
        if (start := file.read(len(_SQLITE))) != _SQLITE:
            raise Invalid(f"{name} is not a backup. If it is compressed, unpack it." if start else f"{name} is empty.")
    try:
        with closing(sqlite3.connect(copy, isolation_level=None)) as database:
            taken_at = _check(database, name)
            database.execute(f"DROP TABLE {TABLE}")
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise _damaged(name, str(error)) from None
    return taken_at


def _check(database: sqlite3.Connection, name: str) -> datetime:
    if (found := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise _damaged(name, " ".join(found.split()))
    if TABLE not in _tables(database):
        raise Invalid(f"{name} is an SQLite file, but not one that `fleetcontrol backup` made, so may not be whole.")
    match database.execute(f"SELECT * FROM {TABLE}").fetchall():
        case [(int(format), *_)] if format > FORMAT:
            raise Invalid(f"{name} was made by a newer fleetcontrol. Upgrade, then restore it.")
        case [(1, str(taken_at), _, sha256)] if sha256 == _digest(database, taken_at):
            return datetime.fromisoformat(taken_at)
    raise _damaged(name, "its contents do not give its checksum")


def _digest(database: sqlite3.Connection, taken_at: str) -> str:
    """SQLite checks its own structure, but would not notice a changed value."""
    digest = hashlib.sha256(taken_at.encode())
    for table, definition in _tables(database).items():
        if table != TABLE:
            digest.update(definition.encode())
            # The plus sign keeps a connection of Django's from converting the value.
            columns = ", ".join(f'+"{row[1]}"' for row in database.execute(f'PRAGMA table_info("{table}")'))
            for row in database.execute(f'SELECT {columns} FROM "{table}" NOT INDEXED'):
                digest.update(json.dumps(row, default=bytes.hex).encode())
    return digest.hexdigest()


def _tables(database: sqlite3.Connection) -> dict[str, str]:
    return dict(database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table' ORDER BY name"))


def _damaged(name: str, how: str) -> Invalid:
    return Invalid(f"{name} is damaged or cut short ({how}). Copy it again, or use another backup.")


def back_up(path: Path) -> Checkpoint:
    """The file gets its name only once it is whole and on disk. Returns the head of the chain that it holds."""
    if path.exists() or path.is_symlink():
        raise Conflict(f"{path} exists, and a backup replaces nothing. Give another name, or a folder.")
    if not path.parent.is_dir():
        raise NotFound(f"There is no folder {path.parent}.")
    with draft_in(path.parent) as draft:
        head = snapshot(draft)
        sync(draft)
        draft.replace(path)
    sync(path.parent)
    return head


def snapshot(draft: Path) -> Checkpoint:
    """Make this empty file a backup. Nothing is migrated, so one can be taken before an upgrade's first `serve`."""
    if not has_tables():
        raise Invalid(f"No installation is in {describe()}. Set FLEETCONTROL_DATA_DIR or DATABASE_URL.")
    taken_at = timezone.now()
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("VACUUM INTO %s", [str(draft)])
    else:
        _copy_postgresql(draft)
    with closing(sqlite3.connect(draft, isolation_level=None)) as file:
        # A copy of a backup keeps the time of its original.
        if not file.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [TABLE]).fetchone():
            seal(file, taken_at)
    with opened(draft, DEFAULT_DB_ALIAS):
        return current_head()


def _copy_postgresql(draft: Path) -> None:
    source = connections[DEFAULT_DB_ALIAS]
    with opened(draft) as file, transaction.atomic():
        with source.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        models = models_of(source, describe())
        with file.schema_editor() as editor:
            for model in models:
                # The table of a many-to-many field is made with its model's.
                if not model._meta.auto_created:
                    editor.create_model(model)
        with transaction.atomic(FILE):
            copy_rows(models, source, file)
