"""Credentials, the targets that they name in back ends, and fences."""

from django.db import models

from fleetcontrol.audit import clock
from fleetcontrol.encryption.fields import EncryptedField
from fleetcontrol.jobs.models import Job
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope, Token
from fleetcontrol.validation.text import MAX_REF
from fleetcontrol.workers.models import Worker


class Reach(models.IntegerChoices):
    """How much harm disabling a credential does, and so how far a fence must go to do it."""

    OWN = 1, "the gate, and credentials that are the worker's alone"
    SHARED = 2, "shared credentials too"
    KILLING = 3, "processes too"


class Step(models.TextChoices):
    OPEN = "open", "not fenced"
    REQUESTED = "requested"
    APPLIED = "applied", "applied, not read back"
    READ_BACK = "read_back", "read back as disabled"
    LIFTING = "lifting"


class Target(Job):
    """One credential in one back end, however many workers hold it, and how far its fence has come."""

    backend = models.CharField(max_length=100)
    ref = models.CharField(max_length=MAX_REF, db_index=True)
    reach = models.PositiveSmallIntegerField(choices=Reach, default=Reach.OWN)
    wanted = models.BooleanField(default=False, db_index=True)
    revocation_ref = models.CharField(max_length=100, blank=True)
    # What a lift restores, as JSON. It is stored before anything is changed, and dropped only once the lift is done.
    prior = EncryptedField(null=True, urgent=True)
    applied_at = models.DateTimeField(null=True)
    # When a slow back end, which shows it as disabled, will have stopped accepting it.
    effective_at = models.DateTimeField(null=True)
    read_back_at = models.DateTimeField(null=True)
    # When this fence first read back as disabled, and when an observer saw the credential work all the same.
    disabled_since = models.DateTimeField(null=True)
    used_at = models.DateTimeField(null=True)
    partial_reads = models.PositiveIntegerField(default=0)
    # What people have yet to be told of it.
    alarm = models.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["backend", "ref"], name="one_target")]

    def __str__(self) -> str:
        return f"{self.backend} {self.ref}"

    @property
    def step(self) -> Step:
        if not self.wanted:
            return Step.OPEN if self.prior is None else Step.LIFTING
        return Step.READ_BACK if self.read_back_at else Step.APPLIED if self.applied_at else Step.REQUESTED

    @property
    def is_taking_effect(self) -> bool:
        return self.step == Step.APPLIED and self.effective_at is not None


class Credential(models.Model):
    """An admin's word that a worker, or every worker of a join token, holds a target."""

    target = models.ForeignKey(Target, models.PROTECT, related_name="credentials")
    worker = models.ForeignKey(Worker, models.PROTECT, null=True, related_name="credentials")
    token = models.ForeignKey(Token, models.PROTECT, null=True, related_name="credentials")
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="credentials")
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()
    removed_at = models.DateTimeField(null=True)

    @property
    def subject(self) -> str:
        return f"worker:{self.worker_id}" if self.worker_id else f"token:{self.token_id}"


class Fence(models.Model):
    """A decision to cut a worker off. One with no worker is a stop's, for a join token with none on the roster."""

    worker = models.ForeignKey(Worker, models.PROTECT, null=True, related_name="fences")
    token = models.ForeignKey(Token, models.PROTECT, null=True, related_name="fences")
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="fences")
    reach = models.PositiveSmallIntegerField(choices=Reach)
    # The fence that this one follows and is lifted with: on the worker's parent, or on a holder of its join token.
    origin = models.ForeignKey("self", models.PROTECT, null=True, related_name="followers")
    halt_epoch = models.BigIntegerField(null=True, db_index=True)
    revocation_ref = models.CharField(max_length=100)
    requested_at = models.DateTimeField(default=clock.now)
    requested_by = models.TextField()
    reason = models.TextField()
    ends_with_halt = models.BooleanField(default=False)
    lifted_at = models.DateTimeField(null=True, db_index=True)
    lifted_by = models.TextField(blank=True)

    class Meta:
        # They find a holder's standing fences without reading those of past halts.
        indexes = [
            models.Index(fields=["worker", "lifted_at"], name="fences_of_a_worker"),
            models.Index(fields=["token", "lifted_at"], name="fences_of_a_token"),
        ]

    @property
    def is_by_hand(self) -> bool:
        return self.origin_id is None and self.requested_by != SYSTEM.name

    @property
    def takes(self) -> str:
        if self.reach == Reach.KILLING:
            return "the gate and every credential"
        return "the gate, and " + ("its own credentials" if self.reach == Reach.OWN else "all that kills no process")

    @property
    def subject(self) -> str:
        return f"worker:{self.worker_id}" if self.worker_id else f"token:{self.token_id}"


class Assignment(models.Model):
    """Lets the admins of a scope attach credentials of a back end."""

    backend = models.CharField(max_length=100)
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="assignments")
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()
    removed_at = models.DateTimeField(null=True)
