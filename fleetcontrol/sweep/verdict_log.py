"""Logging changes of verdict, in short batches. What one sweep has no time for, the next one does."""

import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db.models import BigIntegerField, Case, ExpressionWrapper, F, OuterRef, QuerySet, When
from django.db.models.functions import Coalesce
from django.utils import timezone

from fleetcontrol import bulk
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.escalation.hindsight import Hindsight
from fleetcontrol.reconciliation.changes import changes_digest, last_logged
from fleetcontrol.reconciliation.endings import Ending, endings
from fleetcontrol.reconciliation.models import VerdictChange
from fleetcontrol.reconciliation.tally import halted_roster
from fleetcontrol.reconciliation.verdicts import BY_RANK, judged
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.names import chain
from fleetcontrol.sweep.health import pulse
from fleetcontrol.sweep.models import Pulse
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdicts import Verdict

BATCH = 1000
_SECONDS_PER_SWEEP = 0.25
_LARGE_FLEET = 500
_RUSH = timedelta(seconds=4)


class _Changed(bulk.Row):
    id: int
    scope__name: str
    halt: int
    rank: int


class _Change(bulk.Row):
    worker_id: int
    halt_epoch: int
    verdict: str
    at: datetime
    entry_id: int = 0
    id: int = 0


def log_verdicts() -> None:
    for batches in (_log_endings(), _log_present()):
        # CPU time: by the clock, a starved machine would do one batch a sweep, and fall ever further behind.
        stop_at = time.thread_time() + _SECONDS_PER_SWEEP
        for _ in batches:
            if time.thread_time() > stop_at:
                break


def _log_present() -> Iterator[None]:
    halted = _past_the_rush(halted_roster())
    changed = bulk.select(_changed(halted), _Changed) if halted.standings else []
    for start in range(0, len(changed), BATCH):
        batch = {row.id: row.scope__name for row in changed[start : start + BATCH]}
        with write(bulk=True):
            # Judged again, since another sweeper may have logged them, or the halt have ended.
            roster = Roster(standings_of(batch.values()), timezone.now())
            rows = bulk.select(_changed(roster).filter(roster.halted(), pk__in=bulk.among(batch)), _Changed)
            changes = [_Change(row.id, row.halt, BY_RANK[row.rank].value, roster.now) for row in rows]
            _store(changes, batch.values())
        yield


def _past_the_rush(halted: Roster) -> Roster:
    """While a large fleet is hearing of a halt and answering, logging that each is waiting would only slow them."""
    since = halted.now - _RUSH
    fresh = {pk: each for pk, each in halted.standings.items() if each.halt and each.halt.started_at > since}
    if not fresh or Roster(fresh, halted.now).workers().count() <= _LARGE_FLEET:
        return halted
    return Roster({pk: each for pk, each in halted.standings.items() if pk not in fresh}, halted.now)


def _changed(roster: Roster) -> QuerySet[Any]:
    rank = Case(*(When(verdict=verdict, then=rank) for rank, verdict in enumerate(BY_RANK)))
    rows = judged(roster).annotate(halt=ExpressionWrapper(roster.halt_epoch, BigIntegerField()))
    return rows.alias(logged=Coalesce(last_logged(OuterRef("halt"), rank), -1)).exclude(rank=F("logged"))


def _log_endings() -> Iterator[None]:
    """A halt that has ended is judged once more, so the log ends right even if no sweep saw it."""
    done = pulse()
    resumes = Record.objects.filter(state=State.RUN, stop_epoch__gt=done.logged_epoch).order_by("stop_epoch")
    for resume in resumes.select_related("scope")[:BATCH]:
        ended = list(endings(resume))
        left = sorted((pk, index) for index, ending in enumerate(ended) for pk in _after(ending, done.logged_worker))
        for start in range(0, len(left), BATCH):
            batch = left[start : start + BATCH]
            final = [(each, each.verdicts([pk for pk, of in batch if of == index])) for index, each in enumerate(ended)]
            with write(bulk=True):
                if not _move_on(done, done.logged_epoch, batch[-1][0]):
                    return
                _store([change for each, verdicts in final for change in _last(each, verdicts)], [resume.scope.name])
            yield
        hindsights = [Hindsight(ending) for ending in ended]
        with write(bulk=True):
            if not _move_on(done, resume.stop_epoch, 0):
                return
            for hindsight in hindsights:
                hindsight.tell()
        yield


def _after(ending: Ending, worker: int) -> Iterable[int]:
    return ending.workers().filter(pk__gt=worker).values_list("pk", flat=True)


def _last(ending: Ending, verdicts: dict[int, Verdict]) -> list[_Change]:
    logged = Worker.objects.filter(pk__in=verdicts).values_list("pk", last_logged(ending.halt_epoch))
    at = ending.resume.effective_at
    return [_Change(pk, ending.halt_epoch, verdicts[pk].value, at) for pk, last in logged if last != verdicts[pk]]


def _move_on(done: Pulse, epoch: int, worker: int) -> bool:
    """False if another sweeper has got there first."""
    stored = pulse()
    if (stored.logged_epoch, stored.logged_worker) != (done.logged_epoch, done.logged_worker):
        return False
    stored.logged_epoch, stored.logged_worker = done.logged_epoch, done.logged_worker = epoch, worker
    stored.save()
    return True


def _store(changes: list[_Change], scopes: Iterable[str]) -> None:
    if not changes:
        return
    above_all = max(set.intersection(*(set(chain(name)) for name in set(scopes))), key=lambda name: len(chain(name)))
    entry = SYSTEM.audit("verdicts.logged", above_all, count=len(changes), digest=changes_digest(changes))
    for change in changes:
        change.entry_id = entry.pk
    bulk.insert(VerdictChange, changes)
