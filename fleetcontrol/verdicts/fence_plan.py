"""The one plan of who is to be fenced, and which of those fences are only proposed to an owner."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache

from django.db.models import Exists, OuterRef, Q, QuerySet

from fleetcontrol.audit import bulk, clock
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.only import Only
from fleetcontrol.epochs.standing import Standing, standings_under
from fleetcontrol.fencing.coverage import (
    above_fenceable,
    fenceable,
    gated,
    held_by,
    holding,
    live_credentials,
    live_fences,
    outlasting,
)
from fleetcontrol.fencing.fences import draft_fence
from fleetcontrol.fencing.models import Credential, Fence, Reach
from fleetcontrol.fencing.sync import request_fences
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Fencing, Token, TokenKind
from fleetcontrol.scopes.names import ROOT, covers
from fleetcontrol.scopes.tokens import live_tokens
from fleetcontrol.verdicts.verdict import Judged, having, judged
from fleetcontrol.workers.ancestry import with_ancestors, with_descendants
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import InAScope, Roster, Traits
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
        """That of one of its workers. They agree in their state and policy, and under a stop in its record."""
        return self.roster.each()[0]

    @property
    def stops_whole_scopes(self) -> bool:
        return _is_wholly_stopped(self.standing)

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
        if self.stops_whole_scopes or self.reach > Reach.OWN:
            return self.workers.none()
        return self.workers.filter(holding(target__wanted=False, target__reach__gt=self.reach))


def dues(roster: Roster, *, up_since: datetime | None) -> Iterator[Due]:
    """`up_since` is when the server last came up: workers get a lease from then to answer."""
    if not (live_credentials().exists() or Token.objects.filter(gated=True).exists()):
        return
    in_use = cache(_still_in_use)
    for part in _alike(roster):
        standing, rows = part.each()[0], judged(part)
        assert standing.ruling
        if standing.state == State.STOP:
            stopped = rows.filter(_not_lifted_since(standing.ruling.effective_at))
            if _is_wholly_stopped(standing):
                yield Due("Its scope is stopped.", Reach.SHARED, part, stopped)
            else:
                shares = _sharing(in_use())
                yield Due("It is stopped.", Reach.SHARED, part, stopped.exclude(shares))
                yield Due("It is stopped.", Reach.OWN, part, stopped.filter(shares))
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
    paused = (part for part in _alike(roster) if part.each()[0].state == State.PAUSE)
    return Plan.of(_at_the_escalation(part, ~part.missed("escalate_at") & Q(to_come)) for part in paused)


def taken_by_a_stop(roster: Roster) -> QuerySet[Credential]:
    """The credentials that a stop of these scopes, published now, would fence with nobody's confirmation."""
    automatic = roster.part(is_automatic)
    workers = with_descendants(list(automatic.workers().filter(fenceable()).values_list("pk", flat=True)))
    absent = Q(token__in=idle_tokens(automatic, roster)) | Q(worker__in=departed_holders(automatic))
    return live_credentials().filter(held_by(workers) | absent)


def taken_by_a_narrow_stop(reached: Roster, only: Only, scope: str) -> QuerySet[Credential]:
    """As `taken_by_a_stop`. A worker that shares a credential with one that goes on loses only its own."""
    workers = reached.part(is_automatic).workers()
    sharing = _sharing(_still_in_use(only, scope))
    own = held_by(workers.filter(sharing)) & Q(target__reach=Reach.OWN)
    return live_credentials().filter(held_by(workers.exclude(sharing)) | own)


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


def _is_wholly_stopped(standing: Standing) -> bool:
    return any(record.state == State.STOP and not record.only for record in standing.records)


def _still_in_use(stopping: Only | None = None, within: str = ROOT) -> list[int]:
    """The shared credentials of workers that no stop reaches, now or when they join. `stopping` counts as a stop."""

    def goes_on(row: InAScope, standing: Standing) -> bool:
        is_named = stopping is not None and covers(within, standing.scope.name) and stopping.names(row)
        return standing.state != State.STOP and not is_named

    return _shared_by(goes_on)


def _shared_by(fits: Callable[[InAScope, Standing], bool]) -> list[int]:
    """The shared credentials of the workers that fit, now or when they join."""
    everyone, shared = (
        Roster(standings_under(ROOT, rehearsals=True), clock.now()),
        live_credentials().filter(target__reach__gt=Reach.OWN),
    )

    def goes_on(row: InAScope) -> bool:
        return fits(row, everyone.standing_for(row))

    holders = bulk.select(Worker.objects.filter(holding(target__reach__gt=Reach.OWN), left_epoch=None), Traits)
    others = Worker.objects.filter(pk__in=bulk.among(row.id for row in holders if goes_on(row)))
    tokens = live_tokens().filter(kind=TokenKind.JOIN, pk__in=shared.values("token"))
    open_tokens = [each for each in tokens if goes_on(Worker(scope=each.scope, labels=each.labels or {}))]
    return list(shared.filter(held_by(others) | Q(token__in=open_tokens)).values_list("target", flat=True))


def _sharing(targets: list[int]) -> Q:
    """Workers that hold one of these, or whose descendants do, since a fence follows them down."""
    children = Worker.objects.filter(holding(target__in=targets), left_epoch=None).exclude(parent=None)
    above = with_ancestors(set(children.values_list("parent", flat=True)))
    return holding(target__in=targets) | Q(pk__in=bulk.among(each.pk for each in above))


def cutting_off_others(halted: Roster) -> QuerySet[Fence]:
    """Automatic fences that only narrow halts keep, and that take a credential from a worker which may act."""
    narrowly = halted.part(lambda each: each.halt and all(r.is_narrow for r in each.records if r.halts))
    if not narrowly:
        return Fence.objects.none()
    workers = Worker.objects.filter(narrowly.everyone())
    fences = live_fences().filter(~outlasting(), reach__gt=Reach.OWN, origin=None, worker__in=workers)
    if not fences.exists():
        return Fence.objects.none()
    in_use = _shared_by(lambda row, standing: not standing.bars_every_action)
    return fences.filter(worker__in=workers.filter(_sharing(in_use)))


def _at_the_escalation(part: Roster, which: Q) -> Due:
    rows = judged(part).alias(halted_at=part.halt_started_at)
    late = rows.filter(having(*UNACCOUNTED), which, _not_lifted_since(OuterRef("halted_at")))
    return Due("It was still unaccounted for when the halt escalated.", Reach.OWN, part, late)


def place_fences(due: Due, holders: Iterable[Worker | Token]) -> None:
    """Inside a `write()`. Which of them stay is settled once their halt has ended."""
    standings = {each: due.roster.standing_for(each) if isinstance(each, Worker) else due.standing for each in holders}
    fences = [draft_fence(holder, standing, due.reach, due.reason) for holder, standing in standings.items()]
    request_fences(SYSTEM, fences, ends_with_halt=True)


def short_of_killing(roster: Roster) -> QuerySet[Fence]:
    """A stop's fences on this roster that hold back a credential which kills processes."""
    killing = live_credentials().filter(target__reach=Reach.KILLING)
    return live_fences().filter(
        Exists(killing.filter(worker=OuterRef("worker"))) | Exists(killing.filter(token=OuterRef("token"))),
        on_roster(roster),
        reach=Reach.SHARED,
    )


def on_roster(roster: Roster) -> Q:
    """A filter for the fences on its workers, and on the join tokens of its whole scopes."""
    return Q(worker__in=Worker.objects.filter(roster.everyone())) | Q(worker=None, scope_id__in=list(roster.standings))


def still_needs(standing: Standing, *, halt_epoch: int | None, revocation_ref: str, reach: int) -> bool:
    """Whether an automatic fence stays. It lasts for its halt, unless that eases to fewer actions or fewer workers."""
    halting = [record for record in standing.records if record.halts]
    if any(record.revocation_ref == revocation_ref for record in halting):
        return True
    barring = (r for r in halting if r.named.actions.are_all and (reach == Reach.OWN or not r.spare_percent))
    return standing.halt is not None and standing.halt.epoch == halt_epoch and any(barring)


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
    waiting = short_of_killing(due.roster)
    theirs = Q(worker__in=waiting.values("worker")) | Q(token__in=waiting.values("token"))
    workloads = live_credentials().filter(theirs, target__reach=Reach.KILLING).values("target")
    return not judged(halted).filter(yet_to_report, stopped, holding(target__in=workloads)).exists()


def _alike(roster: Roster) -> list[Roster]:
    """The halted workers, grouped by all that fencing depends on. Any number of pauses make one group."""

    def key(each: Standing) -> object:
        stop = (each.halt, each.ruling, _is_wholly_stopped(each)) if each.state == State.STOP else None
        return each.halt and (stop, each.policy.fencing, each.policy.lease_seconds)

    return list(roster.parts(key).values())


def _not_lifted_since(cause: datetime | OuterRef) -> Q:
    """An owner's lift stands until there is a newer cause."""
    lifted = Fence.objects.filter(worker=OuterRef("pk"), lifted_at__gte=cause).exclude(lifted_by=SYSTEM.name)
    return ~Q(Exists(lifted))
