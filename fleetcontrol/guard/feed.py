"""The feed: reading its answers, any of which may be garbage, and the view and lease that they give a worker."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any, Literal, TypeGuard

from fleetcontrol.guard.masking import clean_text
from fleetcontrol.guard.narrowing import Actions
from fleetcontrol.guard.settings import is_token

Clock = Callable[[], float]

# The lease counts system sleep, so that a laptop does not wake with its lease intact.
if sys.platform == "linux":
    lease_clock: Clock = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    lease_clock: Clock = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    lease_clock: Clock = time.monotonic

RecordState = Literal["run", "pause", "stop"]
STRICTNESS: dict[RecordState, int] = {"run": 0, "pause": 1, "stop": 2}
LONGEST_LEASE = 10**9
LONGEST_REASON = 2000
MOST_PAUSES = 2000


class Unreadable(Exception):
    """An answer of the server's that is of no use at all."""


@dataclass(frozen=True)
class Pause:
    """A pause of some actions. Of an inherited one only the epoch is known, so it names them all."""

    epoch: int
    actions: Actions = field(default_factory=Actions)
    reason: str = field(default="", compare=False)
    of_every_worker: bool = field(default=True, compare=False)

    def is_among(self, pauses: "tuple[Pause, ...]") -> bool:
        return any(each.epoch == self.epoch for each in pauses) if self.actions.are_all else self in pauses


@dataclass(frozen=True)
class Answer:
    """One reading of the feed. It is `live` if it is whole and echoes the nonce of the request."""

    state: RecordState
    epoch: int
    reason: str = ""
    lease_seconds: float = 0
    live: bool = False
    forget_after_seconds: float = inf
    pauses: tuple[Pause, ...] = ()
    scope_state: RecordState | None = None  # The state without narrow halts, if that is looser.


@dataclass(frozen=True, eq=False)
class Row:
    """One enrolment. Rows compare by identity, so that a row taken up again is acknowledged again."""

    worker_id: str
    scope: str
    token: str = field(repr=False)
    seq: int = 0
    id: int = 0
    # The process of each earlier row of its name on its host, by the row's id.
    predecessors: dict[int, str] = field(default_factory=dict, repr=False)
    continues: bool = False  # The server has marked it as going on while out of contact.


def is_count(value: object) -> TypeGuard[int]:
    """Whether this is a whole number in the range that a server gives and takes."""
    return type(value) is int and 0 <= value < 2**53


def is_state(value: object) -> TypeGuard[RecordState]:
    return isinstance(value, str) and value in STRICTNESS


def read_feed(body: dict[str, Any], *, echoed: bool, scope: str, tells_actions_apart: bool = False) -> Answer:
    state, epoch, lease, listed = (body.get(name) for name in ("state", "stop_epoch", "lease_seconds", "records"))
    if not is_state(state) or not is_count(epoch):
        raise Unreadable("the feed's answer has no valid state and stop_epoch")
    if not echoed and body.get("scope") != scope:
        raise Unreadable("the feed's answer was meant for another worker; is a proxy caching it?")
    records = [record for record in listed if _is_record(record)] if isinstance(listed, list) else []
    whole = records == listed
    pauses, records = split_records(records) if tells_actions_apart else ((), records)
    state = _strictest(state, *(record["state"] for record in records))
    lease, forget = _seconds(lease), _seconds(body.get("forget_after_seconds")) or inf
    # A damaged answer can still carry a halt, and that much of it is obeyed.
    live = echoed and lease > 0 and whole
    return Answer(state, epoch, _reason(records, state), lease, live, forget, pauses, _scope_state(records, state))


def split_records(records: list[dict[str, Any]]) -> tuple[tuple[Pause, ...], list[dict[str, Any]]]:
    """The pauses of some actions, and the other records. One whose `only` cannot be read names every action."""
    pauses, others = [], []
    for record in records:
        actions = Actions.read(record.get("only"))
        if record["state"] == "pause" and actions and not actions.are_all:
            pauses.append(Pause(record["stop_epoch"], actions, _reason([record], "pause"), not _picks_workers(record)))
        else:
            others.append(record)
    return tuple(pauses), others


def read_row(body: dict[str, Any]) -> Row:
    worker_id, scope, token, seq = body.get("worker_id"), body.get("scope"), body.get("token"), body.get("seq", 0)
    if not (isinstance(worker_id, str) and isinstance(scope, str) and is_token(token) and is_count(seq)):
        raise Unreadable("the answer to enrolling has no valid worker_id, scope, token and seq")
    number, continues = given if is_count(given := body.get("id")) else 0, body.get("out_of_contact") == "continue"
    return Row(worker_id, scope, str(token), seq, number, processes_in(body, "predecessors"), continues)


def processes_in(body: dict[str, Any], name: str) -> dict[int, str]:
    listed = body.get(name)
    rows = (each for each in listed if isinstance(each, dict)) if isinstance(listed, list) else ()
    return {
        each["id"]: each["process"] for each in rows if is_count(each.get("id")) and type(each.get("process")) is str
    }


def _seconds(value: object) -> float:
    return value if isinstance(value, int | float) and value is not True and 0 < value <= LONGEST_LEASE else 0


def _is_record(record: object) -> bool:
    return isinstance(record, dict) and is_state(record.get("state")) and is_count(record.get("stop_epoch"))


def _strictest(*states: RecordState) -> RecordState:
    return max(states, key=STRICTNESS.__getitem__)


def _picks_workers(record: dict[str, Any]) -> bool:
    only = record["only"] if Actions.read(record.get("only")) else {}
    return bool(only.get("workers") or only.get("labels") or record.get("spare_percent"))


def _scope_state(records: list[dict[str, Any]], state: RecordState) -> RecordState | None:
    def is_narrow(record: dict[str, Any]) -> bool:
        return _picks_workers(record) or (Actions.read(record.get("only")) or Actions()) != Actions()

    scope_state = _strictest("run", *(record["state"] for record in records if not is_narrow(record)))
    return scope_state if scope_state != state and any(record["state"] == state for record in records) else None


def _reason(records: list[dict[str, Any]], state: RecordState) -> str:
    deciding = [record for record in records if record["state"] == state]
    reason = max(deciding, key=lambda record: record["stop_epoch"]).get("reason") if deciding else ""
    return clean_text(reason, LONGEST_REASON) if isinstance(reason, str) else ""


@dataclass(frozen=True)
class View:
    """What a worker believes of its state, epoch and lease. It has no clock, no lock and no I/O."""

    state: RecordState = "run"
    reason: str = ""
    epoch: int = 0  # The highest known. Nothing below it is trusted.
    state_epoch: int = 0  # That of the answer which set `state`. Only a higher one loosens it.
    ack_epoch: int = 0  # The one to acknowledge. Below `epoch` only after an answer that went backwards.
    heard: bool = False  # Whether this process read it, and did not just inherit it.
    lease_ends: float = -inf
    forgotten_at: float = field(default=inf, compare=False)  # When the server may drop a silent worker from the roster.
    pauses: tuple[Pause, ...] = ()
    scope_state: RecordState | None = None  # As in `Answer`.
    may_be_narrow: bool = False  # Its pause was inherited from a guard that could not tell.

    @property
    def halted(self) -> bool:
        """Whether a halt names any action at all."""
        return self.state != "run" or bool(self.pauses)

    def pause_of(self, kind: str, tool: str, effect: bool) -> Pause | None:
        """The latest of `pauses` that names this action."""
        naming = [pause for pause in self.pauses if pause.actions.may_include(kind, tool, effect)]
        return max(naming, key=lambda pause: pause.epoch) if naming else None

    def halts(self, kind: str, tool: str, effect: bool) -> bool:
        return self.state != "run" or self.pause_of(kind, tool, effect) is not None

    def why_untrusted(self, answer: Answer) -> str:
        """Why this answer may neither loosen nor renew the lease, or nothing if it may."""
        if not answer.live:
            return "the feed's answer is damaged or does not echo the nonce; is a proxy caching it?"
        if answer.epoch < self.epoch:
            return f"the server is at epoch {answer.epoch}, behind this worker's {self.epoch}; was a backup restored?"
        if answer.epoch > self.state_epoch:
            return ""
        if STRICTNESS[answer.state] < STRICTNESS[self.state] and not (self.may_be_narrow and answer.pauses):
            return f"the server says {answer.state} at epoch {answer.epoch}, which was a {self.state}"
        if answer.state == "run" and not all(pause.is_among(answer.pauses) for pause in self.pauses):
            return f"the server leaves out a pause that was in force at epoch {answer.epoch}"
        return ""

    def after(self, answer: Answer, sent_at: float) -> "View":
        """The view after an answer to a poll that was sent at `sent_at`. An untrusted answer can only tighten it."""
        if self.why_untrusted(answer):
            return self._tightened(answer)
        epoch, silence = answer.epoch, max(answer.forget_after_seconds, answer.lease_seconds)
        forgotten_at = self.forgotten_at if sent_at == -inf else sent_at + silence
        lease_ends = sent_at + answer.lease_seconds
        view = View(answer.state, answer.reason, epoch, epoch, epoch, True, lease_ends, forgotten_at)
        return replace(view, pauses=answer.pauses, scope_state=answer.scope_state)

    def at_least(self, earlier: "View") -> "View":
        """Take over what a parent, or an earlier run of this worker, knew."""
        return self if earlier.epoch <= self.epoch else _handed_down(earlier)

    def _tightened(self, answer: Answer) -> "View":
        added = tuple(pause for pause in answer.pauses if pause not in self.pauses)
        if answer.state == "run" and not added:
            return self
        state_epoch = max(self.state_epoch, answer.epoch) if self.halted else answer.epoch
        view = replace(self, epoch=max(self.epoch, answer.epoch), pauses=(*self.pauses, *added))
        if len(view.pauses) > MOST_PAUSES:  # Garbage must not pile up, and a plain pause names all that they do.
            view = replace(view, state=_strictest(view.state, "pause"), pauses=())
        if answer.state == "run":
            # What a damaged answer lacks may be another pause, so it earns no acknowledgement.
            ack_epoch = answer.epoch if answer.live else self.ack_epoch
            return replace(view, state_epoch=state_epoch, ack_epoch=ack_epoch, heard=self.heard or self.state == "run")
        # A restored server refuses epochs that it never published, but is owed an answer to its own halt.
        ack_epoch = answer.epoch if answer.live or self.state == "run" else max(self.ack_epoch, answer.epoch)
        scope_state = _strictest(self.scope_state or self.state, answer.scope_state or answer.state)
        view = replace(view, ack_epoch=ack_epoch, heard=True, scope_state=scope_state, may_be_narrow=False)
        if STRICTNESS[answer.state] < STRICTNESS[self.state]:
            return view
        return replace(view, state=answer.state, reason=answer.reason, state_epoch=state_epoch)


def _handed_down(earlier: View) -> View:
    """What of a view binds another process. A narrow halt may not reach that one, with no new epoch to say so."""
    pauses = tuple(Pause(pause.epoch) for pause in earlier.pauses if pause.of_every_worker)
    view = View(earlier.scope_state or earlier.state, epoch=earlier.epoch, state_epoch=earlier.state_epoch)
    return replace(view, pauses=pauses, may_be_narrow=earlier.may_be_narrow)
