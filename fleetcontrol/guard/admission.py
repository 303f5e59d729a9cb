"""The one place that admits an action and counts it as in flight. It reads memory and the clock, and nothing else."""

import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Literal, NamedTuple
from weakref import WeakSet

from fleetcontrol.guard._errors import Halted, OutOfContact, Paused, Stopped
from fleetcontrol.guard.counting import ACTIONS, Meter
from fleetcontrol.guard.feed import Answer, Clock, View
from fleetcontrol.guard.masking import mask_secrets, masked_text
from fleetcontrol.guard.narrowing import ANY_TOOL, ANYTHING, KINDS, MOST_TOOLS
from fleetcontrol.guard.outcomes import OutcomeQueue

if TYPE_CHECKING:
    from fleetcontrol.guard._actions import Progress

FIRST_ANSWER_SECONDS = 5.0
# By then a first attempt to enrol and read the feed has succeeded or timed out.
FIRST_ATTEMPT_SECONDS = 25.0
CLOSED = "this guard is closed"
FORGOTTEN = "out of contact for so long that the server may have forgotten this worker"
REMEMBERED = "the last that it heard from the server was not that it may go on"
REFUSALS: dict[str, type[Halted]] = {"pause": Paused, "stop": Stopped, "out_of_contact": OutOfContact}

LONGEST_DESCRIPTION = 500
MOST_FAILURES = 1000
CATCH_UP_SECONDS = 2.0
CATCH_UP_GAP_SECONDS = 0.2
# A wake-up does not reach gevent if it comes from a thread that was started before the monkey patching.
LONGEST_SLEEP = 1.0

# An action's kind, its description, the tool that it calls or "", and whether it may have a side effect.
Label = tuple[str, str, str, bool]
UNKNOWN: Label = ("write", "", ANYTHING, True)  # What every pause names.
_NOT_TOOLS = frozenset({"", ANY_TOOL, ANYTHING})
State = Literal["run", "pause", "stop", "out_of_contact"]


def _mask_failure(record: logging.LogRecord) -> bool:
    """Mask the secrets in a logged exception, which may quote a URL that the program called."""
    if record.exc_info:
        record.msg, record.args = mask_secrets(record.getMessage()), ()
        trace = logging.Formatter().formatException(record.exc_info)
        if (masked := mask_secrets(trace)) != trace:
            record.exc_info, record.exc_text = None, masked
    return True


log = logging.getLogger("fleetcontrol.guard")
log.addFilter(_mask_failure)


def known_kind(kind: object) -> str:
    if isinstance(kind, str) and (cleaned := kind.strip().lower()) in KINDS:
        return cleaned
    raise ValueError(f"{kind!r} is not a kind of action. Use one of: {', '.join(KINDS)}.")


def label_of(kind: str, description: object, tool: str | None, effect: bool) -> Label:
    return (kind if kind in KINDS else known_kind(kind), str(description), str(tool).strip() if tool else "", effect)


def describe(label: Label | None) -> str:
    return masked_text(": ".join(filter(None, label[:2] if label else ())), LONGEST_DESCRIPTION)


def halts(view: View, label: Label) -> bool:
    return view.halts(label[0], label[2], label[3])


class Status(NamedTuple):
    state: State
    epoch: int
    reason: str


class Alarm:
    """A worker's own pause. It lasts until a halt from the server has taken its place, which an owner can resume."""

    def __init__(self, reason: str) -> None:
        self.reason, self.id = reason, os.urandom(12).hex()
        self.is_told = self.has_failed = False
        self.epoch: int | None = None  # That of its record, if the server published one.

    def is_replaced_by(self, view: View) -> bool:
        if not (self.is_told and view.heard):
            return False
        return view.state != "run" if self.epoch is None else view.state_epoch >= self.epoch


class PendingPoll(NamedTuple):
    """When a poll was sent, and in which spell of contact. It is handed back with the answer."""

    sent_at: float
    contact: int


class Admission:
    """A guard's view of the feed and its count of work in flight, which change under one lock."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.view = View()
        self.closed = False
        self.prepare: Callable[[], None] = lambda: None  # Called before any wait: a forked child connects here.
        self.reread: Callable[[], bool] = lambda: False  # Reads the feed now, and says whether it could.
        self.forked: Callable[[], None] = lambda: None  # Called if this is no longer the process that it was.
        self._pid = os.getpid()
        self._asks_to_continue = False
        self._why_it_holds = ""  # Out of contact, although it asks to continue.
        self._start_afresh()
        self.changes = Changes(self.status)

    def _start_afresh(self) -> None:
        # Re-entrant, because a signal handler may close the guard while its thread is in here.
        self.lock = threading.RLock()
        self._open_until = -inf  # For every action.
        self._partly_open_until = -inf  # For those that no pause names.
        self.narrow_refusals = 0  # Since a caller of `wait_until_running` last rested.
        self._in_flight: dict[Label, int] = {}
        self._in_flight_since: dict[Label, float] = {}
        self.unfinished: WeakSet[Progress] = WeakSet()
        # Those whose last attempt raised, and so may have had its effect whatever becomes of a retry.
        self.failed: dict[Label, None] = {}
        self.is_dying = False  # It has named all the work that its end will cut short.
        self.end_seen = ""  # How the program that it answers for ended, to be said in place of signing off.
        self._contact = 0
        self._continues = False  # It needs no lease. Never before it has tried the server, which may have a halt.
        self._first_asked = self._first_answer_due = self._exit_due = -inf
        self.peers = PeerEpochs(lambda: self.view.epoch, lambda: self.reread())
        self.unreported = OutcomeQueue()
        self.meter = Meter(self.clock)
        self.alarm: Alarm | None = None
        self.kinds: frozenset[str] = frozenset()
        self._tools = _NOT_TOOLS
        self.last_completed: Label | None = None
        self.last_stop: View | None = None
        self._assumed_stop: View | None = None
        self.trouble = "the server has not answered yet"

    def after_fork(self) -> None:
        if self.view.halted or self.alarm:
            self._why_it_holds = self._why_it_holds or REMEMBERED
        self.view = View().at_least(self.view)
        self._start_afresh()
        self.changes.reset()
        self._pid = os.getpid()

    def notice_fork(self) -> None:
        """Start afresh if this is a forked child. A fork in C, as uWSGI's, runs none of Python's hooks."""
        if self._pid != os.getpid():
            self.forked()

    # Admitting. These three are on every action's path.

    def admits(self, label: Label) -> bool:
        self.notice_fork()
        if label[0] not in self.kinds or label[2] not in self._tools:
            self._note(label)
        return self.clock() < self._open_until or self._is_spared(label)

    def enter(self, label: Label) -> bool:
        self.notice_fork()
        if label[0] not in self.kinds or label[2] not in self._tools:
            self._note(label)
        with self.lock:
            count, now = self._in_flight.get(label, 0), self.clock()
            if now < self._open_until or self._is_spared(label):
                self._in_flight_since.setdefault(label, now)
                self._in_flight[label] = count + 1
                return True
        return False

    def leave(self, label: Label, completed: bool) -> None:
        with self.lock:
            # There is no count in a child that was forked inside the action.
            count = self._in_flight.get(label, 0)
            if count > 1:
                self._in_flight[label] = count - 1
            elif count:
                del self._in_flight[label], self._in_flight_since[label]
            if completed:
                self.last_completed = label
            drained = self._open_until == -inf and count < 2 and self._is_awaited(label)
        if drained:
            self.changes.wake()

    def retain(self, label: Label) -> None:
        """Count more work in flight whatever the state, for what an admitted action has set going."""
        with self.lock:
            self._in_flight_since.setdefault(label, self.clock())
            self._in_flight[label] = self._in_flight.get(label, 0) + 1
        if self._open_until == -inf and (self._partly_open_until == -inf or halts(self.view, label)):
            self.changes.wake()  # To take back a claim.

    def count(self, label: Label, hashed_arguments: str) -> None:
        """Count an admitted action, for tripwires."""
        self.meter.add(ACTIONS[label[0]])
        if hashed_arguments and label[2] not in _NOT_TOOLS:
            self.meter.add_call(label[2], hashed_arguments)

    def note_attempt(self, label: Label, *, failed: bool) -> None:
        with self.lock:
            self.failed.pop(label, None)
            if failed and label[3]:
                self.failed[label] = None
            if len(self.failed) > MOST_FAILURES:
                del self.failed[next(iter(self.failed))]

    def note_tools(self, names: Iterable[str]) -> None:
        """Have the server told that this worker has these tools, as far as there is room."""
        for name in names:
            if name not in self._tools and len(self._tools) < MOST_TOOLS + len(_NOT_TOOLS):
                with self.lock:
                    self._tools |= {name}
                self.changes.wake()

    def _note(self, label: Label) -> None:
        self.note_tools([label[2]])
        if (kind := known_kind(label[0])) not in self.kinds:
            with self.lock:
                self.kinds |= {kind}
            self.changes.wake()

    def _is_spared(self, label: Label) -> bool:
        with self.lock:
            return self.clock() < self._partly_open_until and not halts(self.view, label)

    def _is_awaited(self, label: Label) -> bool:
        """Whether the end of this action may be what a claim to have stopped, or a sign-off, waits for."""
        return not self._in_flight if self._partly_open_until == -inf else halts(self.view, label)

    # Looking.

    @property
    def lease_ends(self) -> float:
        return self._lease_of(self.view)

    def _lease_of(self, view: View) -> float:
        return inf if self._continues and (view.heard or not view.halted) else view.lease_ends

    def status(self) -> Status:
        view = self.view
        if view.heard and view.state != "run":
            return Status(view.state, view.epoch, view.reason)
        if (alarm := self.alarm) and not self.closed:
            return Status("pause", view.epoch, f"this worker raised an alarm: {alarm.reason}")
        if not self.closed and self.clock() < self._lease_of(view):
            return Status("run", view.epoch, view.reason)
        holds = f"; it cannot continue, since {why}" if self._asks_to_continue and (why := self._why_it_holds) else ""
        return Status("out_of_contact", view.epoch, CLOSED if self.closed else self.trouble + holds)

    def refusal(self, label: Label = UNKNOWN) -> Halted | None:
        with self.lock:
            view, (state, epoch, reason) = self.view, self.status()
        if view.heard and view.state == "run" and (pause := view.pause_of(label[0], label[2], label[3])):
            return Paused(epoch, pause.reason)
        return None if state == "run" else REFUSALS[state](epoch, reason)

    @property
    def tools(self) -> frozenset[str]:
        return self._tools - _NOT_TOOLS

    def claim(self) -> tuple[View, bool]:
        """The view, and whether it has a halt and nothing that a halt names is in flight."""
        view, in_flight = self.snapshot()
        return view, view.halted and not any(halts(view, label) for label in in_flight)

    def cancelling(self) -> bool:
        """Whether work in flight is to be cancelled: in a stop, or after too long out of contact."""
        return self.status().state == "stop" or self._assumed_stop is not None

    def snapshot(self) -> tuple[View, list[Label]]:
        """The view and what is in flight, at one instant."""
        with self.lock:
            return self.view, list(self._in_flight)

    def awaited(self) -> dict[Label, float]:
        """The seconds that each action has been in flight, oldest first. In a halt, only those that it names."""
        with self.lock:
            view, now = self.view, self.clock()
            return {
                label: now - since
                for label, since in self._in_flight_since.items()
                if self.closed or not view.halted or halts(view, label)
            }

    def count_of(self, label: Label) -> int:
        return self._in_flight.get(label, 0)

    def idle(self) -> bool:
        return not self.snapshot()[1]

    def wait_before_refusing(self) -> float:
        """For how long a caller should wait and not be refused: until the first answer, or the process's end."""
        due = self._exit_due if self.closed or self._has_a_state() else self._first_answer_due
        return max(due - time.monotonic(), 0)

    def _has_a_state(self) -> bool:
        return bool(self.view.heard or self.alarm or self._continues)

    def limit_sleep(self, seconds: float | None) -> float | None:
        """How much of a wait to sleep through. All of it, where a thread follows the feed and wakes the waiter."""
        return seconds

    # Changing.

    def expect_first_answer(self) -> None:
        self._first_asked = time.monotonic()
        self._first_answer_due = self._first_asked + FIRST_ANSWER_SECONDS

    def ask_to_continue(self, why_not: str) -> None:
        """As a session starts. What an earlier one learned, before a fork, still counts."""
        if not self._asks_to_continue:
            self._asks_to_continue, self._why_it_holds = True, why_not
        if not self._why_it_holds:
            self._first_answer_due += FIRST_ATTEMPT_SECONDS - FIRST_ANSWER_SECONDS

    def continue_if_it_may(self) -> bool:
        """Once no server has answered. Returns whether it needs no lease."""
        if self._asks_to_continue:
            self._set_why_it_holds(lambda: self._why_it_holds)
        return self._continues

    def allow_continuing(self, poll: PendingPoll) -> None:
        """After a trusted answer for a row that is marked, unless a 401 has overtaken it."""
        if self._asks_to_continue and not self._continues:
            self._set_why_it_holds(lambda: "" if poll.contact == self._contact else self._why_it_holds)

    def forbid_continuing(self, why: str) -> None:
        if self._asks_to_continue:
            self._set_why_it_holds(lambda: why)

    def _set_why_it_holds(self, why: Callable[[], str]) -> None:
        def decided(view: View) -> View:
            self._why_it_holds = why()
            self._continues = not self._why_it_holds
            # Actions wait no longer than those of any other guard.
            self._first_answer_due = min(self._first_answer_due, self._first_asked + FIRST_ANSWER_SECONDS)
            return view

        self._change(decided)

    def inherit(self, earlier: View) -> None:
        self._change(lambda view: view.at_least(earlier))

    def begin_poll(self) -> PendingPoll:
        return PendingPoll(self.clock(), self._contact)

    def receive(self, answer: Answer, poll: PendingPoll) -> None:
        def heard(view: View) -> View:
            # An answer that a 401 overtook must not restore the lease that the 401 ended.
            return view.after(answer, poll.sent_at if poll.contact == self._contact else -inf)

        self._change(heard)

    def lose_contact(self, trouble: str) -> None:
        def lost(view: View) -> View:
            self._contact += 1
            self.trouble = trouble
            return replace(view, lease_ends=-inf)

        self._change(lost)

    def raise_alarm(self, reason: str) -> None:
        self.notice_fork()
        with self.lock:
            self.alarm = self.alarm if self.alarm and not self.alarm.is_told else Alarm(reason)
            self._open_until = self._partly_open_until = -inf
        self.prepare()
        self._change(lambda view: view)

    def note_alarm_told(self, alarm: Alarm, epoch: int | None) -> None:
        with self.lock:
            alarm.is_told, alarm.epoch = True, epoch
        self._change(lambda view: view)

    def notice_silence(self) -> bool:
        """Treat work in flight as under a stop once the server may have forgotten this worker. True as that begins."""
        with self.lock:
            if self.clock() < self.view.forgotten_at or self._continues or self.cancelling():
                return False
            self.last_stop = self._assumed_stop = replace(self.view, state="stop", reason=FORGOTTEN)
        self.changes.wake()
        self.changes.announce(again=True)
        return True

    def close(self, exiting_within: float = 0) -> None:
        self.notice_fork()
        with self.lock:
            self._exit_due = max(self._exit_due, time.monotonic() + exiting_within)
            self._open_until = self._partly_open_until = -inf
            self.closed = True
        self.changes.wake()

    def _change(self, change: Callable[[View], View]) -> None:
        with self.lock:
            before, was_open = self.view, self.clock() < self._open_until
            self.view = view = change(before)
            if self.alarm and self.alarm.is_replaced_by(view):
                self.alarm = None
            runs_until = self._lease_of(view) if view.state == "run" and not (self.closed or self.alarm) else -inf
            self._open_until, self._partly_open_until = (-inf, runs_until) if view.pauses else (runs_until, -inf)
            if self._assumed_stop and self.clock() < view.forgotten_at:
                self._assumed_stop = None
            if view.heard and view.state == "stop" and not (before.heard and before.state == "stop"):
                self.last_stop = view
        if not was_open or replace(before, lease_ends=view.lease_ends) != view:
            self.changes.wake()
        self.changes.announce(again=view.heard and view.pauses != before.pauses)


class Wakeup:
    """Wakes one thread. Unlike an Event, it may be used by a signal handler that interrupted that thread."""

    def __init__(self) -> None:
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()  # Looked up now, since gevent replaces it.

    def wake(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, seconds: float | None) -> None:
        """Sleep until woken, for `seconds` at most. It may return early, so look again afterwards."""
        with suppress(queue.Empty):
            self._signals.get(timeout=LONGEST_SLEEP if seconds is None else min(max(seconds, 0), LONGEST_SLEEP))


class Changes:
    """Tells others that a guard has changed: wakers of anything at all, and listeners of each new state or epoch."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status
        self._listeners: dict[object, Callable[[Status], None]] = {}
        self.reset()

    def reset(self) -> None:
        self._wakers: dict[object, Callable[[], None]] = {}
        self._announcing = threading.RLock()
        self._announced = self._status()

    @contextmanager
    def waking(self, waker: Callable[[], None]) -> Iterator[None]:
        wakers, key = self._wakers, object()
        wakers[key] = waker
        try:
            yield
        finally:
            del wakers[key]

    def wake(self) -> None:
        for waker in self._wakers.copy().values():
            waker()

    def listen(self, listener: Callable[[Status], None]) -> Callable[[], object]:
        """Add a listener, which runs on a thread of the guard's and must not block. Returns the way to remove it."""
        key = object()
        self._listeners[key] = listener
        return lambda: self._listeners.pop(key, None)

    def announce(self, *, again: bool = False) -> None:
        with self._announcing:
            status = self._status()
            if (status.state, status.epoch) == (self._announced.state, self._announced.epoch) and not again:
                return
            self._announced = status
            for listener in self._listeners.copy().values():
                try:
                    listener(status)
                except Exception:
                    log.exception("A listener of the guard failed.")


class PeerEpochs:
    """Epochs that peers pass on. One can prompt a `reread` of the feed, but is never stored or sent."""

    def __init__(self, known: Callable[[], int], reread: Callable[[], bool]) -> None:
        self._known = known
        self._reread = reread
        self._lock = threading.Lock()
        self._read_at = -inf
        self._answered = False
        # A peer in another scope is ahead for good. Not just the highest, which a single peer could set out of reach.
        self._looked_into: deque[object] = deque(maxlen=64)

    def catch_up(self, epoch: object) -> None:
        heard_at = time.monotonic()
        if not self._is_news(epoch) or not self._lock.acquire(timeout=CATCH_UP_SECONDS):
            return
        try:
            if self._read_at < heard_at:
                time.sleep(max(self._read_at + CATCH_UP_GAP_SECONDS - time.monotonic(), 0))
                self._read_at = time.monotonic()
                self._answered = self._reread()
            if self._answered:
                self._looked_into.append(epoch)
        finally:
            self._lock.release()

    async def catch_up_async(self, epoch: object) -> None:
        import asyncio

        if self._is_news(epoch):
            await asyncio.wait(
                [asyncio.get_running_loop().run_in_executor(None, self.catch_up, epoch)], timeout=CATCH_UP_SECONDS
            )

    def _is_news(self, epoch: object) -> bool:
        # Protocol Buffers turn integers into floats.
        return isinstance(epoch, int | float) and epoch > self._known() and epoch not in self._looked_into
