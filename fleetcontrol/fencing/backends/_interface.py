"""What every back end offers, and how it fails."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

# For each request to a back end. Nothing here retries: the caller does, and records that it had to.
TIMEOUT_SECONDS = 5

Prior = dict[str, Any]


class BackendError(Exception):
    """A back end failed, or is set up wrongly. The message says what to do, and is safe to show and to store."""


class UnknownReference(BackendError):
    """The back end answered, and has no such credential."""


class Refused(BackendError):
    """The reference is malformed, or names something that this back end cannot or must not fence."""


@dataclass(frozen=True)
class ReadBack:
    """Whether a credential is wholly disabled now. If it is not, `detail` tells a person what remains."""

    disabled: bool
    detail: str = ""


class Backend(ABC):
    """One system that can disable credentials. A subclass is constructed from its URL alone, and connects later.

    The caller stores what `check` returns before it calls `fence`, and so can repeat any step after a crash.
    """

    ref_hint: str
    """The format of a reference, for forms."""

    does_not_stop: str
    """One line on what goes on working despite the fence."""

    kills_processes: bool = False
    """Whether a fence ends the worker, rather than its access."""

    deleting_cuts_off: bool = False
    """Whether a credential that is deleted while it is disabled can surely be used no more."""

    delay_seconds: int = 0
    """How long a credential may go on working once it reads back as disabled. The caller waits that out."""

    def canonical(self, ref: str) -> str:
        """The one spelling of a reference, found without connecting. Raises `Refused` for a malformed one."""
        return ref

    @abstractmethod
    def check(self, ref: str) -> Prior:
        """Change nothing, and return as JSON-able data what `lift` will need to restore the present state.

        Raises `UnknownReference`, or `Refused` if this account may not fence it or fleetcontrol itself depends on it.
        """

    def preflight(self, ref: str) -> None:  # noqa: B027
        """Raise `Refused` if a fence looks unlikely to hold. It is asked ahead, and holds no fence back."""

    def stand_by(self) -> None:  # noqa: B027
        """Hold on to whatever a fence will need and an incident could use up. Called again every few seconds."""

    @abstractmethod
    def fence(self, ref: str, revocation_ref: str) -> None:
        """Disable the credential. Harmless to repeat. Returning proves nothing: only `read_back` does."""

    @abstractmethod
    def read_back(self, ref: str) -> ReadBack:
        """Ask whether the credential is disabled now."""

    @abstractmethod
    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        """Undo what `fence` changed from `prior`, and nothing else. Harmless to repeat, and if `fence` never ran."""


def unless_remaining(count: int, noun: str) -> ReadBack:
    """The read-back of a credential that is switched off, with `count` of its sessions or pods left."""
    if count == 0:
        return ReadBack(True)
    return ReadBack(False, f"1 {noun} remains" if count == 1 else f"{count} {noun}s remain")
