"""Following the feed."""

import math
import threading

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._answers import Answer, Row
from fleetcontrol.guard._backoff import Backoff
from fleetcontrol.guard._changes import log
from fleetcontrol.guard._enrolment import Enrolment
from fleetcontrol.guard._memory import Memory
from fleetcontrol.guard._wire import CallFailed, Wire

LONGEST_WAIT = 30
SHORTEST_ROUND = 0.2
LEASE_UNTIL_TOLD = 20.0
SILENCE = "the server has not answered within the lease"


class Poller:
    def __init__(self, admission: Admission, enrolment: Enrolment, memory: Memory, wire: Wire) -> None:
        self._admission = admission
        self._enrolment = enrolment
        self._memory = memory
        self._wire = wire
        self._backoff = Backoff()
        self._lease_seconds = LEASE_UNTIL_TOLD
        self._failing = False

    def run(self, finished: threading.Event) -> None:
        delay = 0.0
        while not finished.wait(delay):
            try:
                delay = self._round()
            except Exception as error:
                if not finished.is_set():
                    delay = self._after_failure(error)

    def read(self, wait: int = 0) -> None:
        """Enrol if need be, and read the feed once. Raises `CallFailed` unless the answer can be trusted."""
        if self._enrolment.row is None:
            self._enrolment.enrol(self._wire)
        question = self._admission.ask()
        if (row := self._enrolment.row) is None:
            raise CallFailed("this worker is not on the roster")
        answer = self._fetch(row, wait)
        doubt = self._admission.view.doubt(answer)
        self._admission.hear(answer, question)
        self._memory.save(self._admission.view)
        if doubt:
            raise CallFailed(doubt)
        self._lease_seconds = answer.lease_seconds
        self._admission.trouble = SILENCE

    def _fetch(self, row: Row, wait: int) -> Answer:
        # Short enough to try a new connection within the lease when the old one has silently died.
        seconds = wait + min(max(self._lease_seconds / 6, 2), 10)
        try:
            return self._wire.feed(row, after=self._admission.view.epoch, wait=wait, seconds=seconds)
        except CallFailed as failure:
            if failure.status == 401:
                self._enrolment.lose(row, failure)
            raise

    def _round(self) -> float:
        """Returns how long to rest."""
        clock, before = self._admission.clock, self._admission.view
        began, recovering = clock(), self._failing or not before.heard
        # A held answer renews the lease only from when it was asked for, so one is risked only with half in hand.
        hold = not recovering and before.lease_ends - began > self._lease_seconds / 2
        self.read(min(math.ceil(self._lease_seconds / 4), LONGEST_WAIT) if hold else 0)
        if self._failing:
            log.info("The feed is answering again.")
        self._failing = False
        self._backoff.reset()
        if recovering or self._admission.view.epoch != before.epoch:
            return 0
        return max(SHORTEST_ROUND - (clock() - began), 0)

    def _after_failure(self, error: Exception) -> float:
        expected = isinstance(error, CallFailed)
        trouble = str(error) if expected else f"reading the feed failed with {error!r}"
        if not self._failing or trouble != self._admission.trouble:
            log.warning("Cannot follow the feed, and will keep trying: %s", trouble, exc_info=not expected)
        self._failing = True
        self._admission.trouble = trouble
        at_most = min(max(self._lease_seconds / 10, SHORTEST_ROUND), 5)
        return self._backoff.next_delay(at_most=at_most, retry_after=getattr(error, "retry_after", 0))
