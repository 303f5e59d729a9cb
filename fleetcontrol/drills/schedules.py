"""Drills that repeat by themselves."""

from datetime import UTC, datetime, timedelta

from django.db.models import QuerySet
from django.utils import timezone

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.audit.writing import write
from fleetcontrol.drills.models import DrillSchedule
from fleetcontrol.drills.starting import Busy, check_kind, start_drill
from fleetcontrol.epochs.standing import standings_under
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.sweep.health import up_since
from fleetcontrol.validation.refusals import Conflict, Invalid, Refusal

MAX_DAYS = 365
# A rehearsal pages people, so it keeps near the time of day that its owner chose.
_TOO_LATE = timedelta(hours=1)


def live_schedules() -> QuerySet[DrillSchedule]:
    return DrillSchedule.objects.filter(removed_at=None).select_related("scope")


def schedule_drill(
    *, actor: Actor, scope: str, kind: str, every_days: int, first_at: datetime | None = None
) -> DrillSchedule:
    """It replaces the scope's schedule for that kind. Without `first_at`, the first is one interval from now."""
    with write():
        found = Authority(actor).find(scope, Act.DRILL)
        check_kind(kind, found.name)
        if not 1 <= every_days <= MAX_DAYS:
            raise Invalid(f"Use between 1 and {MAX_DAYS} days.", field="every_days")
        now = timezone.now()
        if first_at and not now < first_at <= now + timedelta(days=MAX_DAYS):
            raise Invalid(f"Use a time in the next {MAX_DAYS} days.", field="first_at")
        live_schedules().filter(scope=found, kind=kind).update(removed_at=now)
        next_at = first_at.astimezone(UTC) if first_at else now + timedelta(days=every_days)
        schedule = DrillSchedule.objects.create(
            scope=found, kind=kind, every_days=every_days, next_at=next_at, created_by=actor.name
        )
        actor.audit(
            Action.DRILL_SCHEDULED, found.name, schedule.subject, kind=kind, every_days=every_days, first_at=next_at
        )
        return schedule


def find_schedule(authority: Authority, pk: int) -> DrillSchedule:
    """One that it may end."""
    schedule = live_schedules().filter(pk=pk).first()
    authority.require_on_row(Act.DRILL, schedule.scope.name if schedule else None, f"drill schedule {pk}")
    assert schedule
    return schedule


def unschedule_drill(*, actor: Actor, schedule_id: int) -> None:
    with write():
        schedule = find_schedule(Authority(actor), schedule_id)
        schedule.removed_at = timezone.now()
        schedule.save(update_fields=["removed_at"])
        actor.audit(Action.DRILL_UNSCHEDULED, schedule.scope.name, schedule.subject, kind=schedule.kind)


_due = prepared(lambda now: live_schedules().filter(next_at__lte=now))


def start_scheduled_drills() -> None:
    for due in _due(timezone.now()):
        if _workers_have_had_a_lease(due):
            with write(bulk=True):
                if schedule := live_schedules().filter(pk=due.pk, next_at=due.next_at).first():
                    _start_or_skip(schedule)


def _workers_have_had_a_lease(schedule: DrillSchedule) -> bool:
    """If the server came up on a restored backup, workers that know of a lost halt must get to say so first."""
    lease = max(each.policy.lease_seconds for each in standings_under(schedule.scope.name).values())
    return (since := up_since()) is not None and since + timedelta(seconds=lease) <= timezone.now()


def _start_or_skip(schedule: DrillSchedule) -> None:
    actor, every = Actor(schedule.subject, trusted=True), timedelta(days=schedule.every_days)
    missed, late = divmod(timezone.now() - schedule.next_at, every)
    try:
        if late > _TOO_LATE:
            raise Conflict("It could not start within an hour of its time.")
        start_drill(actor=actor, scope=schedule.scope.name, kind=schedule.kind, is_scheduled=True)
    except Busy:
        return
    except Refusal as refusal:
        actor.audit(
            Action.DRILL_SKIPPED, schedule.scope.name, schedule.subject, kind=schedule.kind, reason=refusal.message
        )
    schedule.next_at += every * (missed + 1)
    schedule.save(update_fields=["next_at"])
