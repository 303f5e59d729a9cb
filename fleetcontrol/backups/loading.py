"""Bringing a private copy up to date, and making it the installation's database in one transaction."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.core.management import call_command
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction

from fleetcontrol.audit.triggers import history_tables, install_triggers
from fleetcontrol.backups.databases import describe, opened
from fleetcontrol.backups.tables import copy_rows, migrations_of, models_of
from fleetcontrol.refusals import Invalid
from fleetcontrol.reports.findings import Checkpoint, Verification
from fleetcontrol.reports.verifying import verify
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority


def upgrade_and_verify(copy: Path, name: str, checkpoint: Checkpoint | None, *, unverified: bool) -> Verification:
    with opened(copy, DEFAULT_DB_ALIAS):
        _migrate(name)
        return _verify(f"The history in {name} does not verify.", checkpoint, unverified=unverified)


@contextmanager
def loading(copy: Path, *, unverified: bool) -> Iterator[None]:
    """Into PostgreSQL. The body runs just before the commit, once the history has verified as PostgreSQL keeps it."""
    _migrate(describe())
    target = connections[DEFAULT_DB_ALIAS]
    with opened(copy) as file, transaction.atomic(), target.cursor() as cursor:
        models = models_of(file, str(copy))
        for table in history_tables():
            cursor.execute(f"ALTER TABLE {table} DISABLE TRIGGER USER")
        cursor.execute(f"TRUNCATE {', '.join(model._meta.db_table for model in models)} RESTART IDENTITY")
        copy_rows(models, file, target)
        target.check_constraints()
        for table in history_tables():
            cursor.execute(f"ALTER TABLE {table} ENABLE TRIGGER USER")
        for model in models:
            cursor.execute(f"ANALYZE {model._meta.db_table}")
        _verify("The history does not verify once it is in PostgreSQL.", None, unverified=unverified)
        yield


def load(copy: Path, *, unverified: bool) -> None:
    if connection.vendor != "sqlite":
        with loading(copy, unverified=unverified):
            return
    with opened(copy) as file, connection.wrap_database_errors:
        file.ensure_connection()
        # Unlike renaming the file, this cannot leave the old database's write-ahead log to be applied to the new.
        file.connection.backup(connection.connection)


def _migrate(name: str) -> None:
    known = migrations_of(connections[DEFAULT_DB_ALIAS], name)
    if known.graph.nodes.keys() - known.applied_migrations.keys():
        call_command("migrate", verbosity=0, skip_checks=True)
    install_triggers()


def _verify(complaint: str, checkpoint: Checkpoint | None, *, unverified: bool) -> Verification:
    result = verify(Authority(COMMAND_LINE), checkpoint)
    if not (result.intact or unverified):
        raise Invalid("\n".join([complaint, *map(str, result.findings), "To use it all the same, add --unverified."]))
    return result
