"""Refusals at the gate, the log of verdicts, and where each halt ended."""

from django.db import models

from fleetcontrol.audit.models import Entry, History
from fleetcontrol.epochs.models import Record
from fleetcontrol.scopes.models import Scope
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.verdict_names import Verdict


class Attempts(models.Model):
    """A worker's refused calls in one halt, or outside any (0): one row, however many it makes."""

    row = models.ForeignKey(Worker, models.PROTECT, related_name="attempts", db_index=False)
    halt_epoch = models.BigIntegerField()
    count = models.BigIntegerField(default=0)
    first_at = models.DateTimeField()
    last_at = models.DateTimeField()
    last_action = models.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["row", "halt_epoch"], name="one_count_of_attempts")]


class VerdictChange(History):
    """A worker's new verdict, as a sweep or a resume found it. Its last in a halt is how that halt ended for it."""

    worker = models.ForeignKey(Worker, models.PROTECT, related_name="verdict_changes", db_index=False)
    halt_epoch = models.BigIntegerField(db_index=True)
    verdict = models.CharField(max_length=15, choices=Verdict)
    at = models.DateTimeField()
    # It holds the digest of the batch that this was logged in.
    entry = models.ForeignKey(Entry, models.PROTECT, related_name="verdict_changes")

    class Meta:
        indexes = [models.Index(fields=["worker", "halt_epoch", "id", "verdict"], name="verdicts_of_a_worker")]


class HaltEnd(History):
    """A record freed workers of a scope from a halt, which began with the record `halt_epoch`."""

    halt_epoch = models.BigIntegerField()
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="halt_ends", db_index=False)
    resume = models.ForeignKey(Record, models.PROTECT, related_name="halt_ends")
    # The ids of its workers that were accounted for only after their deadline.
    late = models.JSONField(default=list)
    # Their ids, where narrow records set some apart. Null for all the scope's workers.
    workers = models.JSONField(null=True)
    # The epoch since which all their actions had been barred, if that was not `halt_epoch`.
    barred_since = models.BigIntegerField(null=True)
    # Some of their actions stay paused, so the halt goes on, though not for the reports of records that barred all.
    eased = models.BooleanField(default=False)

    class Meta:
        indexes = [models.Index(fields=["scope", "halt_epoch"], name="ends_of_a_halt")]
