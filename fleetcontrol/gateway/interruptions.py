"""The requests that a stop or the gateway's end has cut or refused, on their way to the server."""

import secrets
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from fleetcontrol.gateway.actions import Action
from fleetcontrol.gateway.refusals import Refusal
from fleetcontrol.guard.masking import masked_text
from fleetcontrol.guard.outcomes import MOST_REMEMBERED, Effect

if TYPE_CHECKING:
    from fleetcontrol.gateway.agents import Agent

MOST_UNTOLD = 20_000
MOST_IN_A_CALL = 300
LONGEST_TEXT = 200


class Subject(NamedTuple):
    """A request, or work at a provider, in words that hold no prompt, path or key."""

    action: Action
    description: str
    ref: str = ""
    call: str = ""  # The agent's own name for it, if it gave one.
    resumed: bool = False

    @classmethod
    def of(cls, action: Action, route: str, what: str, **identity: Any) -> "Subject":
        return cls(action, f"{what} on the route {route}", **identity)


class Untold(NamedTuple):
    agent: int
    effect: Effect
    action: str
    epoch: int
    reason: str
    ref: str = ""
    call: str = ""


class Interruptions:
    def __init__(self) -> None:
        self._untold: dict[Untold, None] = {}
        self._told: dict[Untold, None] = {}

    def __len__(self) -> int:
        return len(self._untold)

    def add(self, agent: "Agent", subject: Subject, cause: Refusal, *, was_open: bool, was_sent: bool) -> None:
        """An agent that keeps asking in a stop is listed once for each kind of request, unless it names its calls."""
        if not (agent.id and subject.action.kind):
            return
        effect: Effect = "unknown" if subject.action.effect and (was_sent or subject.resumed) else "none"
        call = subject.call or (secrets.token_hex(8) if was_open else "")
        epoch = agent.view.ack_epoch if agent.view.halted else 0
        action = f"{subject.action.kind}: {subject.description}"
        told = Untold(agent.id, effect, action, epoch, str(cause), subject.ref if call else "", call)
        if len(self._untold) >= MOST_UNTOLD:
            told = Untold(agent.id, effect, "More, not listed", epoch, "The gateway had no room for them.")
        if told not in self._told:
            self._untold[told] = None

    def batch(self) -> list[Untold]:
        return list(islice(self._untold, MOST_IN_A_CALL))

    def delivered(self, batch: list[Untold]) -> None:
        for each in batch:
            del self._untold[each]
            if not each.call:
                self._told[each] = None
        while len(self._told) > 10 * MOST_REMEMBERED:
            del self._told[next(iter(self._told))]


def as_sent(told: Untold) -> dict[str, Any]:
    """Masked only now, since a stop cuts thousands of requests at once."""
    texts = {name: masked_text(getattr(told, name), LONGEST_TEXT) for name in ("action", "reason", "ref")}
    return told._asdict() | texts | {"call": told.call[:LONGEST_TEXT], "task": "", "outcome": "canceled"}
