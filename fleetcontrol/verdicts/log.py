"""The log of verdicts: each change in a halted worker's."""

import time
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from django.db.models import BigIntegerField, Case, ExpressionWrapper, F, OuterRef, Subquery, When
from django.db.models.functions import Coalesce

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest, rfc3339
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import Standing, standings_of
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.names import chain
from fleetcontrol.verdicts.models import VerdictChange
from fleetcontrol.verdicts.tally import halted_roster
from fleetcontrol.verdicts.verdict import BY_RANK, judged
from fleetcontrol.workers.roster import Roster

BATCH = 1000
_SECONDS_PER_SWEEP = 0.25
_LARGE_FLEET = 500
RUSH = timedelta(seconds=4)


class Unlogged(bulk.Row):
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
    """The sweep's step: log changes of verdict in short batches. What one sweep has no time for, the next does."""
    # CPU time: by the clock, a starved machine would do one batch a sweep, and fall ever further behind.
    stop_at = time.thread_time() + _SECONDS_PER_SWEEP
    halted = _past_the_rush(halted_roster())
    changed = unlogged(halted) if halted else []
    for start in range(0, len(changed), BATCH):
        batch = {row.id: row.scope__name for row in changed[start : start + BATCH]}
        with write(bulk=True):
            # Judged again, since another sweeper may have logged them, or the halt have ended.
            log_changes(Roster(standings_of(batch.values()), clock.now()), among=batch)
        if time.thread_time() > stop_at:
            return


def _past_the_rush(halted: Roster) -> Roster:
    """The roster without a large fleet that is just hearing of a halt: logging that each waits would only slow them."""

    def is_fresh(standing: Standing) -> bool:
        return standing.halt is not None and standing.halt.started_at > halted.now - RUSH

    fresh = halted.part(is_fresh)
    if not fresh or fresh.workers().count() <= _LARGE_FLEET:
        return halted
    return halted.part(lambda standing: not is_fresh(standing))


def unlogged(roster: Roster, among: Collection[int] | None = None) -> list[Unlogged]:
    """The halted workers whose verdict is not the one last logged."""
    rank = Case(*(When(verdict=verdict, then=rank) for rank, verdict in enumerate(BY_RANK)))
    rows = judged(roster).filter(roster.halted()).annotate(halt=ExpressionWrapper(roster.halt_epoch, BigIntegerField()))
    rows = rows.alias(logged=Coalesce(last_logged(OuterRef("halt"), rank), -1)).exclude(rank=F("logged"))
    return bulk.select(rows if among is None else rows.filter(pk__in=bulk.among(among)), Unlogged)


def log_changes(roster: Roster, among: Collection[int] | None = None) -> None:
    """Log each of those verdicts at the roster's time, inside a `write()`."""
    if not (rows := unlogged(roster, among)):
        return
    changes = [_Change(row.id, row.halt, BY_RANK[row.rank].value, roster.now) for row in rows]
    above_all = set.intersection(*(set(chain(name)) for name in {row.scope__name for row in rows}))
    lowest = max(above_all, key=lambda name: len(chain(name)))
    entry = SYSTEM.audit(Action.VERDICTS_LOGGED, lowest, count=len(changes), digest=changes_digest(changes))
    for change in changes:
        change.entry_id = entry.pk
    bulk.insert(VerdictChange, changes)


def last_logged(halt_epoch: int | OuterRef, value: str | Case = "verdict") -> Subquery:
    """An annotation for workers: the verdict last logged in this halt, or null."""
    # Asked for one halt, which its statistics have yet to see, PostgreSQL would read all that halt's rows for each
    # worker. In this order only the index by worker can serve.
    changes = VerdictChange.objects.filter(worker=OuterRef("pk"), halt_epoch__lte=halt_epoch)
    if_of_this_halt = Case(When(halt_epoch=halt_epoch, then=value))
    return Subquery(changes.order_by("-halt_epoch", "-pk").values_list(if_of_this_halt)[:1])


def changes_digest(changes: Sequence[Any]) -> str:
    """What a `verdicts.logged` entry holds, of its changes in the order of their ids."""
    spelled = cache(rfc3339)
    return digest([[change.worker_id, change.halt_epoch, change.verdict, spelled(change.at)] for change in changes])
