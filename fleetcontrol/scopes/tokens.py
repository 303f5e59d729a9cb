"""Issuing, finding and revoking tokens."""

from django.db.models import Q, QuerySet
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.refusals import Forbidden, Invalid
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Token, TokenKind, User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.secrets import hash_secret, new_secret
from fleetcontrol.text import checked_name, mask_secrets


def live_tokens() -> QuerySet[Token]:
    return Token.objects.filter(Q(user=None) | Q(user__is_active=True), revoked_at=None).select_related("user", "scope")


def find_token(secret: str) -> Token | None:
    return live_tokens().filter(secret_hash=hash_secret(secret)).first()


def visible_tokens(authority: Authority) -> QuerySet[Token]:
    """Its own, and those of the scopes that it administers. An admin of the root sees everyone's."""
    if authority.may(Act.ADMINISTER, ROOT):
        return live_tokens()
    return live_tokens().filter(authority.within(Act.ADMINISTER, "scope__name") | Q(user__in=[authority.actor.user]))


def add_scope_token(*, actor: Actor, kind: str, scope: str, gated: bool = False, name: str = "") -> tuple[Token, str]:
    """A join or observer token, with its secret, which is never known again."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        if kind not in (TokenKind.JOIN, TokenKind.OBSERVER):
            raise Invalid("Use 'join' or 'observer'.", field="kind")
        if gated and kind != TokenKind.JOIN:
            raise Invalid("Only a join token can be gated.", field="gated")
        return _issue(actor, Token(kind=kind, scope=found, gated=gated, name=name))


def add_user_token(*, actor: Actor, user: User, name: str = "") -> tuple[Token, str]:
    """Not even an admin can make one for someone else: the history must name who really acted."""
    if not actor.trusted and actor.user != user:
        raise Forbidden("A user's token can be made only by that user, or on the server's command line.")
    with write():
        return _issue(actor, Token(kind=TokenKind.USER, user=user, name=name))


def revoke_token(*, actor: Actor, token_id: int) -> None:
    """Workers that a join token enrolled keep their own tokens, so they still hear a stop."""
    with write():
        token = live_tokens().filter(pk=token_id).first()
        if not (token and token.user and token.user == actor.user):
            Authority(actor).require_on_row(Act.ADMINISTER, _scope_name(token) if token else None, f"token {token_id}")
        assert token
        token.revoked_at = timezone.now()
        token.save(update_fields=["revoked_at"])
        _audit(actor, "token.revoked", token)


def _issue(actor: Actor, token: Token) -> tuple[Token, str]:
    secret = new_secret(token.kind)
    token.name = mask_secrets(checked_name(token.name, field="name", required=False))[:200]
    token.secret_hash = hash_secret(secret)
    token.created_by = actor.name
    token.save()
    _audit(actor, "token.added", token)
    return token, secret


def _scope_name(token: Token) -> str:
    return token.scope.name if token.scope else ROOT


def _audit(actor: Actor, action: str, token: Token) -> None:
    user = token.user and token.user.username
    actor.audit(
        action, _scope_name(token), f"token:{token.pk}", kind=token.kind, name=token.name, gated=token.gated, user=user
    )
