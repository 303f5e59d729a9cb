"""Copying every table between SQLite and PostgreSQL, a few rows in memory at a time."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper as Database
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import AutoField, JSONField, Model, TextField
from django.db.models.functions import Cast

from fleetcontrol.refusals import Invalid

_CHUNK = 200


def migrations_of(database: Database, name: str) -> MigrationLoader:
    loader = MigrationLoader(database)
    if unknown := sorted(loader.applied_migrations.keys() - loader.disk_migrations.keys()):
        raise Invalid(
            f"{name} is from a newer fleetcontrol: this one lacks its migration {'.'.join(unknown[-1])}. Upgrade first."
        )
    return loader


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
