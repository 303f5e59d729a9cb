"""How a task ends, and the queue of outcomes on their way to the server."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, Literal, NamedTuple

from fleetcontrol.guard.masking import mask_secrets, masked_text

# The last three are only ever said of work that was handed to another agent or to a tool's server.
OutcomeState = Literal["completed", "failed", "canceled", "input_required", "working", "unreachable", "unknown"]
Effect = Literal["none", "done", "unknown"]

LONGEST_TEXT = 500
MOST_IN_AN_ACK = 1000
LARGEST_ACK = 800_000
LARGEST_BACKLOG = 8_000_000
MOST_REMEMBERED = 1000


class Interruption(NamedTuple):
    """What the server lists of work that a halt or an ending cut short."""

    effect: Effect
    action: str
    epoch: int  # Of the halt, or 0.
    within: str = ""  # The outermost task around it.
    ref: str = ""
    # Shared by all who see the same call. With none, the same words in the same halt are listed once.
    call: str = ""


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
    interruption: Interruption | None = field(default=None, compare=False, repr=False)


def of_an_action(state: OutcomeState, reason: str, interruption: Interruption) -> Outcome:
    """The outcome of an action outside any task. Only one that was cut short has any."""
    return Outcome("", state, reason, interruption=interruption)


class PartialResult(NamedTuple):
    """A partial result, and what to ask the client if only it can say whether that has value."""

    result: Any
    question: str = ""


def cut_short(task: str, cause: BaseException, effects: tuple[str, ...], kept: PartialResult | None) -> Outcome:
    """The outcome of work that a stop or a cancel kept from finishing."""
    failure = failed(task, cause, str(cause), effects, kept)
    if effects:
        return failure
    if kept is None:
        return replace(failure, state="canceled")
    if kept.question:
        return replace(failure, state="input_required", reason=f"{cause}. {kept.question}")
    return replace(failure, state="completed")


def failed(
    task: str, error: BaseException, reason: str, effects: tuple[str, ...], kept: PartialResult | None
) -> Outcome:
    return Outcome(task, "failed", reason, effects, kept.result if kept else None, kept is not None, error)


def answered(asking: Outcome, keep: bool) -> Outcome:
    if keep:
        return replace(asking, state="completed", reason=f"{asking.error}. The client kept the partial result.")
    reason = f"{asking.error}. The client declined the partial result."
    return replace(asking, state="canceled", reason=reason, result=None, partial=False)


class Batch(NamedTuple):
    keys: list[int]
    dropped: int
    outcomes: list[dict[str, Any]]


class OutcomeQueue:
    """Outcomes that the server has not stored yet. When there is no room the oldest go, and that is reported."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: OrderedDict[int, str] = OrderedDict()
        self._keys = count()
        self._size = self._dropped = 0
        self._most = MOST_IN_AN_ACK - 1
        self.expected: set[object] = set()  # Tasks under way, whose outcomes a sign-off gives a moment to arrive.
        self._unnamed: dict[object, None] = {}

    def __len__(self) -> int:
        return len(self._texts) + bool(self._dropped)

    def add(self, outcome: Outcome) -> None:
        if (cut := outcome.interruption) and not cut.call and self._is_repeated((outcome.task, cut)):
            return
        reason = f"Partial result. {outcome.reason}" if outcome.partial else outcome.reason
        task, reason = masked_text(outcome.task, LONGEST_TEXT), masked_text(reason, LONGEST_TEXT)
        effects = [mask_secrets(effect) for effect in outcome.effects]
        told = {"task": task, "outcome": outcome.state, "reason": reason, "effects": effects}
        if cut:
            texts = {name: masked_text(getattr(cut, name), LONGEST_TEXT) for name in ("action", "within", "ref")}
            told |= {name: value for name, value in (cut._asdict() | texts).items() if value}
            told["task"] = task or texts["action"]
        text = json.dumps(told)
        with self._lock:
            self._texts[next(self._keys)] = text
            self._size += len(text)
            while self._size > LARGEST_BACKLOG:
                self._dropped += self._remove(next(iter(self._texts)))

    def batch(self) -> Batch:
        with self._lock:
            batch, room = Batch([], self._dropped, []), LARGEST_ACK
            for key, text in islice(self._texts.items(), self._most):
                if (room := room - len(text)) < 0:
                    break
                batch.keys.append(key)
                batch.outcomes.append(json.loads(text))
        if batch.dropped:
            reason = "They could not be delivered, and the worker had to drop them."
            batch.outcomes.append({"task": f"{batch.dropped} other tasks", "outcome": "unreported", "reason": reason})
        return batch

    def delivered(self, batch: Batch) -> None:
        with self._lock:
            # One that was dropped while on its way arrived after all.
            self._dropped -= batch.dropped + sum(not self._remove(key) for key in batch.keys)
            self._dropped = max(self._dropped, 0)

    def refused(self, batch: Batch) -> None:
        """Make later batches smaller, since a proxy may limit bodies, and drop an outcome that is refused alone."""
        with self._lock:
            self._most = max(len(batch.keys) // 4, 1)
            if len(batch.keys) == 1:
                self._dropped += self._remove(batch.keys[0])

    def _is_repeated(self, cut: object) -> bool:
        """A loop that is refused again and again must not cost an acknowledgement each time."""
        with self._lock:
            if cut in self._unnamed:
                return True
            self._unnamed[cut] = None
            if len(self._unnamed) > MOST_REMEMBERED:
                del self._unnamed[next(iter(self._unnamed))]
            return False

    def _remove(self, key: int) -> bool:
        text = self._texts.pop(key, "")
        self._size -= len(text)
        return bool(text)
