"""Loading a checked copy into the installation's database, for a restore or a move to PostgreSQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.core.management import call_command
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.triggers import history_tables, install_triggers
from fleetcontrol.audit.writing import write
from fleetcontrol.encryption.models import KeyHolder
from fleetcontrol.encryption.rekeying import encrypt_the_plain
from fleetcontrol.operations.backup import TABLE, seal
from fleetcontrol.operations.databases import (
    copy_rows,
    describe,
    draft_in,
    has_history,
    migrations_of,
    models_of,
    opened,
    refuse_foreign,
    take_sole_use,
)
from fleetcontrol.reports.verify_chain import Checkpoint, Verification
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Conflict, Invalid


def upgrade_and_verify(copy: Path, name: str, checkpoint: Checkpoint | None, *, unverified: bool) -> Verification:
    with opened(copy, DEFAULT_DB_ALIAS):
        _migrate(name)
        KeyHolder.objects.all().delete()
        encrypt_the_plain()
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


def move(source: Path, *, unverified: bool = False) -> Verification:
    """The file ends as a backup, which no server will open: two live copies would each miss the other's halts."""
    if connection.vendor != "postgresql":
        raise Invalid("Set DATABASE_URL to the PostgreSQL database to move to.")
    refuse_foreign()
    take_sole_use()
    if has_history():
        raise Conflict(f"An installation is already in {describe()}. Move to an empty database.")
    target = connections[DEFAULT_DB_ALIAS]
    with draft_in() as copy, opened(source, DEFAULT_DB_ALIAS) as file:
        _copy_alone(copy)
        verification = upgrade_and_verify(copy, str(source), None, unverified=unverified)
        with opened(copy, DEFAULT_DB_ALIAS), write():
            findings = list(map(str, verification.findings))
            COMMAND_LINE.audit(Action.DATABASE_MOVED, ROOT, checkpoint=str(verification.head), findings=findings)
        connections[DEFAULT_DB_ALIAS] = target
        with loading(copy, unverified=not verification.intact):
            seal(file.connection, clock.now())
    return verification


def _copy_alone(copy: Path) -> None:
    if not has_history():
        raise Invalid(f"No installation is in {describe()}. Set FLEETCONTROL_DATA_DIR to its data folder.")
    if TABLE in connection.introspection.table_names():
        raise Conflict(f"{describe()} was moved before, or is a backup, so may be out of date. Restore it instead.")
    take_sole_use()
    with connection.cursor() as cursor:
        cursor.execute("VACUUM INTO %s", [str(copy)])
