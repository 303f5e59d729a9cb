"""The verdict: written once, as an annotation, so it is right whether or not any sweep has run."""

from datetime import datetime
from typing import TypedDict

from django.db.models import Case, F, IntegerField, Q, QuerySet, When
from django_stubs_ext import WithAnnotations

from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdicts import UNACCOUNTED, Verdict


class _Judgement(TypedDict):
    rank: int
    late: bool
    was_silent: bool


Judged = WithAnnotations[Worker, _Judgement]
BY_RANK = tuple(Verdict)


def judged(roster: Roster) -> QuerySet[Judged]:
    """The roster, each row with its verdict's `rank`. Read it with `verdict_of`, and filter it with `having`."""
    halt, owed = roster.halt_epoch, roster.owed
    first_that_fits = {
        Verdict.CONTRADICTED: Q(Q(fenced_at=None) | Q(fenced_at__lt=F("contradicted_at")), contradicted_halt=halt),
        Verdict.FENCED: Q(fenced_at__isnull=False),
        Verdict.RUNNING: ~roster.halted(),
        Verdict.ATTESTED: Q(attested_halt=halt),
        Verdict.CLAIMED: Q(ack_stopped=True, ack_covers__gte=owed) | Q(signed_off_epoch__gte=halt),
        Verdict.OVERDUE: roster.missed("ack_required_by"),
        Verdict.DRAINING: Q(ack_covers__gte=owed),
    }
    return roster.workers().annotate(
        rank=Case(
            *(When(fits, then=BY_RANK.index(verdict)) for verdict, fits in first_that_fits.items()),
            default=BY_RANK.index(Verdict.WAITING),
            output_field=IntegerField(),
        ),
        late=Case(When(late_halt=halt, then=True), default=False),
        was_silent=Case(When(roster.silent_before_halt(), then=True), default=False),
    )


def judge(worker: Worker, now: datetime) -> Judged | None:
    """One row with its verdict, or None if it has left the roster."""
    return judged(Roster(standings_of([worker.scope.name]), now)).filter(pk=worker.pk).first()


def verdict_of(worker: Judged) -> Verdict:
    return BY_RANK[worker.rank]


def having(*verdicts: Verdict) -> Q:
    return Q(rank__in=[BY_RANK.index(verdict) for verdict in verdicts])


def unaccounted(roster: Roster) -> QuerySet[Judged]:
    return judged(roster).filter(having(*UNACCOUNTED))


def worst_first(workers: QuerySet[Judged]) -> QuerySet[Judged]:
    """Within a verdict, those that were already out of contact before the halt come last."""
    return workers.order_by("rank", "was_silent", "pk").select_related("scope", "ack")
