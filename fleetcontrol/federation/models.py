"""Links to other installations, this one's identity, and Botnet topics."""

import secrets
from datetime import datetime, timedelta
from urllib.parse import urlsplit

from django.db import models

from fleetcontrol.audit import clock
from fleetcontrol.destinations.allowing import limits_for
from fleetcontrol.destinations.limits import Limits
from fleetcontrol.encryption.fields import EncryptedField, is_readable
from fleetcontrol.epochs.models import State
from fleetcontrol.notifications.models import Channel
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import Scope
from fleetcontrol.validation.text import MASK, clean, mask_secrets


def random_name() -> str:
    return secrets.token_hex(16)


class Identity(models.Model):
    """This installation, as others know it. Made at first need, so copies of a fresh database each get their own."""

    name = models.CharField(max_length=32, default=random_name)
    salt = models.CharField(max_length=32, default=random_name)


class Upstream(models.Model):
    """A link: a local scope that follows a scope of another installation. Its tokens never leave the server."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="upstreams")
    url = models.TextField()
    worker_id = models.CharField(max_length=200)
    upstream_scope = models.CharField(max_length=200)
    join_token = EncryptedField(blank=True)
    row_token = EncryptedField(blank=True, urgent=True)
    instance = EncryptedField()
    # Added by an admin of less than the root, so kept out of the server's own network.
    limited = models.BooleanField(db_default=False)
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()

    # What it believes of the upstream feed: the fields of a guard's view, changed with the record that mirrors them.
    state = models.CharField(max_length=5, choices=State, default=State.RUN)
    epoch = models.BigIntegerField(default=0)
    state_epoch = models.BigIntegerField(default=0)
    ack_epoch = models.BigIntegerField(default=0)
    seq = models.BigIntegerField(default=0)
    lineage = models.JSONField(default=dict)

    # When the last answer that could be trusted was asked for.
    heard_at = models.DateTimeField(default=clock.now)
    lease_seconds = models.FloatField(default=0)
    lapsed_at = models.DateTimeField(null=True)
    trouble = models.TextField(blank=True)
    report_trouble = models.TextField(blank=True)

    # The follower that works for it, in whichever server process.
    holder = models.CharField(max_length=32, blank=True)
    held_at = models.DateTimeField(null=True)

    ended_at = models.DateTimeField(null=True)
    ended_by = models.TextField(blank=True)
    ended_because = models.TextField(blank=True)
    # When its row left the upstream roster, which it cannot while that is halted.
    left_at = models.DateTimeField(null=True)

    @property
    def source(self) -> str:
        return f"upstream:{self.pk}"

    @property
    def actor(self) -> Actor:
        return Actor(self.source)

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def status(self) -> str:
        if self.ended_at:
            return "ended" if self.left_at else "ending"
        return "unreachable" if self.lapsed_at else "following"

    @property
    def is_readable(self) -> bool:
        return is_readable(self.join_token, self.row_token, self.instance)

    def limits(self) -> Limits | None:
        return limits_for(self.scope.name) if self.limited else None

    def lease_covers(self, moment: datetime) -> bool:
        return moment - self.heard_at < timedelta(seconds=self.lease_seconds)

    def fit_to_keep(self, text: str, limit: int) -> str:
        """Text from upstream, which may even quote a token back."""
        for token in filter(None, (self.join_token, self.row_token)):
            text = text.replace(token, MASK)
        return clean(mask_secrets(clean(text[: limit * 2]))[:limit])


class Topic(models.Model):
    """How much a Botnet channel has been told."""

    channel = models.OneToOneField(Channel, models.PROTECT, related_name="+")
    posted_epoch = models.BigIntegerField()
    # For each halt that goes on, whether each post of its counts had everyone accounted for.
    posted_counts = models.JSONField(default=dict)
