"""The actor of a write: a person, a token, a worker or the system."""

from dataclasses import dataclass
from typing import Any

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import append_all
from fleetcontrol.audit.models import Entry
from fleetcontrol.scopes.models import Token, User


@dataclass(frozen=True)
class Actor:
    """`name` goes into the history. Only a user's has no colon, so no user can pass for anything else."""

    name: str
    user: User | None = None
    token: Token | None = None
    trusted: bool = False

    @classmethod
    def of_user(cls, user: User) -> "Actor":
        return cls(user.username, user=user)

    @classmethod
    def of_token(cls, token: Token) -> "Actor":
        return cls(token.user.username if token.user else f"token:{token.pk}", user=token.user, token=token)

    def audit(self, action: Action, scope: str, subject: str = "", /, **details: Any) -> Entry:
        """Record what this actor did, inside the `write()` that does it. `subject` is like "worker:12"."""
        append_all([entry := self.entry(action, scope, subject, **details)])
        return entry

    def entry(self, action: Action, scope: str, subject: str = "", /, **details: Any) -> Entry:
        """The same, left for `append_all` to store with the rest of a batch."""
        if self.user and self.token:
            details["via"] = f"token:{self.token.pk}"
        return Entry(actor=self.name, action=action, scope=scope, subject=subject, details=details)


# Whoever can run a command on the database already has every power over it.
COMMAND_LINE = Actor("system:command-line", trusted=True)
SYSTEM = Actor("system:server", trusted=True)
