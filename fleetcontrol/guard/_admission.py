"""The one place that admits an action. It reads memory and the clock, and nothing else."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import NamedTuple

from fleetcontrol.guard._answers import Answer
from fleetcontrol.guard._changes import Changes, Status
from fleetcontrol.guard._clock import Clock
from fleetcontrol.guard._errors import Halted, OutOfContact, Paused, Stopped
from fleetcontrol.guard._kinds import known_kind
from fleetcontrol.guard._peers import Peers
from fleetcontrol.guard._unreported import Unreported
from fleetcontrol.guard._view import View

FIRST_ANSWER_SECONDS = 5.0
CLOSED = "this guard is closed"
FORGOTTEN = "out of contact for so long that the server may have forgotten this worker"
REFUSALS: dict[str, type[Halted]] = {"pause": Paused, "stop": Stopped, "out_of_contact": OutOfContact}

Label = tuple[str, str]  # An action's kind and description.


class Question(NamedTuple):
    """Taken before a request is sent, and handed back with its answer."""

    sent_at: float
    contact: int


class Admission:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.view = View()
        self.closed = False
        self.prepare: Callable[[], None] = lambda: None  # Called before any wait: a forked child connects here.
        self.reread: Callable[[], bool] = lambda: False  # Reads the feed now, and says whether it could.
        self.forked: Callable[[], None] = lambda: None  # Called if this is no longer the process that it was.
        self._pid = os.getpid()
        self._start_afresh()
        self.changes = Changes(self.status)

    def _start_afresh(self) -> None:
        # Re-entrant, because a signal handler may close the guard while its thread is in here.
        self.lock = threading.RLock()
        self._open_until = -inf
        self._in_flight: dict[Label, int] = {}
        self._contact = 0
        self._first_answer_due = self._exit_due = -inf
        self.peers = Peers(lambda: self.view.epoch, lambda: self.reread())
        self.unreported = Unreported()
        self.kinds: frozenset[str] = frozenset()
        self.last_completed: Label | None = None
        self.last_stop: View | None = None
        self._given_up: View | None = None
        self.trouble = "the server has not answered yet"

    def after_fork(self) -> None:
        self.view = View().at_least(self.view)
        self._start_afresh()
        self.changes.reset()
        self._pid = os.getpid()

    def notice_fork(self) -> None:
        """A server that forks in C, as uWSGI does, runs none of Python's hooks."""
        if self._pid != os.getpid():
            self.forked()

    # Admitting. These three are on every action's path.

    def admits(self, kind: str) -> bool:
        self.notice_fork()
        if kind not in self.kinds:
            self._note(kind)
        return self.clock() < self._open_until

    def enter(self, label: Label) -> bool:
        self.notice_fork()
        if label[0] not in self.kinds:
            self._note(label[0])
        with self.lock:
            count = self._in_flight.get(label, 0)
            if self.clock() < self._open_until:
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
                del self._in_flight[label]
            if completed:
                self.last_completed = label
            drained = self._open_until == -inf and not self._in_flight
        if drained:
            self.changes.wake()

    def hold(self, label: Label) -> None:
        """Count more work in flight whatever the state, for what an admitted action has set going."""
        with self.lock:
            self._in_flight[label] = self._in_flight.get(label, 0) + 1
        if self._open_until == -inf:
            self.changes.wake()  # To take back a claim.

    def _note(self, kind: str) -> None:
        if (kind := known_kind(kind)) not in self.kinds:
            with self.lock:
                self.kinds |= {kind}
            self.changes.wake()

    # Looking.

    def status(self) -> Status:
        view = self.view
        if view.heard and view.state != "run":
            return Status(view.state, view.epoch, view.reason)
        if not self.closed and self.clock() < view.lease_ends:
            return Status("run", view.epoch, view.reason)
        return Status("out_of_contact", view.epoch, CLOSED if self.closed else self.trouble)

    def refusal(self) -> Halted | None:
        state, epoch, reason = self.status()
        return None if state == "run" else REFUSALS[state](epoch, reason)

    def cancelling(self) -> bool:
        """Whether work in flight is to be cancelled: in a stop, or after too long out of contact."""
        return self.status().state == "stop" or self._given_up is not None

    def snapshot(self) -> tuple[View, list[Label]]:
        """The view and what is in flight, at one instant."""
        with self.lock:
            return self.view, list(self._in_flight)

    def idle(self) -> bool:
        return not self.snapshot()[1]

    def patience(self) -> float:
        """For how long a caller should wait and not be refused: until the first answer, or the process's end."""
        due = self._exit_due if self.closed or self.view.heard else self._first_answer_due
        return max(due - time.monotonic(), 0)

    def nap(self, seconds: float | None) -> float | None:
        """How much of a wait to sleep through. All of it, where a thread follows the feed and wakes the waiter."""
        return seconds

    # Changing.

    def expect_first_answer(self) -> None:
        self._first_answer_due = time.monotonic() + FIRST_ANSWER_SECONDS

    def inherit(self, earlier: View) -> None:
        self._change(lambda view: view.at_least(earlier))

    def ask(self) -> Question:
        return Question(self.clock(), self._contact)

    def hear(self, answer: Answer, question: Question) -> None:
        def heard(view: View) -> View:
            # An answer that a 401 overtook must not restore the lease that the 401 ended.
            return view.after(answer, question.sent_at if question.contact == self._contact else -inf)

        self._change(heard)

    def lose_contact(self, trouble: str) -> None:
        def lost(view: View) -> View:
            self._contact += 1
            self.trouble = trouble
            return replace(view, lease_ends=-inf)

        self._change(lost)

    def notice_silence(self) -> bool:
        """Treat work in flight as under a stop once the server may have forgotten this worker. True as that begins."""
        with self.lock:
            if self.clock() < self.view.forgotten_at or self.cancelling():
                return False
            self.last_stop = self._given_up = replace(self.view, state="stop", reason=FORGOTTEN)
        self.changes.wake()
        self.changes.announce(again=True)
        return True

    def close(self, exiting_within: float = 0) -> None:
        self.notice_fork()
        with self.lock:
            self._exit_due = max(self._exit_due, time.monotonic() + exiting_within)
            self._open_until = -inf
            self.closed = True
        self.changes.wake()

    def _change(self, change: Callable[[View], View]) -> None:
        with self.lock:
            before, was_open = self.view, self.clock() < self._open_until
            self.view = view = change(before)
            self._open_until = view.lease_ends if view.state == "run" and not self.closed else -inf
            if self._given_up and self.clock() < view.forgotten_at:
                self._given_up = None
            if view.heard and view.state == "stop" and not (before.heard and before.state == "stop"):
                self.last_stop = view
        if not was_open or replace(before, lease_ends=view.lease_ends) != view:
            self.changes.wake()
        self.changes.announce()
