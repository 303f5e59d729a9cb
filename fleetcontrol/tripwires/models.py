"""Tripwires, and the alerts that have been heard."""

from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from django.db import models

from fleetcontrol.audit import clock
from fleetcontrol.guard.counting import CALLS
from fleetcontrol.guard.narrowing import KINDS
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import Scope

MICROS = 10**6
SPANS = {1: "second", 60: "minute", 3600: "hour", 86_400: "day"}


class Measure(models.TextChoices):
    USD = "usd", "dollars"
    TOKENS = "tokens", "tokens"
    REQUESTS = "requests", "requests"
    ACTIONS = "actions", "actions"
    REPEATS = "repeats", "repeats of one tool call"


class Each(models.TextChoices):
    SCOPE = "scope"
    WORKER = "worker"


class Then(models.TextChoices):
    PAUSE = "pause"
    NOTIFY = "notify"


class Terms(NamedTuple):
    """All that a tripwire is. They never change, and no two that are live have the same."""

    scope: str
    measure: str
    limit: float
    per_seconds: int
    each: str = Each.SCOPE.value
    kind: str = ""
    then: str = Then.PAUSE.value


class Tripwire(models.Model):
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="tripwires")
    measure = models.CharField(max_length=10, choices=Measure)
    limit = models.FloatField()
    per_seconds = models.PositiveIntegerField()
    each = models.CharField(max_length=10, choices=Each)
    kind = models.CharField(max_length=20, blank=True)
    then = models.CharField(max_length=10, choices=Then)
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()
    removed_at = models.DateTimeField(null=True)
    tripped_at = models.DateTimeField(null=True)

    @property
    def subject(self) -> str:
        return f"tripwire:{self.pk}"

    @property
    def actor(self) -> Actor:
        return Actor(self.subject)

    @property
    def terms(self) -> Terms:
        return Terms(self.scope.name, self.measure, self.limit, self.per_seconds, self.each, self.kind, self.then)

    @property
    def window(self) -> timedelta:
        return timedelta(seconds=self.per_seconds)

    @property
    def names(self) -> list[str]:
        """Those of the counts that it adds up."""
        if self.measure == Measure.ACTIONS:
            return [f"actions:{kind}" for kind in ([self.kind] if self.kind else KINDS)]
        return ["usd_micros" if self.measure == Measure.USD else self.measure]

    @property
    def signs_of_life(self) -> list[str]:
        """The counts which show that something reports to it. A healthy fleet repeats no call."""
        return [CALLS] if self.measure == Measure.REPEATS else self.names

    @property
    def fed_by(self) -> str:
        if self.measure == Measure.ACTIONS:
            return f"Guards report the {self.kind} actions that they admit.".replace("  ", " ")
        if self.measure == Measure.REPEATS:
            return "Tool calls are reported by gateways, adapters and guard.action(tool=, arguments=)."
        return "It counts what passes a gateway, or is told to guard.spent()."

    @property
    def unit(self) -> int:
        """How many of what is counted make one of the measure."""
        return MICROS if self.measure == Measure.USD else 1

    @property
    def most(self) -> int:
        """The limit, in what is counted."""
        return int(Decimal(str(self.limit)) * self.unit)

    def number(self, counted: float) -> str:
        if self.measure != Measure.USD:
            return f"{counted:,.0f}"
        dollars = counted / MICROS
        return f"${dollars:,.2f}" if dollars >= 1 else f"${dollars:.6f}".rstrip("0").ljust(5, "0")

    def amount(self, counted: float) -> str:
        """Like "$12.50" or "200 send actions"."""
        noun = "" if self.measure == Measure.USD else Measure(self.measure).label
        return " ".join(filter(None, [self.number(counted), self.kind, noun]))

    @property
    def span(self) -> str:
        size, name = max((size, name) for size, name in SPANS.items() if self.per_seconds % size == 0)
        return f"{self.per_seconds // size:,} {name}{'' if self.per_seconds == size else 's'}"

    @property
    def rule(self) -> str:
        return f"{self.amount(self.most)} in {self.span}{' for each worker' if self.each == Each.WORKER else ''}"


class Firing(models.Model):
    """One alert from its start to its resolution, kept so that it pauses only once."""

    key = models.CharField(max_length=64, unique=True)
    fired = models.BooleanField(default=False)
    resolved = models.BooleanField(default=False)
    heard_at = models.DateTimeField(db_index=True)
