"""Restoring a backup. All is checked and changed in a private copy, so a failure leaves the database as it was."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from django.db import DEFAULT_DB_ALIAS, DatabaseError, connection
from django.utils import timezone

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.notifications.messages import when
from fleetcontrol.operations import after_restore
from fleetcontrol.operations.after_restore import Replaced, keep, reapply, set_aside
from fleetcontrol.operations.backup import unseal
from fleetcontrol.operations.databases import (
    describe,
    draft_in,
    has_history,
    is_damage,
    make_private,
    opened,
    refuse_foreign,
    take_sole_use,
)
from fleetcontrol.operations.load_backup import load, upgrade_and_verify
from fleetcontrol.reports.verify_chain import Checkpoint, Verification
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Conflict, Invalid

_CLOCK_SKEW = timedelta(minutes=1)


@dataclass(frozen=True)
class Backup:
    """A private copy that has been checked, and migrated to this release."""

    copy: Path
    taken_at: datetime
    verification: Verification


@dataclass(frozen=True)
class Restored:
    halts: list[Record]
    replaced_kept_at: Path | None
    reapplied: list[str]


@contextmanager
def read_backup(
    file: BinaryIO, name: str, *, checkpoint: Checkpoint | None = None, unverified: bool = False
) -> Iterator[Backup]:
    with draft_in() as copy:
        with copy.open("wb") as output:
            shutil.copyfileobj(file, output)
        taken_at = unseal(copy, name)
        yield Backup(copy, taken_at, upgrade_and_verify(copy, name, checkpoint, unverified=unverified))


def restore(backup: Backup, *, replace: bool = False, past: int = 0) -> Restored:
    if not past and backup.taken_at > timezone.now() + _CLOCK_SKEW:
        raise Invalid(
            f"The backup was taken at {when(backup.taken_at)}, later than this machine's clock, from which new epochs "
            "are reckoned. Set the clock, or give --past."
        )
    with closing(connection) if connection.vendor == "sqlite" else nullcontext():
        replaced = _make_room(replace)
        with opened(backup.copy, DEFAULT_DB_ALIAS), write():
            restored = _make_safe(backup, replaced, max(past, replaced.last_epoch))
        load(backup.copy, unverified=not backup.verification.intact)
    return restored


def _make_room(replace: bool) -> Replaced:
    refuse_foreign(overwriting=connection.vendor == "sqlite")
    make_private()
    try:
        take_sole_use()
        if not has_history():
            return Replaced()
        if not replace:
            raise Conflict(f"An installation is in {describe()}. To keep a copy of it and replace it, add --replace.")
        return keep()
    except DatabaseError as error:
        if not is_damage(error):
            raise
        if not replace:
            raise Conflict(f"{describe()} is damaged. To set it aside and replace it, add --replace.") from None
    replaced = set_aside()
    make_private()
    take_sole_use()
    return replaced


def _make_safe(backup: Backup, replaced: Replaced, past: int) -> Restored:
    facts = {"checkpoint": str(backup.verification.head), "findings": list(map(str, backup.verification.findings))}
    COMMAND_LINE.audit(Action.BACKUP_RESTORED, ROOT, taken_at=backup.taken_at, **facts)
    after_restore.drop_what_is_stale()
    after_restore.pause_everything(backup.taken_at, past)
    reapplied = reapply(replaced)
    after_restore.recheck_workers(backup.taken_at)
    after_restore.add_stand_ins()
    halts = Record.objects.filter(in_force__isnull=False).exclude(state=State.RUN).select_related("scope")
    return Restored(list(halts.order_by("scope__name")), replaced.kept_at, reapplied)
