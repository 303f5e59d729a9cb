"""A guard's link to a real server, which outlives a fork."""

import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

from fleetcontrol.guard import _process
from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._answers import Row
from fleetcontrol.guard._errors import OutOfContact
from fleetcontrol.guard._handoffs import follow_handoffs
from fleetcontrol.guard._peers import LONGEST_WAIT
from fleetcontrol.guard._session import Session
from fleetcontrol.guard._settings import Settings, child_environment
from fleetcontrol.guard._wire import CallFailed, Wire

CLOSE_SECONDS = 5.0


class ServerLink:
    def __init__(self, settings: Settings, admission: Admission) -> None:
        self.admission = admission
        self._settings = settings
        self._session: Session | None = None
        self._parent_token = ""
        self._starting = threading.RLock()
        admission.prepare, admission.reread, admission.forked = self._start, self._reread, _process.notice_fork
        follow_handoffs()
        self._start()

    def child_env(self, worker_id: str) -> dict[str, str]:
        epoch = self.admission.view.epoch
        if (row := self.row()) is None:
            raise OutOfContact(epoch, "this worker is not on the roster")
        try:
            # Tried once: with no instance to know it by, a retry could leave a row that no process ever takes up.
            with closing(Wire(self._settings.url)) as wire:
                child = wire.enrol(row.token, worker_id=worker_id)
        except CallFailed as failure:
            if failure.status in {400, 409, 422}:
                raise ValueError(f"Cannot enrol the child {worker_id!r}: {failure}") from None
            if failure.status == 401 and self._session:
                self._session.lose(row, failure)
            raise OutOfContact(epoch, str(failure)) from None
        epoch = self.admission.view.epoch
        return child_environment(url=self._settings.url, token=child.token, worker_id=child.worker_id, epoch=epoch)

    def token(self) -> str:
        self.admission.notice_fork()
        return hold.token if self._session and (hold := self._session.memory.hold) else ""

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

    def after_fork(self) -> None:
        # The child enrols when it first uses the guard. Most forks never do, and exit without signing off.
        self._starting = threading.RLock()
        self._settings = replace(self._settings, state_dir=None)
        if session := self._session:
            self._session = None
            self._parent_token = session.memory.hold.token if session.memory.hold else ""
            session.abandon()
        self.admission.after_fork()  # Last: other threads go ahead once it knows this process.

    def _reread(self) -> bool:
        """On a connection of its own, since the poller's may have died unnoticed."""
        if self._session is None or (row := self._session.enrolment.row) is None:
            return False
        question = self.admission.ask()
        try:
            with closing(Wire(self._settings.url)) as wire:
                answer = wire.feed(row, after=self.admission.view.epoch, wait=0, seconds=LONGEST_WAIT)
        except CallFailed:
            return False
        if answer.epoch > self.admission.view.epoch:
            self.admission.hear(answer, question)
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
