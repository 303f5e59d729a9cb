"""Giving a token a new secret. It keeps its id, and so its workers, its gating and its credentials."""

from datetime import datetime, timedelta
from types import EllipsisType

from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.refusals import Invalid
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import Token
from fleetcontrol.scopes.secrets import hash_secret, new_secret
from fleetcontrol.scopes.tokens import allowed_expiry, audit_token, require_self, token_to_change

OVERLAP_SECONDS = 86_400
MAX_OVERLAP_SECONDS = 90 * 86_400
_LONGEST_RENEWAL = timedelta(days=36_500)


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
        if isinstance(expires_at, EllipsisType):
            expires_at = _renewed(token, now)
        expires_at = allowed_expiry(actor, token, expires_at)
        until = min(filter(None, [now + timedelta(seconds=overlap_seconds), token.expires_at, expires_at]))
        token.old_secrets.create(secret_hash=token.secret_hash, expires_at=until)
        token.old_secrets.filter(expires_at__gt=until).update(expires_at=until)
        token.old_secrets.filter(expires_at__lte=now).delete()
        secret = new_secret(token.kind)
        token.secret_hash, token.last_used_at = hash_secret(secret), None
        token.rotated_at, token.expires_at = now, expires_at
        token.save()
        audit_token(actor, "token.rotated", token, overlap_until=until)
        return token, secret


def _renewed(token: Token, now: datetime) -> datetime | None:
    if token.expires_at is None:
        return None
    return now + min(token.expires_at - (token.rotated_at or token.created_at), _LONGEST_RENEWAL)
