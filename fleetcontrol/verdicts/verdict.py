"""The verdict: written once, as an annotation, so it is right whether or not any sweep has run."""

from datetime import datetime, timedelta
from typing import TypedDict

from django.db.models import Case, Exists, F, IntegerField, OuterRef, Q, QuerySet, When
from django_stubs_ext import WithAnnotations

from fleetcontrol.epochs.models import Record, State
from fleetcontrol.verdicts.evidence import FENCE_HOLDS, open_contradiction
from fleetcontrol.verdicts.models import VerdictChange
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict


class _Judgement(TypedDict):
    rank: int
    late: bool
    was_silent: bool
    fence_holds: bool


Judged = WithAnnotations[Worker, _Judgement]
BY_RANK = tuple(Verdict)
# A poll is noted a moment after it came, so a process that has been killed can seem to have called since.
_CONTACT_LAG = timedelta(seconds=1)
# A fence stops new work, not work in flight, unless it has ended the process too.
KILLED = Q(fence_kills=True, last_seen__lte=F("fenced_at") + _CONTACT_LAG)


def judged(roster: Roster) -> QuerySet[Judged]:
    """The roster, each row with its verdict's `rank`. Read it with `verdict_of`, and filter it with `having`."""
    halt, owed = roster.halt_epoch, roster.owed
    # An installation that leaves has only stopped following.
    signed_off = Q(signed_off_epoch__gte=halt, is_installation=False)
    halting = Record.objects.filter(pk=OuterRef("ack_covers")).exclude(state=State.RUN)
    # A narrow record's epoch is also acknowledged by workers that it does not reach.
    was_halted = Exists(VerdictChange.objects.filter(worker=OuterRef(OuterRef("pk"))))
    of_a_halt = Exists(halting.filter(Q(only_key="", spare_percent=0) | was_halted))
    says_it_stopped = Q(ack_stopped=True, ack_covers__gte=owed) & ~roster.unheard_installations()
    busy = Q(Q(ack_covers__gte=halt) | Q(roster.halted(), of_a_halt), ack_stopped=False) & ~signed_off & ~KILLED
    busy &= Q(ended_at=None)
    # Gateways hold keys of their own, so no fence of an agent's cuts off what they have open.
    busy |= Q(~says_it_stopped, is_agent=True)
    first_that_fits = {
        Verdict.CONTRADICTED: open_contradiction(halt),
        Verdict.FENCED: FENCE_HOLDS & ~busy,
        Verdict.RUNNING: ~roster.halted(),
        Verdict.ATTESTED: roster.vouched_for(),
        Verdict.ENDED: Q(ended_at__isnull=False, is_installation=False),
        Verdict.HELD: Q(says_it_stopped, is_agent=True),
        Verdict.CLAIMED: says_it_stopped | signed_off,
        Verdict.OVERDUE: roster.missed("ack_required_by"),
        Verdict.DRAINING: Q(ack_covers__gte=owed, ack_stopped=False) | FENCE_HOLDS,
    }
    return roster.workers().annotate(
        rank=Case(
            *(When(fits, then=BY_RANK.index(verdict)) for verdict, fits in first_that_fits.items()),
            default=BY_RANK.index(Verdict.WAITING),
            output_field=IntegerField(),
        ),
        late=Case(When(late_halt=halt, then=True), default=False),
        was_silent=Case(When(roster.silent_before_halt(), then=True), default=False),
        fence_holds=Case(When(FENCE_HOLDS, then=True), default=False),
    )


def judge(worker: Worker, now: datetime) -> Judged | None:
    """One row with its verdict, or None if it has left the roster."""
    return judged(Roster.of(worker, now=now)).filter(pk=worker.pk).first()


def verdict_of(worker: Judged) -> Verdict:
    return BY_RANK[worker.rank]


def having(*verdicts: Verdict) -> Q:
    return Q(rank__in=[BY_RANK.index(verdict) for verdict in verdicts])


def unaccounted(roster: Roster) -> QuerySet[Judged]:
    return judged(roster).filter(having(*UNACCOUNTED))


def worst_first(workers: QuerySet[Judged]) -> QuerySet[Judged]:
    """Within a verdict, those that were already out of contact before the halt come last."""
    return workers.order_by("rank", "was_silent", "pk").select_related("scope", "ack")
