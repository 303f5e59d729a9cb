"""When each secret was last used. A request only notes it in memory, so it can neither delay nor fail a stop."""

from datetime import datetime, timedelta

from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.models import OldSecret, Token

PRECISION = timedelta(minutes=1)
_PER_WRITE = 100
_unsaved: dict[str, datetime] = {}


def note_use(token: Token) -> None:
    used, now = token.old_secret or token, timezone.now()
    if used.last_used_at is None or now - used.last_used_at >= PRECISION:
        _unsaved[used.secret_hash] = now


def save_uses() -> None:
    """Each server process calls this, from one thread."""
    if not (uses := list(_unsaved.copy().items())[:_PER_WRITE]):
        return
    with write(bulk=True):
        for secret_hash, at in uses:
            for rows in (Token.objects.all(), OldSecret.objects.all()):
                rows.filter(secret_hash=secret_hash).exclude(last_used_at__gt=at).update(last_used_at=at)
    for secret_hash, _ in uses:
        del _unsaved[secret_hash]
