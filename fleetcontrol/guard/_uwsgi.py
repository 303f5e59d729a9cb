"""A guard that is made while uWSGI loads the program.

uWSGI then forks in C, and a worker hangs if another thread wanted the interpreter at that moment. So the loading
process starts no thread, and is on the roster only while it reads the feed or has work in flight.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf

from fleetcontrol.guard import _process
from fleetcontrol.guard._admission import Admission, Label
from fleetcontrol.guard._answers import Row
from fleetcontrol.guard._clock import lease_clock
from fleetcontrol.guard._link import ServerLink
from fleetcontrol.guard._settings import Settings
from fleetcontrol.guard._threadless import ThreadlessAdmission, ThreadlessSession
from fleetcontrol.guard._wire import CallFailed

READ_EVERY_SECONDS = 2.0


def is_loading() -> bool:
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and hasattr(uwsgi, "worker_id") and uwsgi.worker_id() == uwsgi.mule_id() == 0


class _Admission(ThreadlessAdmission):
    link: "LoadingLink"

    def enter(self, label: Label) -> bool:
        with self.link.on_the_roster():
            return Admission.enter(self, label)


class LoadingLink(ServerLink):
    """In each worker it is an ordinary link."""

    def __init__(self, settings: Settings) -> None:
        admission = _Admission(lease_clock, READ_EVERY_SECONDS)
        admission.link, admission.after_leaving = self, self._leave
        self._loader: int | None = os.getpid()
        self._visit: ThreadlessSession | None = None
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
        return self._visit.enrolment.row if self._visit and self._is_loading() else super().row()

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
        if self._visit is None:
            self._visit = ThreadlessSession(replace(self._settings, state_dir=None), self.admission, self._own_token)
        try:
            self._visit.read()
        except CallFailed as failure:
            self.admission.lose_contact(str(failure))

    def _leave(self) -> None:
        with self.admission.lock:
            if self._visit and self._is_loading() and self.admission.idle():
                visit, self._visit = self._visit, None
                self._own_token = visit.memory.hold.token if visit.memory.hold else ""
                visit.end()
