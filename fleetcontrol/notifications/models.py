"""Channels, the messages recorded for them, and each attempt to send one."""

from enum import StrEnum

from django.db import models

from fleetcontrol.audit import clock
from fleetcontrol.destinations.limits import Limits
from fleetcontrol.encryption.fields import EncryptedField, is_readable
from fleetcontrol.jobs.models import Job
from fleetcontrol.scopes.models import Scope


class Channel(models.Model):
    """Where the messages of a scope, and of all below it, go. `url` and `secret` never leave the server."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="channels")
    kind = models.CharField(max_length=20)
    service = models.CharField(max_length=100)
    name = models.CharField(max_length=200, blank=True)
    step = models.PositiveSmallIntegerField(default=1)
    url = EncryptedField()
    secret = EncryptedField(blank=True)
    # The variable by which a settings file names the URL.
    url_env = models.CharField(max_length=200, db_default="")
    # The URL's, which says what the channel takes even while the URL cannot be read.
    scheme = models.TextField(db_default="")
    # Added by an admin of less than the root, so kept out of the server's own network.
    limited = models.BooleanField(db_default=False)
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()
    removed_at = models.DateTimeField(null=True)

    @property
    def label(self) -> str:
        return self.name or f"{self.service} channel {self.pk}"

    @property
    def is_readable(self) -> bool:
        return is_readable(self.url, self.secret)


class Tone(models.TextChoices):
    NEWS = "news"
    ALARM = "alarm"
    RESOLVED = "resolved"


class MessageType(StrEnum):
    """What a message reports. Webhooks get the value as `type`, and it is stored, so never change one."""

    EPOCH_PUBLISHED = "epoch.published"
    RESUME_REQUESTED = "resume.requested"
    RESUME_OVERRIDDEN = "resume.overridden"
    RESUME_CALLED_OFF = "resume.called_off"
    WORKERS_OVERDUE = "workers.overdue"
    WORKERS_LATE = "workers.late"
    WORKERS_ACCOUNTED_FOR = "workers.accounted_for"
    ESCALATION_PAGED = "escalation.paged"
    ESCALATION_TAKEN = "escalation.taken"
    ESCALATION_CLOSED = "escalation.closed"
    TRIPWIRE_TRIPPED = "tripwire.tripped"
    ALARM_RAISED = "worker.alarmed"
    FENCE_FAILED = "fence.failed"
    FENCE_RECOVERED = "fence.recovered"
    HALT_COUNTED = "halt.counted"
    HALT_ENDED = "halt.ended"
    DRILL_PASSED = "drill.passed"
    DRILL_FAILED = "drill.failed"
    CHANNEL_TEST = "channel.test"
    USER_GUESSED_AT = "user.guessed_at"
    GRANT_LAST_OWNER_LOST = "grant.last_owner_lost"


class Delivery(Job):
    """One message for one channel, or for one owner's `address`. Its id and text never change."""

    channel = models.ForeignKey(Channel, models.PROTECT, null=True, related_name="deliveries")
    address = models.EmailField(blank=True)
    recipient = models.TextField()
    # It speaks only of this scope and those below it, so whoever can read this scope can read it.
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    cause = models.CharField(max_length=250)
    thread = models.CharField(max_length=250, db_index=True)
    # For a message to those on call: the halt that it is about and, for a page, which opening of its escalation.
    halt_epoch = models.BigIntegerField(null=True, db_index=True)
    opening = models.PositiveIntegerField(null=True)
    message_id = models.CharField(max_length=40)
    event = models.CharField(max_length=50)
    tone = models.CharField(max_length=10, choices=Tone)
    title = models.TextField()
    body = models.TextField()
    data = models.JSONField()
    checkpoint = models.CharField(max_length=90)
    created_at = models.DateTimeField(default=clock.now)
    delivered_at = models.DateTimeField(null=True)
    # An alarm that no later message in its thread has called off.
    ringing = models.BooleanField(default=False)

    # Set for an attempt.
    limits: Limits | None = None

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cause", "lane"], name="one_delivery_for_each_cause")]
        indexes = [models.Index(fields=["halt_epoch"], condition=models.Q(ringing=True), name="ringing_deliveries")]

    @property
    def subject(self) -> str:
        return f"delivery:{self.pk}"

    @property
    def status(self) -> str:
        if self.delivered_at:
            return "delivered"
        if self.due_at is None:
            return "dropped"
        return "failing" if self.failures else "pending"


class Attempt(models.Model):
    """One try at a delivery. It has no end while it is under way."""

    delivery = models.ForeignKey(Delivery, models.PROTECT, related_name="attempts")
    started_at = models.DateTimeField(default=clock.now)
    ended_at = models.DateTimeField(null=True)
    error = models.TextField(blank=True)

    class Meta:
        ordering = ["pk"]
