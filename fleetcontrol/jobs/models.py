"""The columns that every kind of job has."""

from django.db import models

from fleetcontrol.audit import clock


class Job(models.Model):
    """Work that is recorded first and done afterwards. Its `JobKind` says how."""

    # Null when there is nothing to do. Setting it during an attempt asks for another, and is not overwritten.
    due_at = models.DateTimeField(null=True, default=clock.now, db_index=True)
    # Its destination. Rows in different lanes never wait for each other.
    lane = models.CharField(max_length=250)
    claimed_until = models.DateTimeField(null=True)
    tries = models.PositiveIntegerField(default=0)
    # How many attempts in a row have failed, and why the last one did.
    failures = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True)

    class Meta:
        abstract = True
