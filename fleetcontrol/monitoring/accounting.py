"""How long each scope's latest halt took to account for, from the log of verdicts."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from math import inf

from django.db.models import Count, Exists, F, Max, OuterRef, Q, Subquery, Value
from django.db.models.functions import Coalesce

from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Halt
from fleetcontrol.reconciliation.models import VerdictChange
from fleetcontrol.workers.models import PastStay
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdicts import UNACCOUNTED, Verdict


@dataclass(frozen=True)
class Accounting:
    scope_id: int
    halt_epoch: int
    seconds: float


def accountings(roster: Roster, unaccounted: set[int]) -> Iterator[Accounting]:
    """`unaccounted` are the scopes with such workers now. A scope with no worker in its latest halt is left out."""
    halts = _latest_halts(roster)
    logged = _logged({halt.epoch for halt in halts.values()})
    for pk, halt in halts.items():
        last_at, still_open = logged.get((pk, halt.epoch), (None, 0))
        if still_open or pk in unaccounted:
            so_far = (roster.now - halt.started_at).total_seconds()
            yield Accounting(pk, halt.epoch, so_far if roster.standings[pk].halt else inf)
        elif last_at:
            yield Accounting(pk, halt.epoch, (last_at - halt.started_at).total_seconds())


def _latest_halts(roster: Roster) -> dict[int, Halt]:
    """A halt that began and ended between two scrapes counts too."""
    halting = Record.objects.filter(halt_epoch__isnull=False).values_list("scope")
    own = {pk: Halt(*halt) for pk, *halt in halting.annotate(Max("halt_epoch"), Max("halt_started_at"))}
    latest = {}
    for pk, standing in roster.standings.items():
        past = (own[scope.pk] for scope in standing.chain if scope.pk in own)
        if halt := standing.halt or max(past, key=lambda each: each.epoch, default=None):
            latest[pk] = halt
    return latest


def _logged(halts: set[int]) -> dict[tuple[int, int], tuple[datetime | None, int]]:
    """By scope and halt: when the last of the workers that it began with was accounted for, and how many never were."""
    own = VerdictChange.objects.filter(worker=OuterRef("worker"), halt_epoch=OuterRef("halt_epoch"))
    before = own.filter(pk__lt=OuterRef("pk")).order_by("-pk").values("verdict")[:1]
    halt = OuterRef("halt_epoch")
    stay = PastStay.objects.filter(worker=OuterRef("worker"), enrolled_epoch__lt=halt, left_epoch__gte=halt)
    from_the_start = Q(worker__enrolled_epoch__lt=F("halt_epoch")) | Q(Exists(stay))
    is_open = Q(verdict__in=UNACCOUNTED)
    rows = (
        VerdictChange.objects.filter(halt_epoch__in=halts)
        .alias(before=Coalesce(Subquery(before), Value(Verdict.WAITING.value)))
        .values_list("worker__scope", "halt_epoch")
        .annotate(
            last_at=Max("at", filter=~is_open & Q(before__in=UNACCOUNTED) & from_the_start),
            still_open=Count("pk", filter=is_open & ~Q(Exists(own.filter(pk__gt=OuterRef("pk"))))),
        )
    )
    return {(scope, halt): (last_at, still_open) for scope, halt, last_at, still_open in rows}
