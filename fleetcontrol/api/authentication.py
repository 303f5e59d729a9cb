"""Who is calling the API. It takes bearer tokens only: a browser's cookies carry no authority here."""

from dataclasses import dataclass
from typing import Any

from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from fleetcontrol.guard.settings import pasted_token
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.tokens import find_token, note_use, prefix_of
from fleetcontrol.validation.refusals import Forbidden, Unauthenticated
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import worker_with_token

WORKER = "worker"


@dataclass(frozen=True)
class Caller:
    kind: str
    secret: str
    actor: Actor
    worker: Worker | None = None


def bearer_secret(header: str) -> str:
    scheme, _, secret = header.strip().partition(" ")
    return pasted_token(secret) if scheme.lower() == "bearer" else ""


def identify(secret: str) -> Caller:
    if not secret:
        raise Unauthenticated("Send a token, as 'Authorization: Bearer TOKEN'.")
    if secret.startswith(prefix_of(WORKER)) and (worker := worker_with_token(secret)):
        return Caller(WORKER, secret, worker.actor, worker)
    if token := find_token(secret):
        note_use(token)
        return Caller(token.kind, secret, Actor.of_token(token))
    raise Unauthenticated("That token is unknown or was revoked, or it has expired.")


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, Caller]:
        own_header = getattr((request.parser_context or {}).get("view"), "token_header", "")
        secret = pasted_token(request.headers.get(own_header, "")) or bearer_secret(
            request.headers.get("Authorization", "")
        )
        return None, identify(secret)


class TokenKindPermission(BasePermission):
    """Turns away the wrong kind of token. Roles are checked by the function that the view calls."""

    def has_permission(self, request: Request, view: Any) -> bool:
        caller: Any = request.auth
        kinds = getattr(view, "token_kinds", ())
        if caller.kind not in kinds:
            raise Forbidden(f"This call takes a token of kind {' or '.join(kinds)}, not {caller.kind}.")
        return True
