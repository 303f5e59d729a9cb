"""Whether a sweep can be skipped, because nothing has changed and nothing has fallen due since the last whole one.

A step that depends on the clock needs a line in `_times`. One that depends on a write with no audit entry needs a line
in `_facts` or `_watched`. Without that it is only late, since a whole sweep runs twice a minute regardless.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Exists, F, Func, Min, OuterRef, Q, QuerySet, Subquery

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.models import Head
from fleetcontrol.audit.prepared import Parameter, prepared
from fleetcontrol.epochs.models import Resume, Schedule
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.federation.models import Upstream
from fleetcontrol.fencing.models import Fence, Target
from fleetcontrol.jobs.runner import due
from fleetcontrol.notifications.models import Delivery
from fleetcontrol.sweep.health import BREAK, RECONNECTING, up_since, when_up_for
from fleetcontrol.sweep.models import SweepState, Uptime
from fleetcontrol.tripwires.retention import tidying_times
from fleetcontrol.tripwires.tripping import quiet_until
from fleetcontrol.tripwires.wires import live_tripwires
from fleetcontrol.verdicts.fence_plan import grace_ends
from fleetcontrol.verdicts.log import RUSH
from fleetcontrol.verdicts.tally import halted_roster
from fleetcontrol.verdicts.verdict import KILLED
from fleetcontrol.workers.feed import TRUSTED_SECONDS
from fleetcontrol.workers.leaving import longest_silences
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

WHOLE_EVERY = timedelta(seconds=30)
_NOTED = ("ran_at", "celery_at", "failed_steps")
_TRUSTED = timedelta(seconds=TRUSTED_SECONDS)


@dataclass(frozen=True)
class Summary:
    """What every sweep reads first, in one query."""

    facts: dict[str, Any]
    state: SweepState
    has_due_jobs: bool

    @classmethod
    def read(cls) -> "Summary":
        now = clock.now()
        (row,) = _summary(now, now - BREAK)
        ran_at, celery_at, failed_steps, jobs = map(row.pop, (*_NOTED, "jobs"))
        return cls(row, SweepState(ran_at=ran_at, celery_at=celery_at, failed_steps=failed_steps or []), jobs)


@prepared
def _summary(now: Parameter, up_lately: Parameter) -> QuerySet[Head, Any]:
    noted = {name: Subquery(SweepState.objects.values(name)) for name in _NOTED}
    jobs = Exists(due(Delivery.objects.all(), now)) | Exists(due(Target.objects.all(), now))
    return Head.objects.values("hash", jobs=jobs, **_facts(up_lately), **noted)


class Snapshot:
    """What a whole sweep began from. Until some of that changes or something falls due, another would do nothing."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts, self._last_heard = facts, dict[int, list[datetime | None]]()
        self._taken_at = self._until = clock.now()

    def note_watched_workers(self) -> None:
        """Note when they were last heard. As the sweep's first step, so that a call during the others is a change."""
        if halted := halted_roster():
            self._last_heard = _last_heard(_watched(halted))

    def find_next_due(self) -> None:
        """Work out how long the snapshot holds, as the sweep's last step. After a change it does not hold at all."""
        if Summary.read().facts == self._facts:
            self._until = min([self._taken_at + WHOLE_EVERY, *_times(self._taken_at)])

    def is_quiet_for(self, seconds: float) -> bool:
        """Whether only a write could make a sweep matter within so long."""
        return not self._last_heard and clock.now() + timedelta(seconds=seconds) < self._until

    def still_holds(self, summary: Summary) -> bool:
        if summary.facts != self._facts or clock.now() >= self._until:
            return False
        watched = Worker.objects.filter(pk__in=bulk.among(self._last_heard))
        return not self._last_heard or self._last_heard == _last_heard(watched)


def _facts(up_lately: Parameter) -> dict[str, Subquery]:
    """Beside the audit chain's head, what the steps depend on that changes with no audit entry."""
    # Asked for all that are not null, SQLite would read every delivery that was ever made.
    unsent = Delivery.objects.filter(due_at__gt=datetime.fromtimestamp(0, UTC))
    latest = Uptime.objects.filter(pk=Subquery(Uptime.objects.order_by("-pk").values("pk")[:1]))
    return {
        # Both, since one delivery may be given up just as another starts to fail.
        "unsent": _total("COUNT", "pk", unsent),
        "failing": _total("COUNT", "pk", unsent.filter(failures__gt=0)),
        "uptime": Subquery(latest.filter(last_at__gte=up_lately).values("pk")),
        "leases": _total("SUM", "lease_seconds", _links()),
        "reviewed": Subquery(SweepState.objects.values("reviewed_epoch")),
    }


def _watched(halted: Roster) -> QuerySet[Worker]:
    """The workers for which a mere poll, or one more call at the gate, changes a verdict or calls for a fence."""
    lifted = Fence.objects.filter(worker=OuterRef("pk"), lifted_at__gte=OuterRef("contradicted_at"))
    liars_let_off = Q(Exists(lifted), contradicted_halt=halted.halt_epoch)
    return halted.workers().filter(halted.unheard_installations() | Q(KILLED, ack_stopped=False) | liars_let_off)


def _times(since: datetime) -> Iterator[datetime]:
    """When each thing falls due by time alone. Too early costs a sweep; too late is a bug."""
    # Each of these is gone once it has been acted on. One that has passed is therefore still to do.
    yield from _earliest(Schedule.objects.filter(status=Schedule.Status.PENDING), "effective_at")
    yield from _earliest(Resume.objects.all(), "due_at")
    yield from (link.heard_at + timedelta(seconds=link.lease_seconds) for link in _links())
    yield from tidying_times()
    if came_up := up_since():
        yield from (when_up_for(seconds, since=heard) for seconds, heard in longest_silences())
    # These stay, so one that passed before the sweep began has been acted on.
    passing = (
        *_halt_times(halted_roster(), came_up, since),
        *_paging_times(since),
        *map(quiet_until, live_tripwires()),
    )
    yield from (moment for moment in passing if moment >= since)
    yield from _earliest(Worker.objects.all(), "gate_closed_at", plus=_TRUSTED, since=since)


def _halt_times(halted: Roster, came_up: datetime | None, since: datetime) -> Iterator[datetime]:
    if not halted:
        return
    yield from halted.at(since).record_deadlines()
    for deadline in ("entry_ack_required_by", "entry_escalate_at"):
        yield from _earliest(halted.workers(), deadline, since=since)
    for row in halted.workers().filter(is_installation=True):
        if row.last_seen:
            yield row.last_seen + timedelta(seconds=halted.standing_for(row).policy.lease_seconds)
    for standing in halted.each():
        if standing.halt:
            yield from (standing.halt.started_at + RUSH, standing.halt.started_at + _TRUSTED)
        if came_up:
            lease = timedelta(seconds=standing.policy.lease_seconds)
            yield from (came_up + RECONNECTING, came_up + lease, grace_ends(standing, came_up))


def _paging_times(since: datetime) -> Iterator[datetime]:
    still_open, a_round = Escalation.objects.filter(closed_at=None), timedelta(seconds=settings.PAGE_EVERY_SECONDS)
    yield from _earliest(still_open, "next_page_at", since=since)
    yield from _earliest(Take.objects.filter(escalation__in=still_open), "until", since=since)
    # An all-clear that is held back for a round, because alarms come and go.
    yield from _earliest(still_open, "raised_at", plus=a_round, since=since)
    yield from _earliest(Delivery.objects.filter(ringing=True), "created_at", plus=a_round, since=since)


def _earliest(
    rows: QuerySet[Any], column: str, *, plus: timedelta = timedelta(), since: datetime | None = None
) -> list[datetime]:
    """The earliest `column + plus` that is not before `since`, if there is one."""
    first = (rows.filter(**{f"{column}__gte": since - plus}) if since else rows).aggregate(at=Min(column))["at"]
    return [first + plus] if first else []


def _links() -> QuerySet[Upstream]:
    return Upstream.objects.filter(ended_at=None, lapsed_at=None)


def _last_heard(workers: QuerySet[Worker]) -> dict[int, list[datetime | None]]:
    return {pk: times for pk, *times in workers.values_list("pk", "last_seen", "contradicted_at")}


def _total(function: str, column: str, rows: QuerySet[Any]) -> Subquery:
    return Subquery(rows.values(total=Func(F(column), function=function)))
