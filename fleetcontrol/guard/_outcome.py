"""The one rule for how a task ends."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

# The last three are only ever said of work that was handed to another agent or to a tool's server.
OutcomeState = Literal["completed", "failed", "canceled", "input_required", "working", "unreachable", "unknown"]


@dataclass(frozen=True)
class Outcome:
    """How a task ended. `"completed"`, `"failed"` and `"canceled"` are final.

    `effects` lists the side effects that ran, or may have. `result` is the whole result, or with `partial` a part of
    it. `error` is what the work raised, or the `Halted` that cut it short.
    """

    task: str
    state: OutcomeState
    reason: str = ""
    effects: tuple[str, ...] = ()
    result: Any = None
    partial: bool = False
    error: BaseException | None = field(default=None, compare=False, repr=False)


class Kept(NamedTuple):
    """A partial result, and what to ask the client if only it can say whether that has value."""

    result: Any
    question: str = ""


def cut_short(task: str, cause: BaseException, effects: tuple[str, ...], kept: Kept | None) -> Outcome:
    """For work that a stop or a cancel kept from finishing."""
    failure = failed(task, cause, str(cause), effects, kept)
    if effects:
        return failure
    if kept is None:
        return replace(failure, state="canceled")
    if kept.question:
        return replace(failure, state="input_required", reason=f"{cause}. {kept.question}")
    return replace(failure, state="completed")


def failed(task: str, error: BaseException, reason: str, effects: tuple[str, ...], kept: Kept | None) -> Outcome:
    return Outcome(task, "failed", reason, effects, kept.result if kept else None, kept is not None, error)


def answered(asking: Outcome, keep: bool) -> Outcome:
    if keep:
        return replace(asking, state="completed", reason=f"{asking.error}. The client kept the partial result.")
    reason = f"{asking.error}. The client declined the partial result."
    return replace(asking, state="canceled", reason=reason, result=None, partial=False)
