"""Tokens: their secrets, and issuing, finding, rotating and revoking them."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta
from types import EllipsisType

from django.db.models import Prefetch, Q, QuerySet
from django.utils import timezone

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.prepared import Parameter, prepared
from fleetcontrol.audit.writing import write
from fleetcontrol.guard.settings import MAY_CONTINUE_PREFIX
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import JOIN_OPTIONS, OldSecret, Token, TokenKind, User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Forbidden, Invalid
from fleetcontrol.validation.text import checked_labels, checked_name, mask_secrets

# The provider is heard only at a login, so this is how long a token can outlast its user's place in a group.
SSO_LIFETIME = timedelta(days=30)
OVERLAP_SECONDS = 86_400
MAX_OVERLAP_SECONDS = 90 * 86_400
_LONGEST_RENEWAL = timedelta(days=36_500)
PRECISION = timedelta(minutes=1)
_PER_WRITE = 100
_unsaved: dict[str, datetime] = {}


def new_secret(kind: str) -> str:
    return prefix_of(kind) + secrets.token_urlsafe(32)


def _secret_for(token: Token) -> str:
    secret = new_secret(token.kind)
    return secret.replace(prefix_of(token.kind), MAY_CONTINUE_PREFIX, 1) if token.may_continue else secret


def prefix_of(kind: str) -> str:
    """It tells a reader, and a secret scanner, what a secret is."""
    return f"fc{kind[0]}_"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def fingerprint(secret_hash: str) -> str:
    """What the audit history holds of a secret: enough to show that its stored hash was swapped."""
    return hash_secret(secret_hash)[:24]


def live_tokens() -> QuerySet[Token]:
    """Those that are not revoked. One that has expired is among them, since a rotation can renew it."""
    return Token.objects.filter(Q(user=None) | Q(user__is_active=True), revoked_at=None).select_related("user", "scope")


def working_tokens(now: Parameter | None = None) -> QuerySet[Token]:
    return live_tokens().filter(Q(expires_at=None) | Q(expires_at__gt=now or timezone.now()))


_working_token = prepared(lambda secret_hash, now: working_tokens(now).filter(secret_hash=secret_hash))


def working_old_secrets() -> QuerySet[OldSecret]:
    return OldSecret.objects.filter(expires_at__gt=timezone.now())


def find_token(secret: str) -> Token | None:
    """It is read afresh for each call, so that no process can be late to hear of a revocation."""
    secret_hash = hash_secret(secret)
    if found := _working_token(secret_hash, timezone.now()):
        return found[0]
    old = working_old_secrets().filter(secret_hash=secret_hash).first()
    if token := (working_tokens().filter(pk=old.token_id).first() if old else None):
        token.old_secret = old
    return token


def visible_tokens(authority: Authority) -> QuerySet[Token]:
    """Its own, and those of the scopes that it administers. An admin of the root sees everyone's."""
    tokens = live_tokens().prefetch_related(Prefetch("old_secrets", working_old_secrets().order_by("pk")))
    if authority.may(Act.ADMINISTER, ROOT):
        return tokens
    return tokens.filter(authority.within(Act.ADMINISTER, "scope__name") | Q(user__in=[authority.actor.user]))


def add_scope_token(
    *,
    actor: Actor,
    kind: str,
    scope: str,
    gated: bool = False,
    may_continue: bool = False,
    adds_scopes: bool = False,
    name: str = "",
    expires_at: datetime | None = None,
    labels: Mapping[str, str] | None = None,
) -> tuple[Token, str]:
    """A join, observer or gateway token, with its secret, which is never known again."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        if kind not in (TokenKind.JOIN, TokenKind.OBSERVER, TokenKind.GATEWAY):
            raise Invalid("Use 'join', 'observer' or 'gateway'.", field="kind")
        options = {"gated": gated, "may_continue": may_continue, "adds_scopes": adds_scopes}
        check_options(kind, options)
        if labels and kind != TokenKind.JOIN:
            raise Invalid("Only a join token or an agent key can have labels.", field="labels")
        token = Token(kind=kind, scope=found, name=name, labels=checked_labels(labels or {}) or None, **options)
        return issue_token(actor, token, expires_at)


def check_options(kind: str, given: Mapping[str, object]) -> None:
    if kind != TokenKind.JOIN and (option := next(filter(given.get, JOIN_OPTIONS), None)):
        raise Invalid("Only a join token takes this.", field=option)


def add_user_token(
    *, actor: Actor, user: User, name: str = "", expires_at: datetime | None = None
) -> tuple[Token, str]:
    require_self(actor, user)
    with write():
        return issue_token(actor, Token(kind=TokenKind.USER, user=user, name=name), expires_at)


def require_self(actor: Actor, user: User) -> None:
    """Not even an admin can get a secret that acts as someone else: the history must name who really acted."""
    if not actor.trusted and actor.user != user:
        raise Forbidden("A user's token can be made or rotated only by that user, or on the server's command line.")
    if actor.token and actor.token.old_secret:
        raise Forbidden("This secret has been rotated, so it cannot get another. Use the new one.")


def token_to_change(actor: Actor, token_id: int) -> Token:
    token = live_tokens().filter(pk=token_id).first()
    if not (token and token.user and token.user == actor.user):
        Authority(actor).require_on_row(Act.ADMINISTER, _scope_name(token) if token else None, f"token {token_id}")
    assert token
    return token


def revoke_token(*, actor: Actor, token_id: int, reason: str = "") -> None:
    """Workers that a join token enrolled keep their own tokens, so they still hear a stop."""
    with write():
        token = token_to_change(actor, token_id)
        token.revoked_at = timezone.now()
        token.save(update_fields=["revoked_at"])
        audit_token(actor, Action.TOKEN_REVOKED, token, **({"reason": reason} if reason else {}))


def allowed_expiry(actor: Actor, token: Token, asked: datetime | None) -> datetime | None:
    """A user's token never outlasts the token that asks for it, or whoever stole one could keep it for good."""
    if asked and asked <= timezone.now():
        raise Invalid("Use a time in the future.", field="expires_at")
    limits = [asked]
    if token.user and actor.token:
        limits.append(actor.token.expires_at)
    if token.user and token.user.sso_id:
        limits.append(timezone.now() + SSO_LIFETIME)
    return min(filter(None, limits), default=None)


def audit_token(actor: Actor, action: Action, token: Token, **details: datetime | str) -> None:
    facts = {"kind": token.kind, "name": token.name, "gated": token.gated, "user": token.user and token.user.username}
    facts["fingerprint"] = fingerprint(token.secret_hash)
    if_set = {
        name: value
        for name in ("expires_at", "routes", "labels", "may_continue", "adds_scopes")
        if (value := getattr(token, name))
    }
    actor.audit(action, _scope_name(token), f"token:{token.pk}", **facts, **if_set, **details)


def issue_token(actor: Actor, token: Token, expires_at: datetime | None) -> tuple[Token, str]:
    """Inside a `write()` that has checked authority. Returns it with its secret."""
    secret = _secret_for(token)
    token.expires_at = allowed_expiry(actor, token, expires_at)
    token.name = mask_secrets(checked_name(token.name, field="name", required=False))[:200]
    token.secret_hash = hash_secret(secret)
    token.created_by = actor.name
    token.save()
    audit_token(actor, Action.TOKEN_ADDED, token)
    return token, secret


def _scope_name(token: Token) -> str:
    return token.scope.name if token.scope else ROOT


def rotate_token(
    *,
    actor: Actor,
    token_id: int,
    overlap_seconds: int = OVERLAP_SECONDS,
    expires_at: datetime | EllipsisType | None = ...,
) -> tuple[Token, str]:
    """No earlier secret works past the overlap. Unless told when to expire, it lasts as long as the last one did."""
    with write():
        token, now = token_to_change(actor, token_id), timezone.now()
        if token.user:
            require_self(actor, token.user)
        if not 0 <= overlap_seconds <= MAX_OVERLAP_SECONDS:
            raise Invalid(f"Use at most {MAX_OVERLAP_SECONDS // 86_400} days.", field="overlap_seconds")
        # A secret that has expired does not come back.
        until = now if token.expires_at and token.expires_at <= now else now + timedelta(seconds=overlap_seconds)
        if isinstance(expires_at, EllipsisType):
            expires_at = _renewed(token, now)
        expires_at = allowed_expiry(actor, token, expires_at)
        until = min(until, expires_at or until)
        token.old_secrets.create(secret_hash=token.secret_hash, expires_at=until)
        token.old_secrets.filter(expires_at__gt=until).update(expires_at=until)
        token.old_secrets.filter(expires_at__lte=now).delete()
        secret = _secret_for(token)
        token.secret_hash, token.last_used_at = hash_secret(secret), None
        token.rotated_at, token.expires_at = now, expires_at
        token.save()
        audit_token(actor, Action.TOKEN_ROTATED, token, overlap_until=until)
        return token, secret


def _renewed(token: Token, now: datetime) -> datetime | None:
    if token.expires_at is None:
        return None
    return now + min(token.expires_at - (token.rotated_at or token.created_at), _LONGEST_RENEWAL)


def note_use(token: Token) -> None:
    used, now = token.old_secret or token, timezone.now()
    if used.last_used_at is None or now - used.last_used_at >= PRECISION:
        _unsaved[used.secret_hash] = now


def save_uses() -> bool:
    """Each server process calls this, from one thread. Returns whether more are left."""
    if not (uses := list(_unsaved.copy().items())[:_PER_WRITE]):
        return False
    with write(bulk=True):
        for secret_hash, at in uses:
            for rows in (Token.objects.all(), OldSecret.objects.all()):
                rows.filter(secret_hash=secret_hash).exclude(last_used_at__gt=at).update(last_used_at=at)
    for secret_hash, _ in uses:
        del _unsaved[secret_hash]
    return bool(_unsaved)
