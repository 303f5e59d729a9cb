"""A guard as witness: of its predecessor's end when it enrols, and of its children's for as long as it runs."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from math import inf
from random import SystemRandom

from fleetcontrol.guard.admission import Admission, log
from fleetcontrol.guard.connection import THREAD_PREFIX, CallFailed, Connection
from fleetcontrol.guard.feed import Row
from fleetcontrol.guard.processes import any_has, is_gone

LOOK_SECONDS = 1.0
LONGEST_GAP = 60.0
# After a new epoch, so as not to stand in the way of a large fleet's acknowledgements.
AFTER_NEWS_SECONDS = (1.0, 4.0)
MOST_CHILDREN = 1000

_forks = [0]


def _count_fork() -> None:
    _forks[0] += 1


if sys.platform != "win32":
    os.register_at_fork(after_in_parent=_count_fork)


def report_predecessors(connection: Connection, row: Row) -> None:
    with suppress(CallFailed):
        for number, process in row.predecessors.items():
            if is_gone(process):
                _report(
                    connection, row, number, "The next worker of its name on its host found its process gone.", process
                )


def _report(connection: Connection, row: Row, number: int, reason: str, process: str) -> None:
    try:
        connection.report_end(row, number, reason, process)
    except CallFailed as failure:
        if failure.status != 409:  # Another process has taken up that row.
            raise


class Children:
    """Watches the processes of a worker's children on its own host. One that has none costs no thread and no call."""

    def __init__(self, url: str, admission: Admission, row: Callable[[], Row | None]) -> None:
        self._url, self._admission, self._row = url, admission, row
        self._pid, self._forks, self._epoch = os.getpid(), _forks[0], admission.view.epoch
        self._tokens: dict[int, str] = {}
        self._processes: dict[int, str] = {}
        self._ask_at, self._gap = inf, LOOK_SECONDS
        self._thread: threading.Thread | None = None
        self._is_heard = True

    def add(self, child: Row) -> None:
        self._tokens[child.id] = child.token
        if len(self._tokens) > MOST_CHILDREN:
            self._tokens.pop(min(self._tokens.copy()), None)
        self._expect()

    def report(self, token: str, reason: str) -> bool:
        number = next((number for number, each in self._tokens.copy().items() if each == token), None)
        if number is None:
            raise ValueError("That is not an environment that this guard's child_env returned.")
        try:
            if row := self._row():
                with closing(Connection(self._url)) as connection:
                    connection.report_end(row, number, reason)
        except CallFailed as failure:
            log.warning("Cannot report that a child has ended: %s", failure)
            return False
        return row is not None

    def tend(self, finished: threading.Event) -> None:
        """Start watching, once there may be a child."""
        if self._thread is None and self._are_expected():
            self._thread = threading.Thread(target=self._run, args=[finished], name=f"{THREAD_PREFIX}-children")
            self._thread.daemon = True
            with suppress(RuntimeError):  # The interpreter is exiting.
                self._thread.start()

    def look_for_the_last_time(self) -> None:
        if self._are_expected():
            self._ask()

    def _are_expected(self) -> bool:
        if self._forks != _forks[0]:
            self._forks = _forks[0]
            self._expect()
        return self._is_heard and self._ask_at < inf

    def _expect(self) -> None:
        self._ask_at, self._gap = min(self._ask_at, time.monotonic() + LOOK_SECONDS / 2), LOOK_SECONDS

    def _run(self, finished: threading.Event) -> None:
        while not finished.wait(LOOK_SECONDS) and self._pid == os.getpid() and self._are_expected():
            if self._epoch != self._admission.view.epoch:
                self._epoch = self._admission.view.epoch
                self._ask_at = min(self._ask_at, time.monotonic() + SystemRandom().uniform(*AFTER_NEWS_SECONDS))
            if time.monotonic() >= self._ask_at or self._gone():
                self._ask()

    def _ask(self) -> None:
        """Learn which children are on the roster, and report those that are gone."""
        self._ask_at, self._gap = time.monotonic() + self._gap, min(self._gap * 2, LONGEST_GAP)
        self._processes = {}
        if (row := self._row()) is None:
            return
        try:
            with closing(Connection(self._url)) as connection:
                self._processes = connection.children(row)
                for number in self._gone():
                    reason = "Its parent found its process gone."
                    _report(connection, row, number, reason, self._processes.pop(number, ""))
        except CallFailed as failure:
            self._is_heard = failure.status != 404  # An older server has no use for a witness.
            self._processes = {}

    def _gone(self) -> list[int]:
        gone = (number for number, process in self._processes.copy().items() if is_gone(process))
        return [number for number in gone if not ((token := self._tokens.get(number)) and any_has(token))]
