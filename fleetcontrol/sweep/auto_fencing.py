"""The sweep's step that places automatic fences and lifts them again."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import Standing, standings_of
from fleetcontrol.escalation.calling import call_people
from fleetcontrol.fencing.coverage import live_fences, outlasting
from fleetcontrol.fencing.fences import draft_fence
from fleetcontrol.fencing.models import Fence, Reach
from fleetcontrol.fencing.sync import (
    audit_fences,
    is_anything_fenced,
    is_out_of_sync,
    release_fences,
    request_fences,
    sync_fences,
)
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.sweep.health import up_since
from fleetcontrol.verdicts.fence_plan import (
    Due,
    cutting_off_others,
    departed_holders,
    dues,
    grace_is_over,
    idle_tokens,
    on_roster,
    place_fences,
    short_of_killing,
    still_needs,
)
from fleetcontrol.verdicts.observers import judge_again
from fleetcontrol.verdicts.tally import halted_roster
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

_BATCH = 250
_CAUSE = ("halt_epoch", "revocation_ref", "reach")


def keep_fences() -> None:
    """Place and end automatic fences. Targets follow last, so one that two halts need is never opened in between."""
    _end_with_their_halts()
    since, halted = up_since(), halted_roster()
    _give_back_what_is_shared(halted)
    for due in dues(halted, up_since=since):
        if due.is_automatic:
            _place(due, halted, since)
    if is_anything_fenced() and is_out_of_sync():
        with write(bulk=True):
            sync_fences(SYSTEM)
            judge_again(actor=SYSTEM)


def _give_back_what_is_shared(halted: Roster) -> None:
    """Replace each fence that reaches too far by one that takes only its worker's own."""
    too_wide = list(cutting_off_others(halted).values_list("pk", flat=True))
    for start in range(0, len(too_wide), _BATCH):
        with write(bulk=True):
            if not halted.is_current():
                return
            fences = live_fences().filter(~outlasting(), pk__in=too_wide[start : start + _BATCH])
            rows = Worker.objects.filter(pk__in=fences.values("worker"))
            own = [draft_fence(row, halted.standing_for(row), Reach.OWN, "It is still halted.") for row in rows]
            release_fences(SYSTEM, fences, "A worker that may act shares one of its credentials.")
            request_fences(SYSTEM, own, ends_with_halt=True)


def _place(due: Due, halted: Roster, since: datetime | None) -> None:
    if due.unfenced().exists():
        if due.reach == Reach.OWN:
            # Evidence may have come since this sweep called people, and a fence would settle it with nobody told.
            # That step reports its own faults, and none may hold up a fence.
            with suppress(Exception):
                call_people()
        _in_batches(due, due.unfenced(), place_fences)
    if due.reach > Reach.OWN and due.stops_whole_scopes:
        _in_batches(
            due, _not_fenced_for(due, idle_tokens(due.roster, halted), token=OuterRef("pk"), worker=None), place_fences
        )
        _in_batches(due, _not_fenced_for(due, departed_holders(due.roster), worker=OuterRef("pk")), place_fences)
    waiting = short_of_killing(due.roster)
    if due.reach > Reach.OWN and waiting.exists() and grace_is_over(due, halted, up_since=since):
        _in_batches(due, waiting, _let_kill)


def _in_batches(due: Due, rows: QuerySet[Any], act: Callable[[Due, QuerySet[Any]], None]) -> None:
    """Act on the rows, each batch in its own `write()`, for as long as the records that call for it are in force."""
    ids = list(rows.values_list("pk", flat=True))
    for start in range(0, len(ids), _BATCH):
        with write(bulk=True):
            if not due.roster.is_current():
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
    placed = list(automatic.order_by().values_list("scope__name", *_CAUSE).distinct())
    roster = Roster(standings_of({name for name, *_ in placed}) if placed else {}, clock.now())
    for cause in (dict(zip(_CAUSE, each, strict=True)) for each in {each[1:] for each in placed}):
        ended = automatic.filter(on_roster(roster.part(partial(_has_no_need, cause))), **cause)
        while ids := list(ended.values_list("pk", flat=True)[:_BATCH]):
            with write(bulk=True):
                kept = list(automatic.filter(outlasting(), pk__in=ids).values_list("pk", flat=True))
                Fence.objects.filter(pk__in=kept).update(ends_with_halt=False)
                audit_fences(
                    SYSTEM, Action.FENCE_KEPT, Fence.objects.filter(pk__in=kept), reason="It was contradicted."
                )
                release_fences(SYSTEM, automatic.filter(pk__in=ids), "Its halt has ended.")


def _has_no_need(cause: Mapping[str, Any], standing: Standing) -> bool:
    return not still_needs(standing, **cause)
