"""Records, the counter that numbers them, which are in force, schedules and careful resumes."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db import models
from django.utils.functional import cached_property

from fleetcontrol.audit.chain import rfc3339
from fleetcontrol.audit.models import History
from fleetcontrol.epochs.only import Member, Only, percentile
from fleetcontrol.scopes.models import Grant, Scope, User
from fleetcontrol.scopes.names import chain

LOCAL = "local"
# Records supersede each other only if they agree in these, and so are on one line.
LINE = ("scope", "source", "only_key")
# The largest whole number that every language's JSON reader keeps exactly.
MAX_EPOCH = 2**53 - 1
_IF_SET = ("only", "spare_percent", "approved_by", "drill")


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
    only = models.JSONField(null=True)
    only_key = models.CharField(max_length=64, blank=True, default="")
    spare_percent = models.PositiveSmallIntegerField(default=0)
    issued_at = models.DateTimeField()
    effective_at = models.DateTimeField(db_index=True)
    ack_required_by = models.DateTimeField()
    escalate_at = models.DateTimeField()
    # By name, the seconds to each deadline that scopes below had set for themselves. Null if it was given its own.
    scope_deadlines = models.JSONField(null=True)
    # The highest scopes, at or below its own, that took two owners to resume at any record of this halt.
    two_owners = models.JSONField(null=True)
    stop_owner = models.TextField()
    approved_by = models.TextField(blank=True, default="")
    authority_ref = models.TextField()
    reason = models.TextField()
    decision_ref = models.TextField(blank=True)

    grant = models.ForeignKey(Grant, models.PROTECT, null=True, related_name="records")
    supersedes = models.OneToOneField("self", models.PROTECT, null=True, related_name="superseded_by")
    masked = models.BooleanField(default=False)
    drill = models.BooleanField(default=False)
    # By its first record, the halt that the scope's chain was in once this was published. For a narrow record, it is
    # the one that all the workers which it reaches were in.
    halt_epoch = models.BigIntegerField(null=True)
    halt_started_at = models.DateTimeField(null=True)
    idempotency_key = models.CharField(max_length=64, null=True, unique=True)  # noqa: DJ001
    request_digest = models.CharField(max_length=64, blank=True)

    # What whoever has just published it must be told of their text.
    warnings: tuple[str, ...] = ()
    # Of a gradual resume. Channels are told only of its first and its last.
    is_a_middle_step = False

    class Meta:
        # Finds the records of a scope's present halt without reading those of its past ones.
        indexes = [models.Index(fields=["scope", "stop_epoch"], name="records_of_a_scope")]

    @property
    def halts(self) -> bool:
        return self.state != State.RUN

    @cached_property
    def named(self) -> Only:
        return Only.stored(self.only)

    @property
    def line(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LINE}

    @property
    def is_narrow(self) -> bool:
        return bool(self.only or self.spare_percent)

    def reaches(self, worker: Member) -> bool:
        """Whether it binds this worker of its scope."""
        is_spared = self.spare_percent and (worker.is_gateway or percentile(worker.worker_id) < self.spare_percent)
        return not is_spared and self.named.names(worker)

    def loosens(self, current: "Record | None") -> bool:
        """Whether it would let more go on than the record that it supersedes."""
        return current is not None and self._tightness < current._tightness

    @property
    def _tightness(self) -> tuple[int, int]:
        return strictness(self.state), -self.spare_percent

    @property
    def extent(self) -> str:
        """In words, the part of its scope that it is about. Empty for all of it."""
        spared = f"sparing {self.spare_percent}% of workers" if self.spare_percent else ""
        return ", ".join(filter(None, (f"only {self.named}" if self.only else "", spared)))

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
            **{name: value for name in _IF_SET if (value := getattr(self, name))},
        }


class InForce(models.Model):
    """Points at the newest record of each line, so that finding it does not slow as history grows.

    A line with an `only` has none once it is resumed, since there is no limit to how many of those there can be.
    """

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    source = models.CharField(max_length=200)
    only_key = models.CharField(max_length=64, blank=True, default="")
    record = models.OneToOneField(Record, models.PROTECT, related_name="in_force")

    class Meta:
        constraints = [models.UniqueConstraint(fields=LINE, name="one_record_on_a_line")]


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
    only = models.JSONField(null=True)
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
    def named(self) -> Only:
        return Only.stored(self.only)

    @property
    def deadlines(self) -> dict[str, int | None]:
        return {"ack_within_seconds": self.ack_within_seconds, "escalate_after_seconds": self.escalate_after_seconds}


class Resume(models.Model):
    """A loosening that is not published at once: it waits for a second owner, or goes in steps, or both."""

    class Status(models.TextChoices):
        REQUESTED = "requested", "waiting for a second owner"
        UNDER_WAY = "under_way", "under way"
        DONE = "done", "done"
        CALLED_OFF = "called_off", "called off"

    # The record that its owner saw, which gives it its scope and its `only`.
    lifts = models.ForeignKey(Record, models.PROTECT, related_name="+")
    state = models.CharField(max_length=5, choices=State)
    spare_percent = models.PositiveSmallIntegerField(default=0)
    over_seconds = models.PositiveIntegerField(default=0)
    reason = models.TextField()
    decision_ref = models.TextField(blank=True)
    masked = models.BooleanField(default=False)
    deadlines = models.JSONField(default=dict)
    owner = models.ForeignKey(User, models.PROTECT, related_name="+")
    requested_at = models.DateTimeField()
    # A user's name, or the command line's.
    approved_by = models.TextField(blank=True)
    idempotency_key = models.CharField(max_length=64, null=True, unique=True)  # noqa: DJ001
    request_digest = models.CharField(max_length=64, blank=True)

    status = models.CharField(max_length=10, choices=Status)
    # When a request lapses, or the next step comes. Null once it is over.
    due_at = models.DateTimeField(null=True, db_index=True)
    steps_left = models.PositiveSmallIntegerField(default=0)
    # The last record that it published.
    record = models.ForeignKey(Record, models.PROTECT, null=True, related_name="+")
    # No record up to this one calls it off.
    checked_epoch = models.BigIntegerField()
    # Why it was called off.
    note = models.TextField(blank=True)

    warnings: tuple[str, ...] = ()

    @property
    def scope(self) -> Scope:
        return self.lifts.scope

    @property
    def subject(self) -> str:
        return f"resume:{self.pk}"

    @property
    def steps(self) -> int:
        """How many records it takes. They come a second apart at least."""
        return 1 + min(self.over_seconds, 9)

    @property
    def step_length(self) -> timedelta:
        return timedelta(seconds=self.over_seconds / max(self.steps - 1, 1))

    @property
    def ends_at(self) -> datetime | None:
        """When its last step is due, while it is under way."""
        if self.status != self.Status.UNDER_WAY or self.due_at is None:
            return None
        return self.due_at + (self.steps_left - 1) * self.step_length
