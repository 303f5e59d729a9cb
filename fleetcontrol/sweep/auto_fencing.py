"""The sweep's step that places automatic fences and lifts them again."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.escalation.calling import call_people
from fleetcontrol.fencing.coverage import live_fences, outlasting
from fleetcontrol.fencing.models import Fence, Reach
from fleetcontrol.fencing.sync import audit_fences, is_anything_fenced, is_out_of_sync, release_fences, sync_fences
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.sweep.health import up_since
from fleetcontrol.verdicts.fence_plan import (
    Due,
    departed_holders,
    dues,
    grace_is_over,
    idle_tokens,
    place_fences,
    short_of_killing,
)
from fleetcontrol.verdicts.observers import judge_again
from fleetcontrol.verdicts.tally import halted_roster
from fleetcontrol.workers.roster import Roster

_BATCH = 250


def keep_fences() -> None:
    """Place and end automatic fences. Targets follow last, so one that two halts need is never opened in between."""
    _end_with_their_halts()
    since, halted = up_since(), halted_roster()
    for due in dues(halted, up_since=since):
        if due.is_automatic:
            _place(due, halted, since)
    if is_anything_fenced() and is_out_of_sync():
        with write(bulk=True):
            sync_fences(SYSTEM)
            judge_again(actor=SYSTEM)


def _place(due: Due, halted: Roster, since: datetime | None) -> None:
    if due.unfenced().exists():
        if due.reach == Reach.OWN:
            # Evidence may have come since this sweep called people, and a fence would settle it with nobody told.
            # That step reports its own faults, and none may hold up a fence.
            with suppress(Exception):
                call_people()
        _in_batches(due, due.unfenced(), place_fences)
    if due.reach > Reach.OWN:
        _in_batches(
            due, _not_fenced_for(due, idle_tokens(due.roster, halted), token=OuterRef("pk"), worker=None), place_fences
        )
        _in_batches(due, _not_fenced_for(due, departed_holders(due.roster), worker=OuterRef("pk")), place_fences)
        if (waiting := short_of_killing(due.roster.standings)).exists() and grace_is_over(due, halted, up_since=since):
            _in_batches(due, waiting, _let_kill)


def _in_batches(due: Due, rows: QuerySet[Any], act: Callable[[Due, QuerySet[Any]], None]) -> None:
    """Act on the rows, each batch in its own `write()`, for as long as the records that call for it are in force."""
    ids, names = list(rows.values_list("pk", flat=True)), [each.scope.name for each in due.roster.standings.values()]
    for start in range(0, len(ids), _BATCH):
        with write(bulk=True):
            if standings_of(names) != due.roster.standings:
                return
            act(due, rows.filter(pk__in=ids[start : start + _BATCH]))


def _let_kill(due: Due, fences: QuerySet[Fence]) -> None:
    fences = Fence.objects.filter(pk__in=list(fences.values_list("pk", flat=True)))
    fences.update(reach=Reach.KILLING)
    audit_fences(SYSTEM, Action.FENCE_REQUESTED, fences)


def _not_fenced_for(due: Due, holders: QuerySet[Any], **theirs: Any) -> QuerySet[Any]:
    """The holders with no fence since the stop, not even a lifted one: an owner's lift stands until the next stop."""
    assert due.standing.ruling
    since_the_stop = Fence.objects.filter(requested_at__gte=due.standing.ruling.effective_at, **theirs)
    return holders.filter(~Exists(since_the_stop))


def _end_with_their_halts() -> None:
    automatic = live_fences().filter(ends_with_halt=True)
    halts = list(automatic.order_by().values_list("scope_id", "scope__name", "halt_epoch").distinct())
    standings = standings_of({name for _, name, _ in halts}) if halts else {}
    for scope_id, _, halt_epoch in halts:
        if (halt := standings[scope_id].halt) and halt.epoch == halt_epoch:
            continue
        while ids := list(
            automatic.filter(scope_id=scope_id, halt_epoch=halt_epoch).values_list("pk", flat=True)[:_BATCH]
        ):
            with write(bulk=True):
                kept = list(automatic.filter(outlasting(), pk__in=ids).values_list("pk", flat=True))
                Fence.objects.filter(pk__in=kept).update(ends_with_halt=False)
                audit_fences(
                    SYSTEM, Action.FENCE_KEPT, Fence.objects.filter(pk__in=kept), reason="It was contradicted."
                )
                release_fences(SYSTEM, automatic.filter(pk__in=ids), "Its halt has ended.")
