"""The verdicts' names, workers' rows, and what workers, gateways, owners and observers have said of them."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db import models

from fleetcontrol.audit.models import Entry, History
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import Scope, Token, User

# Once any is set, its token gets 401, which makes a guard that is still alive enrol again.
_ENDS_OF_CALLING = ("signed_off_at", "ended_at", "left_at")
MAY_CALL = models.Q(**dict.fromkeys(_ENDS_OF_CALLING))
# An agent's gateways do that for it.
TELLS_ACTIONS_APART = models.Q(tools__isnull=False) | models.Q(is_agent=True)
# `left_epoch`, or for a row that has not left, more than any epoch. Written out, since an index takes no parameter.
STAYS_UNTIL = models.Func("left_epoch", template=f"COALESCE(%(expressions)s, {2**63 - 1})")


class End(NamedTuple):
    """A witness's word that a process has ended."""

    at: datetime
    by: str
    reason: str


class Worker(models.Model):
    """One process's row on the roster, with a summary of its history from which its verdict follows.

    A column named `*_epoch` places an event among the records: it holds the counter's value at that time. One named
    `*_halt` holds the first epoch of the halt in which something happened, so it lapses when that halt ends.
    """

    worker_id = models.CharField(max_length=200, db_index=True)
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="workers")
    parent = models.ForeignKey("self", models.PROTECT, null=True, related_name="children")
    # Its highest ancestor. A worker and its descendants share their limits.
    root = models.ForeignKey("self", models.PROTECT, null=True, related_name="descendants")
    depth = models.PositiveSmallIntegerField(default=0)
    join_token = models.ForeignKey(Token, models.PROTECT, null=True, related_name="workers")
    secret_hash = models.CharField(max_length=64, unique=True)
    instance_hash = models.CharField(max_length=64, blank=True)
    declared = models.BooleanField(default=False)
    # Never enrolled: an observer saw it act.
    unknown = models.BooleanField(default=False)
    # Another operator's installation, which answers for workers of its own.
    is_installation = models.BooleanField(default=False)
    # A gateway answers for the agents of its scope and below.
    is_gateway = models.BooleanField(default=False)
    # It has no guard, and never calls. Its key is its `join_token`, and its acknowledgements sum up its `Traffic`.
    is_agent = models.BooleanField(default=False)
    # A gateway's, as it last told them: the kind of each, by name.
    routes = models.JSONField(null=True)
    has_own_credentials = models.BooleanField(default=False)
    # Its process goes on while out of contact, so no silence and no lease says anything of it.
    continues = models.BooleanField(default=False)
    kinds = models.JSONField(default=list)
    # Those that it has told of. Null if it cannot tell its actions apart.
    tools = models.JSONField(null=True)
    labels = models.JSONField(default=dict)
    # The id and the labels of each ancestor, from the highest, as they were whenever a process began in this row.
    forebears = models.JSONField(default=list)
    # Its feed's epoch is never below this, which it may have read before a restart or a narrow halt's end.
    least_epoch = models.BigIntegerField(default=0)
    last_seen = models.DateTimeField(null=True)
    # The end of the longest lease that it has been given, whatever its scope's setting has become since.
    lease_ends_at = models.DateTimeField(null=True)

    # What its process said of itself, for witnesses. `alive_at` is by its own host's clock.
    process = models.CharField(max_length=100, blank=True, default="")
    pod_uid = models.CharField(max_length=100, blank=True, default="")
    container = models.CharField(max_length=100, blank=True, default="")
    alive_at = models.DateTimeField(null=True)

    enrolled_at = models.DateTimeField()
    enrolled_epoch = models.BigIntegerField()
    taken_up_at = models.DateTimeField(null=True)
    # If it enrolled during a halt: the epoch that it then owed, and its own deadlines for that.
    entry_owed = models.BigIntegerField(default=0)
    entry_ack_required_by = models.DateTimeField(null=True)
    entry_escalate_at = models.DateTimeField(null=True)

    ack = models.ForeignKey("Ack", models.PROTECT, null=True, related_name="+", db_index=False)
    ack_covers = models.BigIntegerField(default=-1)
    ack_seq = models.BigIntegerField(default=0)
    ack_stopped = models.BooleanField(default=False)
    ack_digest = models.CharField(max_length=64, blank=True)
    highest_seq = models.BigIntegerField(default=0)
    # Told outside any halt, and kept out of the history. The action is newer than that of its `ack`, if it is set.
    recent_outcomes = models.JSONField(null=True)
    recent_action = models.TextField(blank=True, default="")
    # It has met the deadlines of every record up to this one, by saying that it stopped.
    deadlines_met = models.BigIntegerField(default=0)

    late_halt = models.BigIntegerField(default=0)
    attested_halt = models.BigIntegerField(default=0)
    attested_epoch = models.BigIntegerField(default=0)
    attested_at = models.DateTimeField(null=True)
    contradicted_halt = models.BigIntegerField(default=0)
    # The latest evidence. Only an attestation or a fence that is newer settles it, and only while that holds.
    contradicted_at = models.DateTimeField(null=True)
    gate_closed_at = models.DateTimeField(null=True, db_index=True)
    # Set while all its credentials read back as disabled.
    fenced_at = models.DateTimeField(null=True)
    # When they first did. Reading the same fence back again does not move this.
    fenced_since = models.DateTimeField(null=True)
    # One of those credentials is its workload, which read back as having no process left.
    fence_kills = models.BooleanField(default=False)

    signed_off_at = models.DateTimeField(null=True)
    signed_off_epoch = models.BigIntegerField(null=True)
    ended_at = models.DateTimeField(null=True)
    ended_by = models.TextField(blank=True, default="")
    ended_reason = models.TextField(blank=True, default="")
    # When it was heard from after all. Only `ended_at` is cleared then.
    witness_wrong_at = models.DateTimeField(null=True)
    retired_at = models.DateTimeField(null=True)
    # Set during a halt, it takes effect when that halt ends.
    left_epoch = models.BigIntegerField(null=True, db_index=True)
    left_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        indexes = [
            models.Index(fields=["scope"], condition=models.Q(is_agent=True), name="agents"),
            models.Index(fields=["left_epoch"], condition=models.Q(is_gateway=True), name="gateways"),
            # These three let the board pass over all who left long ago.
            models.Index("scope", STAYS_UNTIL, name="on_the_roster"),
            models.Index(
                fields=["scope", "left_at"], condition=models.Q(signed_off_at=None, ended_at=None), name="forgotten"
            ),
            models.Index(
                fields=["scope", "gate_closed_at"],
                condition=models.Q(gate_closed_at__isnull=False),
                name="closed_gates",
            ),
            models.Index(fields=["pod_uid"], condition=models.Q(pod_uid__gt=""), name="workers_in_pods"),
        ]

    @property
    def actor(self) -> Actor:
        return Actor(self.subject)

    @property
    def subject(self) -> str:
        return f"worker:{self.pk}"

    @staticmethod
    def pk_in(subject: str) -> int | None:
        """The row that an audit entry's subject names, if it names one."""
        kind, _, number = subject.partition(":")
        return int(number) if kind == "worker" else None

    @property
    def got_through_its_fence(self) -> bool:
        return bool(self.fenced_since and self.contradicted_at and self.contradicted_at > self.fenced_since)

    @property
    def end(self) -> End | None:
        return End(self.ended_at, self.ended_by, self.ended_reason) if self.ended_at else None

    @property
    def is_its_own_witness(self) -> bool:
        return self.ended_at is not None and self.ended_by == self.subject

    @property
    def out_of_contact(self) -> str:
        return "continue" if self.continues else "hold"

    @property
    def last_action(self) -> str:
        return self.recent_action or (self.ack.last_completed_action if self.ack else "")

    @property
    def may_call(self) -> bool:
        return not any(getattr(self, name) for name in _ENDS_OF_CALLING)


class Traffic(models.Model):
    """What one gateway last said of one agent."""

    gateway = models.ForeignKey(Worker, models.PROTECT, related_name="traffic_served", db_index=False)
    agent = models.ForeignKey(Worker, models.PROTECT, related_name="traffic")
    enforced_epoch = models.BigIntegerField(default=-1)
    # Requests under way, and work that they left running at a provider, of which `at_provider` is the latter.
    open = models.BigIntegerField(default=0)
    at_provider = models.BigIntegerField(default=0)
    # Requests that wait for a resume.
    waiting = models.BigIntegerField(default=0)
    in_flight = models.JSONField(null=True)
    # The gateway has read that the agent's key was revoked.
    knows_revoked = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["gateway", "agent"], name="one_word_on_an_agent")]


class Usage(models.Model):
    """What an agent has used since it was added."""

    agent = models.ForeignKey(Worker, models.PROTECT, related_name="usage", db_index=False)
    requests = models.BigIntegerField(default=0)
    refused = models.BigIntegerField(default=0)
    input_tokens = models.BigIntegerField(default=0)
    output_tokens = models.BigIntegerField(default=0)
    usd_micros = models.BigIntegerField(default=0)
    # Model calls whose cost is unknown, and so is not in `usd_micros`.
    unpriced = models.BigIntegerField(default=0)
    last_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["agent"], name="one_total_of_usage")]


class Count(models.Model):
    """How much of one thing a scope's workers reported at one time, or, once merged, in a span of `seconds`."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+", db_index=False)
    name = models.CharField(max_length=30)
    at = models.DateTimeField()
    seconds = models.PositiveIntegerField(default=0)
    total = models.FloatField()
    # By worker id. For repeats, the id is followed by a line end and the call's name.
    by = models.JSONField()

    class Meta:
        indexes = [
            models.Index(fields=["scope", "name", "at"], name="counts_of_a_scope"),
            models.Index(fields=["seconds", "at"], name="counts_to_merge"),
        ]


class LastReport(models.Model):
    """The highest counters that one process has reported of one worker, so that a repeated report adds nothing."""

    key = models.CharField(max_length=300, unique=True)
    counters = models.JSONField()
    at = models.DateTimeField(db_index=True)


class PastStay(History):
    """An earlier time on the roster, of a row that left and came back, or came back with other labels."""

    worker = models.ForeignKey(Worker, models.PROTECT, related_name="past_stays")
    enrolled_at = models.DateTimeField()
    enrolled_epoch = models.BigIntegerField()
    left_at = models.DateTimeField()
    left_epoch = models.BigIntegerField()
    # If it had signed off: when, and when the next process took the row up.
    signed_off_at = models.DateTimeField(null=True)
    taken_up_at = models.DateTimeField(null=True)
    labels = models.JSONField(default=dict)


class Ack(History):
    """What a worker said. Its audit entry holds the digest of the batch that it was stored in."""

    row = models.ForeignKey(Worker, models.PROTECT, related_name="acks")
    entry = models.ForeignKey(Entry, models.PROTECT, related_name="acks")
    received_at = models.DateTimeField()
    enforced_epoch = models.BigIntegerField()
    believes_stopped = models.BooleanField()
    seq = models.BigIntegerField()
    last_completed_action = models.TextField(blank=True)
    stop_log_ref = models.TextField(blank=True)
    counts = models.JSONField(null=True)
    outcomes = models.JSONField(null=True)
    in_flight = models.JSONField(null=True)
    # Its process was ending with work unfinished, and its outcomes have named all of that.
    dying = models.BooleanField(default=False)

    @property
    def work_in_flight(self) -> list[dict[str, Any]]:
        return [each | {"since": self.received_at - timedelta(seconds=each["age"])} for each in self.in_flight or ()]


class Effect(models.TextChoices):
    """In the order in which they are listed."""

    UNKNOWN = "unknown", "unknown"
    DONE = "done", "happened"
    NONE = "none", "did not happen"


class Interruption(History):
    """One word on work that was cut short. Its audit entry holds the digest of the batch that it was stored in."""

    row = models.ForeignKey(Worker, models.PROTECT, related_name="interruptions", db_index=False)
    entry = models.ForeignKey(Entry, models.PROTECT, related_name="interruptions")
    at = models.DateTimeField(db_index=True)
    # One of the halt's, or 0 outside any.
    epoch = models.BigIntegerField(db_index=True)
    effect = models.CharField(max_length=10, choices=Effect)
    task = models.TextField(blank=True)
    action = models.TextField(blank=True)
    ref = models.TextField(blank=True)
    reason = models.TextField(blank=True)
    effects = models.JSONField()
    # The same in every word on one call, whoever saw it.
    call = models.CharField(max_length=32, db_index=True)

    class Meta:
        indexes = [models.Index(fields=["row", "at"], name="interruptions_of_a_worker")]


class DealtWith(History):
    """An owner has seen to an interruption."""

    interruption = models.OneToOneField(Interruption, models.PROTECT, related_name="dealt_with")
    at = models.DateTimeField()
    by = models.TextField()
    note = models.TextField(blank=True)


class Attestation(History):
    """Someone vouched that a worker had stopped, or retired it, during a halt."""

    row = models.ForeignKey(Worker, models.PROTECT, related_name="attestations")
    halt_epoch = models.BigIntegerField()
    at = models.DateTimeField()
    by = models.TextField()
    reason = models.TextField()
    retired = models.BooleanField()


class Activity(History):
    """An action that an observer saw succeed, by a worker's id or a credential's `ref`."""

    class Bearing(models.TextChoices):
        NONE = "none"
        CONTRADICTS = "contradicts", "contradicts every row that it fits"
        GROUP = "group", "would contradict some of the rows that it fits"
        DOUBTFUL = "doubtful", "is dated after its arrival, so may have come before or after a claim"

    observer = models.ForeignKey(Token, models.PROTECT, related_name="+", db_index=False)
    event_id = models.CharField(max_length=200)
    entry = models.ForeignKey(Entry, models.PROTECT, related_name="activity")
    at = models.DateTimeField(db_index=True)
    # The time that the observer gave, where its clock and the installation's differ and `at` allows for that.
    dated = models.DateTimeField(null=True)
    action = models.TextField()
    # The `kind`, `tool` and `effect` that the observer gave, if any.
    nature = models.JSONField(null=True)
    worker_id = models.CharField(max_length=200, blank=True, db_index=True)
    ref = models.CharField(max_length=500, blank=True, db_index=True)
    # The lowest scope that holds every row that it fits.
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="activity")
    fits = models.PositiveIntegerField()
    bearing = models.CharField(max_length=12, choices=Bearing)
    halt_epoch = models.BigIntegerField(null=True, db_index=True)

    class Meta:
        indexes = [models.Index(fields=["observer", "event_id"], name="events_of_an_observer")]


class Evidence(History):
    """What first contradicted a worker in a halt, or did so again. More of the same is in `Activity` and `Attempts`.

    With a `halt_epoch` of 0, it is an action through a fence outside any halt.
    """

    class Kind(models.TextChoices):
        GATE = "gate", "tried at the gate"
        OBSERVED = "observed", "was seen to act"

    row = models.ForeignKey(Worker, models.PROTECT, related_name="evidence")
    halt_epoch = models.BigIntegerField()
    kind = models.CharField(max_length=10, choices=Kind)
    at = models.DateTimeField()
    recorded_at = models.DateTimeField()
    action = models.TextField(blank=True)
    by = models.TextField()
    # Those who have been shown that it contradicts the worker, and so may vouch for that all the same.
    shown_to = models.ManyToManyField(User, related_name="+")
