"""Scopes, users, grants of roles, tokens and invitations."""

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models
from django.utils import timezone

from fleetcontrol.audit import clock
from fleetcontrol.scopes.names import MAX_LENGTH


class Fencing(models.TextChoices):
    AUTO = "auto"
    MANUAL = "manual"


class Scope(models.Model):
    """A node of the tree. A setting that is null is inherited."""

    name = models.CharField(max_length=MAX_LENGTH, unique=True)
    created_at = models.DateTimeField(default=clock.now)
    retired_at = models.DateTimeField(null=True)

    ack_within_seconds = models.PositiveIntegerField(null=True)
    escalate_after_seconds = models.PositiveIntegerField(null=True)
    lease_seconds = models.PositiveIntegerField(null=True)
    forget_after_seconds = models.PositiveIntegerField(null=True)
    fencing = models.CharField(max_length=10, choices=Fencing, null=True)  # noqa: DJ001
    owners_to_resume = models.PositiveSmallIntegerField(null=True)

    def __str__(self) -> str:
        return self.name


class User(AbstractBaseUser):
    """A person, or a script's account. All that it may do comes from its grants."""

    username = models.CharField(max_length=150, unique=True)
    email = models.EmailField(blank=True)
    is_active = models.BooleanField(default=True)
    created_at = models.DateTimeField(default=timezone.now)
    # For an account made by single sign-on, a digest of the provider's issuer and subject. Nothing else finds it.
    sso_id = models.CharField(max_length=64, null=True, unique=True)  # noqa: DJ001

    objects = BaseUserManager["User"]()

    USERNAME_FIELD = "username"
    EMAIL_FIELD = "email"


class Role(models.TextChoices):
    AUDITOR = "auditor"
    RESPONDER = "responder"
    OWNER = "owner"
    ADMIN = "admin"


class Grant(models.Model):
    """A role on a scope and all below it."""

    user = models.ForeignKey(User, models.PROTECT, related_name="grants")
    role = models.CharField(max_length=10, choices=Role)
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="grants")
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.TextField()
    revoked_at = models.DateTimeField(null=True)
    # The provider's group that it came from, and ends with. Null for one made by hand.
    group = models.TextField(null=True)  # noqa: DJ001

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["user", "role", "scope"], condition=models.Q(revoked_at=None), name="one_live_grant"
            )
        ]

    @property
    def authority_ref(self) -> str:
        return f"role:{self.role}@{self.scope.name}"


class TokenKind(models.TextChoices):
    USER = "user"
    JOIN = "join"
    OBSERVER = "observer"
    GATEWAY = "gateway"
    AGENT = "agent"


# What only a join token can be made with.
JOIN_OPTIONS = ("gated", "may_continue", "adds_scopes")


class Token(models.Model):
    """A user's token acts as that user; the others belong to a scope. A worker's token is on its own row."""

    kind = models.CharField(max_length=10, choices=TokenKind)
    name = models.CharField(max_length=200, blank=True)
    secret_hash = models.CharField(max_length=64, unique=True)
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="tokens")
    scope = models.ForeignKey(Scope, models.PROTECT, null=True, related_name="tokens")
    gated = models.BooleanField(default=False)
    # Its workers may ask to go on while out of contact.
    may_continue = models.BooleanField(default=False)
    # A missing scope below its own is added when a worker enrols there.
    adds_scopes = models.BooleanField(default=False)
    # For an agent key: the gateway's routes that it may use, or null for all.
    routes = models.JSONField(null=True)
    # Its workers carry these, whatever they say themselves.
    labels = models.JSONField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.TextField()
    revoked_at = models.DateTimeField(null=True)
    expires_at = models.DateTimeField(null=True)
    rotated_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)
    # When an observer's reports were last found waiting to be judged.
    backlog_at = models.DateTimeField(null=True)

    # Set if the caller came with one.
    old_secret: "OldSecret | None" = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()


class OldSecret(models.Model):
    """What a token's secret was before a rotation. The token keeps its row, and so all that is attached to it."""

    token = models.ForeignKey(Token, models.PROTECT, related_name="old_secrets")
    secret_hash = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()
    last_used_at = models.DateTimeField(null=True)


class Invitation(models.Model):
    """A link that works once."""

    class Purpose(models.TextChoices):
        FIRST_OWNER = "first_owner"
        SET_PASSWORD = "set_password"
        LOG_IN = "log_in"

    purpose = models.CharField(max_length=20, choices=Purpose)
    secret_hash = models.CharField(max_length=64, unique=True)
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="invitations")
    expires_at = models.DateTimeField()
