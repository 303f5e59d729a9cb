"""Keeping what tightens from the database that a restore replaces. Nothing that loosens is carried over."""

from collections.abc import Iterator

from fleetcontrol.audit.models import Entry
from fleetcontrol.backups.replaced import Replaced
from fleetcontrol.epochs.models import LOCAL, strictness
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.reconciliation.decisions import publish
from fleetcontrol.refusals import Refusal
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import live_grants, live_scopes
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.rotation import rotate_token
from fleetcontrol.scopes.tokens import live_tokens, revoke_token
from fleetcontrol.text import MAX_REASON


def salvage(replaced: Replaced) -> list[str]:
    """Returns what was done, and what could not be, in words."""
    if not Entry.objects.filter(pk=1, hash=replaced.origin).exists():
        return []
    return [*_halt_again(replaced), *_revoke_tokens(replaced), *_revoke_grants(replaced)]


def _halt_again(replaced: Replaced) -> Iterator[str]:
    for epoch, name, state, reason in replaced.halts:
        if (scope := live_scopes().filter(name=name).first()) is None:
            yield f"'{name}' was under a {state}, but is not in the backup. Add it and halt it before you resume."
        elif not (own := standing_of(scope).own_record(LOCAL)) or strictness(own.state) < strictness(state):
            again = f"Epoch {epoch}, published again after a restore: {reason}"[:MAX_REASON]
            publish(actor=COMMAND_LINE, scope=name, state=state, reason=again)
            yield f"Published the {state} of '{name}' again."


def _revoke_tokens(replaced: Replaced) -> Iterator[str]:
    for token in live_tokens().order_by("pk"):
        if not (latest := replaced.tokens.get((token.pk, token.created_at), token.secret_hash)):
            revoke_token(actor=COMMAND_LINE, token_id=token.pk)
            yield f"Revoked token {token.pk} again."
        elif latest != token.secret_hash:
            rotate_token(actor=COMMAND_LINE, token_id=token.pk, overlap_seconds=0)
            yield f"Token {token.pk} was rotated after the backup, so has no secret that works. Rotate it again."


def _revoke_grants(replaced: Replaced) -> Iterator[str]:
    for user, role, scope in replaced.revoked_grants:
        for grant in live_grants().filter(user__username=user, role=role, scope__name=scope):
            try:
                revoke_grant(actor=COMMAND_LINE, grant_id=grant.pk)
            except Refusal as refusal:
                yield f"{user} has the {role} role on '{scope}' again, which had been revoked. {refusal.message}"
            else:
                yield f"Revoked {user}'s {role} role on '{scope}' again."
