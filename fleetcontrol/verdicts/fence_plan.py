"""The one plan of who is to be fenced, and which of those fences are only proposed to an owner."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet

from fleetcontrol.audit import bulk
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.fencing.coverage import (
    above_fenceable,
    fenceable,
    gated,
    held_by,
    holding,
    live_credentials,
    live_fences,
)
from fleetcontrol.fencing.fences import draft_fence
from fleetcontrol.fencing.models import Credential, Fence, Reach
from fleetcontrol.fencing.sync import request_fences
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Fencing, Token
from fleetcontrol.verdicts.verdict import Judged, having, judged
from fleetcontrol.workers.ancestry import with_descendants
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict

# How long a stop lets processes report before a fence kills them.
GRACE = timedelta(seconds=30)


@dataclass(frozen=True)
class Due:
    """Workers that one cause calls to be fenced. A pause must not become an outage, so it reaches less far."""

    reason: str
    reach: Reach
    roster: Roster
    workers: QuerySet[Judged]
    outlasts_the_halt: bool = False

    @property
    def standing(self) -> Standing:
        return next(iter(self.roster.standings.values()))

    @property
    def is_automatic(self) -> bool:
        return is_automatic(self.standing)

    def taken_from(self) -> QuerySet[Judged]:
        """Those from which, or from whose descendants, such a fence takes something."""
        return self.workers.filter(
            fenceable(Reach.KILLING) if self.reach > Reach.OWN else fenceable(Reach.OWN) | above_fenceable(Reach.OWN)
        )

    def unfenced(self) -> QuerySet[Judged]:
        """Those that the sweep has yet to fence, if fencing is automatic."""
        return self.taken_from().filter(~Exists(live_fences().filter(worker=OuterRef("pk"), reach__gte=self.reach)))

    def proposed(self) -> QuerySet[Judged]:
        """Those with something left that only an owner's click will take."""
        if not self.is_automatic:
            return self.workers.filter(
                holding(target__wanted=False) | Q(gated() | above_fenceable(Reach.KILLING), gate_closed_at=None)
            )
        if self.standing.state == State.STOP:
            return self.workers.none()
        return self.workers.filter(holding(target__wanted=False, target__reach__gt=self.reach))


def dues(roster: Roster, *, up_since: datetime | None) -> Iterator[Due]:
    """`up_since` is when the server last came up: workers get a lease from then to answer."""
    if not (live_credentials().exists() or Token.objects.filter(gated=True).exists()):
        return
    for part in _alike(roster):
        standing, rows = next(iter(part.standings.values())), judged(part)
        assert standing.ruling
        if standing.state == State.STOP:
            stopped = rows.filter(_not_lifted_since(standing.ruling.effective_at))
            yield Due("Its scope is stopped.", Reach.SHARED, part, stopped)
        contradicted = rows.filter(having(Verdict.CONTRADICTED), _not_lifted_since(OuterRef("contradicted_at")))
        yield Due("It acted after the halt.", Reach.OWN, part, contradicted, outlasts_the_halt=True)
        if up_since and up_since + timedelta(seconds=standing.policy.lease_seconds) <= roster.now:
            yield _at_the_escalation(part, part.missed("escalate_at"))


@dataclass(frozen=True)
class Plan:
    """What some `Due`s come to, for people to read: whom the sweep fences, and whom it leaves to an owner."""

    automatic: QuerySet[Worker]
    proposed: QuerySet[Worker]

    @classmethod
    def of(cls, dues: Iterable[Due]) -> "Plan":
        automatic, proposed = set[int](), set[int]()
        for due in dues:
            automatic.update(due.taken_from().values_list("pk", flat=True) if due.is_automatic else ())
            proposed.update(due.proposed().values_list("pk", flat=True))
        return cls(*(Worker.objects.filter(pk__in=bulk.among(pks)) for pks in (automatic, proposed)))


def plan_now(roster: Roster) -> Plan:
    """The server's downtime only puts a fence off, so this leaves it out."""
    return Plan.of(dues(roster, up_since=datetime.min.replace(tzinfo=UTC)))


def plan_at_the_escalation(roster: Roster) -> Plan:
    """What is still to come for paused workers, if they stay unaccounted for."""
    to_come = ~Exists(live_fences().filter(worker=OuterRef("pk")))
    paused = (part for part in _alike(roster) if next(iter(part.standings.values())).state == State.PAUSE)
    return Plan.of(_at_the_escalation(part, ~part.missed("escalate_at") & Q(to_come)) for part in paused)


def taken_by_a_stop(roster: Roster) -> QuerySet[Credential]:
    """The credentials that a stop of these scopes, published now, would fence with nobody's confirmation."""
    automatic = roster.part(is_automatic)
    workers = with_descendants(list(automatic.workers().filter(fenceable()).values_list("pk", flat=True)))
    absent = Q(token__in=idle_tokens(automatic, roster)) | Q(worker__in=departed_holders(automatic))
    return live_credentials().filter(held_by(workers) | absent)


def idle_tokens(roster: Roster, everyone: Roster) -> QuerySet[Token]:
    """Join tokens with credentials and no worker on the roster, as a cron job's between its runs."""
    tokens = Token.objects.filter(pk__in=live_credentials().values("token"), scope_id__in=list(roster.standings))
    return tokens.filter(~Exists(everyone.workers().filter(join_token=OuterRef("pk"))))


def departed_holders(roster: Roster) -> QuerySet[Worker]:
    """Rows that left with a credential still attached, which the process that replaced them may well be using."""
    passed_on = live_credentials().filter(worker__left_epoch=None, worker__isnull=False).values("target")
    holders = live_credentials().exclude(target__in=passed_on).values("worker")
    return Worker.objects.filter(roster.everyone(), pk__in=holders, left_epoch__lt=roster.halt_epoch)


def is_automatic(standing: Standing) -> bool:
    return standing.policy.fencing == Fencing.AUTO


def _at_the_escalation(part: Roster, which: Q) -> Due:
    halt = next(iter(part.standings.values())).halt
    assert halt
    late = judged(part).filter(having(*UNACCOUNTED), which, _not_lifted_since(halt.started_at))
    return Due("It was still unaccounted for when the halt escalated.", Reach.OWN, part, late)


def place_fences(due: Due, holders: Iterable[Worker | Token]) -> None:
    """Inside a `write()`. Which of them stay is settled once their halt has ended."""
    fences = [draft_fence(holder, due.standing, due.reach, due.reason) for holder in holders]
    request_fences(SYSTEM, fences, ends_with_halt=True)


def short_of_killing(scopes: Iterable[int]) -> QuerySet[Fence]:
    """A stop's fences in these scopes that hold back a credential which kills processes."""
    killing = live_credentials().filter(target__reach=Reach.KILLING)
    return live_fences().filter(
        Exists(killing.filter(worker=OuterRef("worker"))) | Exists(killing.filter(token=OuterRef("token"))),
        reach=Reach.SHARED,
        scope_id__in=list(scopes),
    )


def grace_ends(stopped: Standing, up_since: datetime) -> datetime:
    assert stopped.ruling
    return max(stopped.ruling.effective_at, up_since) + GRACE


def grace_is_over(due: Due, halted: Roster, *, up_since: datetime | None) -> bool:
    """For a stop: whether those that a fence would kill have all reported, or have had their time to."""
    if up_since and grace_ends(due.standing, up_since) <= due.roster.now:
        return True
    yet_to_report = having(Verdict.WAITING, Verdict.DRAINING, Verdict.OVERDUE)
    # A workload's other workers may be in any stopped scope, and not only in those of this `due`.
    stopped = halted.where(lambda each: each.state == State.STOP)
    waiting = short_of_killing(due.roster.standings)
    theirs = Q(worker__in=waiting.values("worker")) | Q(token__in=waiting.values("token"))
    workloads = live_credentials().filter(theirs, target__reach=Reach.KILLING).values("target")
    return not judged(halted).filter(yet_to_report, stopped, holding(target__in=workloads)).exists()


def _alike(roster: Roster) -> list[Roster]:
    """The halted scopes, grouped by all that fencing depends on."""
    parts = roster.parts(
        lambda each: each.halt and (each.halt, each.ruling, each.policy.fencing, each.policy.lease_seconds)
    )
    return list(parts.values())


def _not_lifted_since(cause: datetime | OuterRef) -> Q:
    """An owner's lift stands until there is a newer cause."""
    lifted = Fence.objects.filter(worker=OuterRef("pk"), lifted_at__gte=cause).exclude(lifted_by=SYSTEM.name)
    return ~Q(Exists(lifted))
