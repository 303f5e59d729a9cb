"""The ways to link a guard to the server: by background threads, with no thread, and while uWSGI loads the program."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from math import inf

from fleetcontrol.guard import _process
from fleetcontrol.guard._actions import report_unfinished
from fleetcontrol.guard._errors import OutOfContact
from fleetcontrol.guard._handoffs import follow_handoffs
from fleetcontrol.guard.admission import CATCH_UP_SECONDS, Admission, Label, log
from fleetcontrol.guard.connection import CallFailed, Connection
from fleetcontrol.guard.feed import Clock, Row, lease_clock
from fleetcontrol.guard.processes import pod_to_hand_down
from fleetcontrol.guard.session import Session
from fleetcontrol.guard.settings import Settings, checked_labels, child_environment

CLOSE_SECONDS = 5.0

RETRY_SECONDS = 1.0

READ_EVERY_SECONDS = 2.0


class ServerLink:
    """A guard's link to a real server, through a session's threads. A forked child gets a session of its own."""

    def __init__(self, settings: Settings, admission: Admission) -> None:
        self.admission = admission
        self.drain_seconds = settings.drain_seconds
        self._settings = settings
        self._session: Session | None = None
        self._parent_token = ""
        self._starting = threading.RLock()
        admission.prepare, admission.reread, admission.forked = self._start, self._reread, _process.notice_fork
        follow_handoffs()
        self._start()

    def child_env(self, worker_id: str, labels: dict[str, str]) -> dict[str, str]:
        labels = checked_labels(self._settings.labels | labels)
        epoch = self.admission.view.epoch
        if (row := self.row()) is None:
            raise OutOfContact(epoch, "this worker is not on the roster")
        try:
            # Tried once: with no instance to know it by, a retry could leave a row that no process ever takes up.
            with closing(Connection(self._settings.url)) as connection:
                child = connection.enrol(row.token, worker_id=worker_id, labels=labels)
        except CallFailed as failure:
            if failure.status in {400, 409, 422}:
                raise ValueError(f"Cannot enrol the child {worker_id!r}: {failure}") from None
            if failure.status == 401 and self._session:
                self._session.lose(row, failure)
            raise OutOfContact(epoch, str(failure)) from None
        if self._session:
            self._session.children.add(child)
        epoch = self.admission.view.epoch
        return pod_to_hand_down(
            child_environment(
                url=self._settings.url, token=child.token, worker_id=child.worker_id, epoch=epoch, labels=labels
            )
        )

    def child_ended(self, token: str, reason: str) -> bool:
        return self._session is not None and self._session.children.report(token, reason)

    def token(self) -> str:
        self.admission.notice_fork()
        return identity.token if self._session and (identity := self._session.saved.identity) else ""

    def row(self) -> Row | None:
        return self._session.enrolment.row if self._session else None

    def close(self) -> None:
        """Once admission is closed, wait for the sign-off, unless that must itself wait for work in flight."""
        with self._starting:
            session = self._session
        if session is None:
            _process.forget(self)
        elif self.admission.idle():
            session.ended.wait(CLOSE_SECONDS)

    def say_last_words(self) -> None:
        if self._session:
            self._session.say_last_words()

    def after_fork(self) -> None:
        # The child enrols when it first uses the guard. Most forks never do, and exit without signing off.
        self._starting = threading.RLock()
        self._settings = replace(self._settings, state_dir=None)
        if session := self._session:
            self._session = None
            self._parent_token = session.saved.identity.token if session.saved.identity else ""
            session.abandon()
        self.admission.after_fork()  # Last: other threads go ahead once it knows this process.

    def _reread(self) -> bool:
        """Read the feed now, and say whether that worked. It uses a new connection: the poller's may be dead."""
        if self._session is None or (row := self._session.enrolment.row) is None:
            return False
        poll = self.admission.begin_poll()
        url, apart = self._settings.url, self._settings.tells_actions_apart
        try:
            with closing(Connection(url, tells_actions_apart=apart)) as connection:
                answer = connection.feed(row, after=self.admission.view.epoch, wait=0, seconds=CATCH_UP_SECONDS)
        except CallFailed:
            return False
        if answer.epoch > self.admission.view.epoch:
            self.admission.receive(answer, poll)
        return answer.live

    def _start(self) -> None:
        self.admission.notice_fork()
        if self._session:
            return
        with self._starting:
            if self._session is None and not self.admission.closed:
                self.admission.expect_first_answer()
                # Set first, since gevent may run another caller while the threads start.
                self._session = Session(self._settings, self.admission, self._parent_token)
                _process.watch(self)
                self._session.start(on_end=partial(_process.forget, self))


class ThreadlessAdmission(Admission):
    """An admission with no thread behind it, which has the feed read whenever it is asked with a stale view."""

    def __init__(self, clock: Clock, max_age: float) -> None:
        super().__init__(clock)
        self.max_age = max_age
        self.after_leaving: Callable[[], None] = lambda: None

    def admits(self, label: Label) -> bool:
        self.prepare()
        return super().admits(label)

    def enter(self, label: Label) -> bool:
        self.prepare()
        return super().enter(label)

    def leave(self, label: Label, completed: bool) -> None:
        super().leave(label, completed)
        self.after_leaving()

    def raise_alarm(self, reason: str) -> None:
        super().raise_alarm(reason)
        self.after_leaving()

    def limit_sleep(self, seconds: float | None) -> float:
        self.prepare()
        return min(inf if seconds is None else seconds, RETRY_SECONDS)


class ThreadlessSession(Session):
    """A session whose caller does the reading, acknowledging and signing off."""

    def read(self) -> None:
        self._poller.riding = partial(self._reporter.riding, always=True)
        self._poller.read()

    def acknowledge(self) -> None:
        self._acknowledger.send()
        self._reporter.send_alarm()

    def _deliver(self) -> None:
        with self._admission.lock:
            self._acknowledger.flush()

    def end(self) -> None:
        report_unfinished(self._admission)
        self._acknowledger.flush()
        self._acknowledger.log_undelivered()
        self._reporter.flush()
        self.children.look_for_the_last_time()
        self.enrolment.sign_off(self._feed_connection)
        for connection in self._connections:
            connection.close()
        self._stop_logging()


class ThreadlessLink(ServerLink):
    """A link that calls the server from the caller's thread, under the admission's lock: a second could deadlock."""

    admission: ThreadlessAdmission
    _session: ThreadlessSession | None
    _pid = 0
    _next_reading = -inf

    def close(self) -> None:
        with self.admission.lock:
            if self._session and self.admission.idle() and self._pid == os.getpid():
                session, self._session = self._session, None
                session.end()
                _process.forget(self)

    def after_fork(self) -> None:
        _process.forget(self)

    def _start(self) -> None:
        self._pid = os.getpid()
        _process.watch(self, threadless=True)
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
            elif self._session and (self.admission.view.halted or self.admission.alarm):
                self._session.acknowledge()


def is_loading() -> bool:
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and hasattr(uwsgi, "worker_id") and uwsgi.worker_id() == uwsgi.mule_id() == 0


class _LoadingAdmission(ThreadlessAdmission):
    link: "LoadingLink"

    def enter(self, label: Label) -> bool:
        with self.link.on_the_roster():
            return Admission.enter(self, label)


class LoadingLink(ServerLink):
    """The link of a guard that is made while uWSGI loads the program. In each worker it is an ordinary link.

    uWSGI then forks in C, and a worker hangs if another thread wanted the interpreter at that moment. So the loading
    process starts no thread, and is on the roster only while it reads the feed or has work in flight.
    """

    def __init__(self, settings: Settings) -> None:
        admission = _LoadingAdmission(lease_clock, READ_EVERY_SECONDS)
        admission.link, admission.after_leaving = self, self._leave
        self._loader: int | None = os.getpid()
        self._loading_session: ThreadlessSession | None = None
        self._own_token = ""
        self._next_reading = inf
        super().__init__(settings, admission)
        self._next_reading = -inf
        _process.remember(self)

    @contextmanager
    def on_the_roster(self) -> Iterator[None]:
        if not self._is_loading():
            self._start()
            yield
            return
        with self.admission.lock:
            self._read()
            try:
                yield
            finally:
                self._leave()

    def row(self) -> Row | None:
        return self._loading_session.enrolment.row if self._loading_session and self._is_loading() else super().row()

    def _is_loading(self) -> bool:
        return self._loader == os.getpid() and is_loading()

    def _start(self) -> None:
        if self._is_loading():
            if self.admission.clock() >= self._next_reading:
                with self.on_the_roster():
                    return
            return
        if self._loader == os.getpid():  # With no master, it has become the first worker, and must read afresh.
            with self._starting:
                if self._loader:
                    self.admission.after_fork()
                    self._loader = None
        super()._start()

    def _read(self) -> None:
        self._next_reading = self.admission.clock() + READ_EVERY_SECONDS
        if self.admission.closed:
            return
        if self._loading_session is None:
            self._loading_session = ThreadlessSession(
                replace(self._settings, state_dir=None), self.admission, self._own_token
            )
        try:
            self._loading_session.read()
        except CallFailed as failure:
            self.admission.lose_contact(str(failure))

    def _leave(self) -> None:
        with self.admission.lock:
            if self._loading_session and self._is_loading() and self.admission.idle():
                session, self._loading_session = self._loading_session, None
                self._own_token = session.saved.identity.token if session.saved.identity else ""
                session.end()
