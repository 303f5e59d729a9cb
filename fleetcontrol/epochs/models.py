"""Records, the counter that numbers them, which are in force, and schedules."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db import models

from fleetcontrol.audit.chain import rfc3339
from fleetcontrol.audit.models import History
from fleetcontrol.scopes.models import Grant, Scope
from fleetcontrol.scopes.names import chain

LOCAL = "local"
# The largest whole number that every language's JSON reader keeps exactly.
MAX_EPOCH = 2**53 - 1


class State(models.TextChoices):
    RUN = "run"
    PAUSE = "pause"
    STOP = "stop"


def strictness(state: str) -> int:
    return State.values.index(state)


class Deadlines(NamedTuple):
    ack_required_by: datetime
    escalate_at: datetime


class Counter(models.Model):
    """The last epoch given out. A row, since a sequence's values can commit out of order."""

    value = models.BigIntegerField(default=0)


class Record(History):
    stop_epoch = models.BigIntegerField(primary_key=True)
    state = models.CharField(max_length=5, choices=State)
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="records")
    source = models.CharField(max_length=200, default=LOCAL)
    issued_at = models.DateTimeField()
    effective_at = models.DateTimeField(db_index=True)
    ack_required_by = models.DateTimeField()
    escalate_at = models.DateTimeField()
    # By name, the seconds to each deadline that scopes below had set for themselves. Null if it was given its own.
    scope_deadlines = models.JSONField(null=True)
    stop_owner = models.TextField()
    authority_ref = models.TextField()
    reason = models.TextField()
    decision_ref = models.TextField(blank=True)

    grant = models.ForeignKey(Grant, models.PROTECT, null=True, related_name="records")
    supersedes = models.OneToOneField("self", models.PROTECT, null=True, related_name="superseded_by")
    masked = models.BooleanField(default=False)
    drill = models.BooleanField(default=False)
    # The halt that the scope's chain was in once this was published, by its first record.
    halt_epoch = models.BigIntegerField(null=True)
    halt_started_at = models.DateTimeField(null=True)
    idempotency_key = models.CharField(max_length=64, null=True, unique=True)  # noqa: DJ001
    request_digest = models.CharField(max_length=64, blank=True)

    # What whoever has just published it must be told of their text.
    warnings: tuple[str, ...] = ()

    class Meta:
        # Finds the records of a scope's present halt without reading those of its past ones.
        indexes = [models.Index(fields=["scope", "stop_epoch"], name="records_of_a_scope")]

    @property
    def halts(self) -> bool:
        return self.state != State.RUN

    @property
    def revocation_ref(self) -> str:
        return f"stop-epoch-{self.stop_epoch}"

    def deadlines_in(self, name: str) -> Deadlines:
        """The record's deadlines for the workers of one scope, whose own hold if they are shorter."""
        for above in reversed(chain(name)) if self.scope_deadlines else ():
            if seconds := self.scope_deadlines.get(above):
                ack, escalate = (self.effective_at + timedelta(seconds=each) for each in seconds)
                return Deadlines(min(ack, self.ack_required_by), min(escalate, self.escalate_at))
        return Deadlines(self.ack_required_by, self.escalate_at)

    def as_published(self) -> dict[str, Any]:
        """The record as workers, scripts and the audit chain all get it."""
        return {
            "stop_epoch": self.stop_epoch,
            "state": self.state,
            "scope": self.scope.name,
            "issued_at": rfc3339(self.issued_at),
            "effective_at": rfc3339(self.effective_at),
            "stop_owner": self.stop_owner,
            "reason": self.reason,
            "authority_ref": self.authority_ref,
            "ack_required_by": rfc3339(self.ack_required_by),
            "escalate_at": rfc3339(self.escalate_at),
            "revocation_ref": self.revocation_ref,
            "decision_ref": self.decision_ref,
            "source": self.source,
            **({"drill": True} if self.drill else {}),
        }


class InForce(models.Model):
    """Points at the newest record of each scope and source, so that finding it does not slow as history grows."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    source = models.CharField(max_length=200)
    record = models.OneToOneField(Record, models.PROTECT, related_name="in_force")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["scope", "source"], name="one_record_in_force")]


class Unannounced(models.Model):
    """A record whose messages could not be built as it was published. The sweep tries again."""

    record = models.OneToOneField(Record, models.PROTECT, primary_key=True, related_name="+")


class Ahead(models.Model):
    """A worker that knows an epoch which this database never published, as after restoring a backup."""

    worker = models.BigIntegerField(primary_key=True)
    worker_id = models.CharField(max_length=200)
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    # A gateway's epoch may be that of any scope below its own.
    reaches_below = models.BooleanField(default=False)
    epoch = models.BigIntegerField()
    noticed_at = models.DateTimeField()


class Schedule(models.Model):
    """A standing order to halt. It is no record until its time comes."""

    class Status(models.TextChoices):
        PENDING = "pending"
        PUBLISHED = "published"
        SKIPPED = "skipped"
        CANCELLED = "cancelled"

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="schedules")
    state = models.CharField(max_length=5, choices=State)
    reason = models.TextField()
    decision_ref = models.TextField(blank=True)
    masked = models.BooleanField(default=False)
    ack_within_seconds = models.PositiveIntegerField(null=True)
    escalate_after_seconds = models.PositiveIntegerField(null=True)
    issued_at = models.DateTimeField()
    effective_at = models.DateTimeField()
    stop_owner = models.TextField()
    authority_ref = models.TextField()
    grant = models.ForeignKey(Grant, models.PROTECT, null=True, related_name="+")
    idempotency_key = models.CharField(max_length=64, null=True, unique=True)  # noqa: DJ001
    request_digest = models.CharField(max_length=64, blank=True)

    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING, db_index=True)
    record = models.OneToOneField(Record, models.PROTECT, null=True, related_name="schedule")
    # Why it was skipped, or who called it off.
    note = models.TextField(blank=True)

    warnings: tuple[str, ...] = ()

    @property
    def deadlines(self) -> dict[str, int | None]:
        return {"ack_within_seconds": self.ack_within_seconds, "escalate_after_seconds": self.escalate_after_seconds}
