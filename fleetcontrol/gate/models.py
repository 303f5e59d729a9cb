from django.db import models

from fleetcontrol.workers.models import Worker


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
