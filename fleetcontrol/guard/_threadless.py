"""Following the feed with no thread: whoever uses the guard does the calling."""

import os
from collections.abc import Callable
from math import inf

from fleetcontrol.guard._admission import Admission, Label
from fleetcontrol.guard._changes import log
from fleetcontrol.guard._clock import Clock
from fleetcontrol.guard._link import ServerLink
from fleetcontrol.guard._session import Session
from fleetcontrol.guard._wire import CallFailed

RETRY_SECONDS = 1.0


class ThreadlessAdmission(Admission):
    """Its `prepare` reads the feed if the view is stale."""

    def __init__(self, clock: Clock, max_age: float) -> None:
        super().__init__(clock)
        self.max_age = max_age
        self.after_leaving: Callable[[], None] = lambda: None

    def admits(self, kind: str) -> bool:
        self.prepare()
        return super().admits(kind)

    def enter(self, label: Label) -> bool:
        self.prepare()
        return super().enter(label)

    def leave(self, label: Label, completed: bool) -> None:
        super().leave(label, completed)
        self.after_leaving()

    def nap(self, seconds: float | None) -> float:
        self.prepare()
        return min(inf if seconds is None else seconds, RETRY_SECONDS)


class ThreadlessSession(Session):
    def read(self) -> None:
        self._poller.read()

    def acknowledge(self) -> None:
        self._acknowledger.send()

    def end(self) -> None:
        self._acknowledger.flush()
        self._acknowledger.log_undelivered()
        self.enrolment.sign_off(self._feed_wire)
        for wire in (self._feed_wire, self._ack_wire, self._last_wire):
            wire.close()
        self._stop_logging()


class ThreadlessLink(ServerLink):
    """Calls are made under the admission's lock. A task holds that while it asks, so a second lock could deadlock."""

    admission: ThreadlessAdmission
    _session: ThreadlessSession | None
    _pid = 0
    _next_reading = -inf

    def close(self) -> None:
        with self.admission.lock:
            if self._session and self.admission.idle() and self._pid == os.getpid():
                session, self._session = self._session, None
                session.end()

    def _start(self) -> None:
        self._pid = os.getpid()
        self.admission.forked = lambda: None  # A child gets no row, and `_refresh` closes its guard.
        self._session = ThreadlessSession(self._settings, self.admission)
        self.admission.prepare, self.admission.after_leaving = self._refresh, self._tell

    def _refresh(self) -> None:
        admission = self.admission
        if self._pid != os.getpid():  # The row and the connections are the parent's.
            admission.close()
        with admission.lock:
            if self._session and not admission.closed and admission.clock() >= self._next_reading:
                self._next_reading = admission.clock() + RETRY_SECONDS  # A listener may look at the guard meanwhile.
                self._read(self._session)

    def _read(self, session: ThreadlessSession) -> None:
        admission, asked = self.admission, self.admission.clock()
        try:
            try:
                session.read()
            except CallFailed:  # The server may have forgotten this row, or its connection, while the job slept.
                if not admission.view.heard or admission.clock() - asked > RETRY_SECONDS:
                    raise
                session.read()
        except CallFailed as failure:
            log.warning("Cannot read the feed: %s", failure)
            admission.trouble = str(failure)
            admission.changes.announce()
            session.notice_silence()
            self._next_reading = admission.clock() + RETRY_SECONDS
        else:
            session.acknowledge()
            self._next_reading = min(asked + admission.max_age, (asked + admission.view.lease_ends) / 2)

    def _tell(self) -> None:
        with self.admission.lock:
            if self.admission.closed:
                self.close()
            elif self._session and self.admission.view.state != "run":
                self._session.acknowledge()
