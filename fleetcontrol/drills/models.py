"""Results of readiness checks; drills, their schedules and their spare credentials."""

from django.db import models

from fleetcontrol.audit import clock
from fleetcontrol.audit.models import History
from fleetcontrol.epochs.models import Record
from fleetcontrol.scopes.models import Scope
from fleetcontrol.validation.text import MAX_REF


class Kind(models.TextChoices):
    REHEARSAL = "rehearsal", "rehearsal"
    ROLL_CALL = "roll_call", "roll call"


class Readiness(History):
    """One result of checking a scope."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    at = models.DateTimeField(default=clock.now)
    by = models.TextField()
    ready = models.BooleanField()
    checks = models.JSONField()


class Drill(models.Model):
    """`scope` is the one that is drilled. `record` is a roll call's `run`, or a rehearsal's pause."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="drills")
    kind = models.CharField(max_length=10, choices=Kind)
    started_at = models.DateTimeField(default=clock.now)
    started_by = models.TextField()
    is_scheduled = models.BooleanField(default=False)
    authority_ref = models.TextField()
    record = models.ForeignKey(Record, models.PROTECT, null=True, related_name="+")
    spare = models.ForeignKey("Spare", models.PROTECT, null=True, related_name="+")
    # When the process that conducts a rehearsal last showed that it is alive. Null until one has taken it on.
    conducted_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True, db_index=True)
    passed = models.BooleanField(null=True)
    checks = models.JSONField()
    answers = models.JSONField(null=True)

    @property
    def subject(self) -> str:
        return f"drill:{self.pk}"

    @property
    def result(self) -> str:
        return "waiting" if self.passed is None else "passed" if self.passed else "failed"

    @property
    def failure(self) -> str:
        return next((str(each["detail"]) for each in self.checks if each["result"] == "failed"), "")


class DrillSchedule(models.Model):
    """An owner's standing order to drill a scope."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    kind = models.CharField(max_length=10, choices=Kind)
    every_days = models.PositiveSmallIntegerField()
    next_at = models.DateTimeField()
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()
    removed_at = models.DateTimeField(null=True)

    @property
    def subject(self) -> str:
        return f"drill-schedule:{self.pk}"


class Spare(models.Model):
    """An admin's word that nothing uses this credential, so that rehearsals of a scope and those below may fence it."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    backend = models.CharField(max_length=100)
    ref = models.CharField(max_length=MAX_REF)
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()
    removed_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return f"{self.backend} {self.ref}"
