"""What the sweep and the servers note about themselves."""

from django.db import models


class SweepState(models.Model):
    """How the sweep is doing: one row."""

    ran_at = models.DateTimeField(null=True)
    ran_by = models.CharField(max_length=10, blank=True)
    failed_steps = models.JSONField(default=list)
    celery_at = models.DateTimeField(null=True)
    # People have been told of the missed deadlines of all halts that ended up to this record.
    reviewed_epoch = models.BigIntegerField(default=0)

    class Meta:
        db_table = "fleetcontrol_pulse"


class Uptime(models.Model):
    """An unbroken time in which some `serve` was running and could write. Between two rows the server was down."""

    started_at = models.DateTimeField()
    last_at = models.DateTimeField()
    # Where people reach it, for processes that serve nothing but must link to it.
    address = models.TextField()


class Probe(models.Model):
    """More bytes than a stop takes, stored and deleted again to show that one would fit."""

    padding = models.BinaryField()
