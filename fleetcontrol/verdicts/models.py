from django.db import models

from fleetcontrol.audit.models import Entry, History
from fleetcontrol.workers.models import Verdict, Worker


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
