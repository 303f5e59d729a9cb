"""Applying, retrying and lifting fences in the back ends. Any step can be repeated, so a crash loses nothing."""

import json
import threading
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.encryption.fields import CANNOT_READ, is_readable
from fleetcontrol.fencing.backends import Backend, BackendError, ReadBack, UnknownReference, backend_names, get_backend
from fleetcontrol.fencing.coverage import live_credentials
from fleetcontrol.fencing.models import Target
from fleetcontrol.fencing.sync import audit_many, sync_fences
from fleetcontrol.jobs.runner import Failed, JobKind, Outcome
from fleetcontrol.scopes.actors import SYSTEM

READ_AGAIN_SECONDS = 5
# With more fences than this allows, each is read less often.
_READS_PER_SECOND = 10
# Sessions and pods take a while to end. An error is told at once.
_PARTIAL_READS_BEFORE_ALARM = 5
_LIFTED = "lifted"
_STAND_BY_SECONDS = 5
_standing_by = threading.Lock()


class Fences(JobKind[Target]):
    name, model = "fences", Target
    timeout_seconds = 45.0

    def rows(self) -> QuerySet[Target]:
        return Target.objects.all()

    def back_off(self, failures: int) -> timedelta:
        return timedelta(seconds=min(2 ** min(failures - 1, 5), 30))

    def attempt(self, row: Target) -> tuple[ReadBack, timedelta] | str | None:
        try:
            backend = get_backend(row.backend)
            return _fence(backend, row) if row.wanted else _lift(backend, row)
        except BackendError as error:
            raise Failed(str(error)) from None

    def settle(self, row: Target, outcome: Outcome) -> None:
        was_read_back = row.read_back_at is not None
        if outcome.result == _LIFTED:
            if row.prior is not None:
                _audit(Action.FENCE_LIFTED, row)
            row.prior = row.applied_at = row.read_back_at = None
        elif outcome.error:
            row.read_back_at = None
            if row.failures == 1:
                _raise_alarm(
                    row, Action.FENCE_FAILED, f"{row} could not be {'fenced' if row.wanted else 'lifted'}: {row.error}"
                )
        elif outcome.result and row.wanted and row.applied_at:
            self._settle_reading(row, *outcome.result)
        if was_read_back and row.read_back_at is None:
            row.save()
            sync_fences(SYSTEM)

    def overtaken(self, claimed: Target) -> None:
        """Do the job again after a stale call, as from a process that was frozen just before it made that."""
        row = Target.objects.get(pk=claimed.pk)
        was_only_reading = claimed.wanted and claimed.read_back_at
        if row.wanted == claimed.wanted or claimed.prior is None or was_only_reading:
            return
        row.prior = claimed.prior if row.prior is None else row.prior
        row.effective_at, row.read_back_at, row.due_at = None, None, clock.now()
        row.save()
        sync_fences(SYSTEM)

    def _settle_reading(self, row: Target, reading: ReadBack, delay: timedelta) -> None:
        assert row.applied_at
        now = clock.now()
        if reading.disabled:
            seconds = max(READ_AGAIN_SECONDS, Target.objects.filter(wanted=True).count() / _READS_PER_SECOND)
            row.partial_reads, row.due_at = 0, row.due_at or now + timedelta(seconds=seconds)
            if row.read_back_at is None and delay:
                row.effective_at = row.effective_at or now + delay
                if now < row.effective_at:
                    row.due_at = min(row.due_at, row.effective_at)
                    return
            if row.read_back_at is None:
                _audit(Action.FENCE_READ_BACK, row)
            row.read_back_at, row.disabled_since = now, row.disabled_since or now
            return
        row.effective_at = None
        if row.read_back_at is None and now < row.applied_at + delay:
            # A slow back end may also be slow to show the change.
            row.due_at = row.due_at or now + timedelta(seconds=1)
            return
        row.error = reading.detail or "It does not read back as disabled."
        if row.read_back_at:
            _raise_alarm(
                row, Action.FENCE_UNDONE, f"The fence on {row} came undone, and is being applied again: {row.error}"
            )
            row.read_back_at, row.applied_at, row.due_at = None, None, now
            return
        row.partial_reads += 1
        row.due_at = row.due_at or now + self.back_off(row.partial_reads)
        if row.partial_reads == _PARTIAL_READS_BEFORE_ALARM:
            _raise_alarm(row, Action.FENCE_FAILED, f"{row} is only partly fenced: {row.error}")


FENCES = Fences()


def backends_in_use() -> frozenset[str]:
    names = live_credentials().values_list("target__backend", flat=True).distinct()
    return frozenset(names if backend_names() else ())


def keep_backends_ready(names: frozenset[str]) -> None:
    """Have these back ends `stand_by`, every few seconds, in a process that would apply their fences."""
    if names and not _standing_by.locked():
        threading.Thread(target=_stand_by, args=(names,), name="stand-by", daemon=True).start()


def _stand_by(names: frozenset[str]) -> None:
    with _standing_by:
        for name in names:
            # Readiness, and any fence, report a back end that is down.
            with suppress(BackendError):
                get_backend(name).stand_by()
        time.sleep(_STAND_BY_SECONDS)


def _fence(backend: Backend, row: Target) -> tuple[ReadBack, timedelta] | None:
    """Disable the credential if need be. Returns how it reads back, and the back end's delay."""
    # Applying it again during the delay would hide that someone had undone it, and so restarted the delay.
    if row.read_back_at is None and not row.is_taking_effect:
        ours = Target.objects.filter(pk=row.pk, tries=row.tries, wanted=True)
        if row.prior is None:
            row.prior = json.dumps(backend.check(row.ref))
            with write(bulk=True):
                if not ours.update(prior=row.prior):
                    return None
        backend.fence(row.ref, row.revocation_ref)
        with write(bulk=True):
            if ours.filter(applied_at=None).update(applied_at=clock.now(), effective_at=None):
                _audit(Action.FENCE_APPLIED, row)
    return _read_back(backend, row), timedelta(seconds=backend.delay_seconds)


def _read_back(backend: Backend, row: Target) -> ReadBack:
    try:
        return backend.read_back(row.ref)
    except UnknownReference:
        # Only one that was seen disabled there: any other may be missing because the back end is the wrong one.
        if row.read_back_at and backend.deleting_cuts_off:
            return ReadBack(True)
        raise


def _lift(backend: Backend, row: Target) -> str:
    if not is_readable(row.prior):
        raise Failed(f"How it was before the fence {CANNOT_READ}, so it stays disabled.")
    if row.prior is not None:
        # A credential that has been deleted meanwhile has nothing left to restore.
        with suppress(UnknownReference):
            backend.lift(row.ref, json.loads(row.prior), row.revocation_ref)
    return _LIFTED


def _raise_alarm(row: Target, action: Action, alarm: str) -> None:
    row.alarm = alarm
    _audit(action, row, error=row.error)


def _audit(action: Action, row: Target, **details: Any) -> None:
    holders = defaultdict(list)
    credentials = row.credentials.select_related("scope")
    for credential in credentials.filter(removed_at=None) or credentials.order_by("-removed_at")[:1]:
        holders[credential.scope.name].append(credential.subject)
    for scope, subjects in holders.items():
        facts = {"backend": row.backend, "ref": row.ref, "revocation_ref": row.revocation_ref}
        audit_many(SYSTEM, action, scope, subjects, **facts, **details)
