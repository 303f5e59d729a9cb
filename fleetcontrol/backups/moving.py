"""Moving an installation from SQLite to PostgreSQL. Nothing is lost, so unlike a restore this halts nothing."""

from pathlib import Path

from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.backups.databases import describe, draft_in, has_history, opened, refuse_foreign, take_sole_use
from fleetcontrol.backups.loading import loading, upgrade_and_verify
from fleetcontrol.backups.seal import TABLE, seal
from fleetcontrol.refusals import Conflict, Invalid
from fleetcontrol.reports.findings import Verification
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.names import ROOT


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
            COMMAND_LINE.audit("database.moved", ROOT, checkpoint=str(verification.head), findings=findings)
        connections[DEFAULT_DB_ALIAS] = target
        with loading(copy, unverified=not verification.intact):
            seal(file.connection, timezone.now())
    return verification


def _copy_alone(copy: Path) -> None:
    if not has_history():
        raise Invalid(f"No installation is in {describe()}. Set FLEETCONTROL_DATA_DIR to its data folder.")
    if TABLE in connection.introspection.table_names():
        raise Conflict(f"{describe()} was moved before, or is a backup, so may be out of date. Restore it instead.")
    take_sole_use()
    with connection.cursor() as cursor:
        cursor.execute("VACUUM INTO %s", [str(copy)])
