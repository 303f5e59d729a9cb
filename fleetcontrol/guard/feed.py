"""The feed: reading its answers, any of which may be garbage, and the view and lease that they give a worker."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any, Literal, TypeGuard

from fleetcontrol.guard.masking import clean_text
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


class Unreadable(Exception):
    """An answer of the server's that is of no use at all."""


@dataclass(frozen=True)
class Answer:
    """One reading of the feed. It is `live` if it is whole and echoes the nonce of the request."""

    state: RecordState
    epoch: int
    reason: str = ""
    lease_seconds: float = 0
    live: bool = False
    forget_after_seconds: float = inf


@dataclass(frozen=True, eq=False)
class Row:
    """One enrolment. Rows compare by identity, so that a row taken up again is acknowledged again."""

    worker_id: str
    scope: str
    token: str = field(repr=False)
    seq: int = 0


def is_count(value: object) -> TypeGuard[int]:
    """Whether this is a whole number in the range that a server gives and takes."""
    return type(value) is int and 0 <= value < 2**53


def is_state(value: object) -> TypeGuard[RecordState]:
    return isinstance(value, str) and value in STRICTNESS


def read_feed(body: dict[str, Any], *, echoed: bool, scope: str) -> Answer:
    state, epoch, lease, listed = (body.get(name) for name in ("state", "stop_epoch", "lease_seconds", "records"))
    if not is_state(state) or not is_count(epoch):
        raise Unreadable("the feed's answer has no valid state and stop_epoch")
    if not echoed and body.get("scope") != scope:
        raise Unreadable("the feed's answer was meant for another worker; is a proxy caching it?")
    records = [record for record in listed if _is_record(record)] if isinstance(listed, list) else []
    state = max([state, *(record["state"] for record in records)], key=STRICTNESS.__getitem__)
    lease, forget = _seconds(lease), _seconds(body.get("forget_after_seconds")) or inf
    # A damaged answer can still carry a halt, and that much of it is obeyed.
    return Answer(state, epoch, _reason(records, state), lease, echoed and lease > 0 and records == listed, forget)


def read_row(body: dict[str, Any]) -> Row:
    worker_id, scope, token, seq = body.get("worker_id"), body.get("scope"), body.get("token"), body.get("seq", 0)
    if not (isinstance(worker_id, str) and isinstance(scope, str) and is_token(token) and is_count(seq)):
        raise Unreadable("the answer to enrolling has no valid worker_id, scope, token and seq")
    return Row(worker_id, scope, str(token), seq)


def _seconds(value: object) -> float:
    return value if isinstance(value, int | float) and value is not True and 0 < value <= LONGEST_LEASE else 0


def _is_record(record: object) -> bool:
    return isinstance(record, dict) and is_state(record.get("state")) and is_count(record.get("stop_epoch"))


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

    def why_untrusted(self, answer: Answer) -> str:
        """Why this answer may neither loosen nor renew the lease, or nothing if it may."""
        if not answer.live:
            return "the feed's answer is damaged or does not echo the nonce; is a proxy caching it?"
        if answer.epoch < self.epoch:
            return f"the server is at epoch {answer.epoch}, behind this worker's {self.epoch}; was a backup restored?"
        if STRICTNESS[answer.state] < STRICTNESS[self.state] and answer.epoch <= self.state_epoch:
            return f"the server says {answer.state} at epoch {answer.epoch}, which was a {self.state}"
        return ""

    def after(self, answer: Answer, sent_at: float) -> "View":
        """The view after an answer to a poll that was sent at `sent_at`. An untrusted answer can only tighten it."""
        if self.why_untrusted(answer):
            return self._tightened(answer)
        epoch, silence = answer.epoch, max(answer.forget_after_seconds, answer.lease_seconds)
        forgotten_at = self.forgotten_at if sent_at == -inf else sent_at + silence
        return View(
            answer.state, answer.reason, epoch, epoch, epoch, True, sent_at + answer.lease_seconds, forgotten_at
        )

    def at_least(self, earlier: "View") -> "View":
        """Take over what a parent, or an earlier run of this worker, knew."""
        if earlier.epoch <= self.epoch:
            return self
        return View(earlier.state, epoch=earlier.epoch, state_epoch=earlier.state_epoch)

    def _tightened(self, answer: Answer) -> "View":
        if answer.state == "run":
            return self
        # A restored server refuses epochs that it never published, but is owed an answer to its own halt.
        ack_epoch = answer.epoch if answer.live or self.state == "run" else max(self.ack_epoch, answer.epoch)
        view = replace(self, epoch=max(self.epoch, answer.epoch), ack_epoch=ack_epoch, heard=True)
        if STRICTNESS[answer.state] < STRICTNESS[self.state]:
            return view
        state_epoch = answer.epoch if self.state == "run" else max(self.state_epoch, answer.epoch)
        return replace(view, state=answer.state, reason=answer.reason, state_epoch=state_epoch)
