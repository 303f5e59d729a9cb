"""Taking a backup. It only reads, and from one snapshot, so no write waits for it."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from django.utils import timezone

from fleetcontrol.backups.databases import FILE, describe, draft_in, has_tables, opened
from fleetcontrol.backups.seal import TABLE, seal
from fleetcontrol.backups.tables import copy_rows, models_of
from fleetcontrol.refusals import Conflict, Invalid, NotFound
from fleetcontrol.reports.findings import Checkpoint
from fleetcontrol.reports.verifying import current_head


def back_up(path: Path) -> Checkpoint:
    """The file gets its name only once it is whole and on disk. Returns the head of the chain that it holds."""
    if path.exists() or path.is_symlink():
        raise Conflict(f"{path} exists, and a backup replaces nothing. Give another name, or a folder.")
    if not path.parent.is_dir():
        raise NotFound(f"There is no folder {path.parent}.")
    with draft_in(path.parent) as draft:
        head = snapshot(draft)
        _sync(draft)
        draft.replace(path)
    _sync(path.parent)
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
