"""Telling the server what this worker enforces."""

import logging
import threading
import time
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._answers import Row
from fleetcontrol.guard._backoff import LONGEST_RETRY_AFTER, Backoff
from fleetcontrol.guard._changes import Bell, log
from fleetcontrol.guard._enrolment import Enrolment
from fleetcontrol.guard._stop_log import StopLog, describe
from fleetcontrol.guard._unreported import Batch
from fleetcontrol.guard._wire import CallFailed, Wire

GATHER_SECONDS = 0.5
FLUSH_SECONDS = 3.0
NO_OUTCOMES = Batch([], 0, [])
LONGEST_DELAY = 3.0
LONGEST_DELAY_IF_REFUSED = 30.0


class Claim(NamedTuple):
    row: Row
    epoch: int
    believes_stopped: bool


class Acknowledger:
    """Sends the present claim, which covers every earlier epoch, with the outcomes that the server does not have."""

    def __init__(
        self,
        admission: Admission,
        enrolment: Enrolment,
        stop_log: StopLog,
        wire: Wire,
        on_lost: Callable[[Row, CallFailed], None],
    ) -> None:
        self._admission = admission
        self._enrolment = enrolment
        self._stop_log = stop_log
        self._wire = wire
        self._on_lost = on_lost
        self._bell = Bell()
        self._backoff = Backoff()
        self._seq = 0
        self._delivered: tuple[Claim, frozenset[str]] | None = None
        self._trouble = ""
        self._outcomes_refused = False
        self._server_busy_until = -inf

    def run(self, finished: threading.Event) -> None:
        with self._admission.changes.waking(self._bell.ring):
            while not finished.is_set():
                if (claim := self._owed()) is None:
                    self._bell.wait(None)
                    continue
                if self._delivered and self._delivered[0] == claim:
                    self._rest(GATHER_SECONDS, claim, finished)
                self._rest(self.send(), claim, finished)
                finished.wait(max(self._server_busy_until - time.monotonic(), 0))
        self.flush()

    def flush(self) -> None:
        """Before signing off. The claim gets one try; outcomes, which nothing else tells the server, get a few."""
        unreported, deadline = self._admission.unreported, time.monotonic() + FLUSH_SECONDS
        delay = self.send() if time.monotonic() >= self._server_busy_until else 0
        while unreported and self._claim():
            delay = max(delay, self._server_busy_until - time.monotonic())
            if time.monotonic() + delay > deadline:
                break
            time.sleep(delay)
            delay = self.send()

    def log_undelivered(self) -> None:
        """So that outcomes which the server never got are at least in the stop log."""
        while (batch := self._admission.unreported.batch()).outcomes:
            self._stop_log.note("outcomes_undelivered", logging.WARNING, outcomes=batch.outcomes)
            self._admission.unreported.delivered(batch)

    def send(self) -> float:
        """Send what is owed, if anything, once. Returns how long to wait before a retry, or 0."""
        if (claim := self._owed()) is None:
            return 0
        kinds, self._delivered = self._admission.kinds, None
        # Outcomes that are refused must not take the claim down with them.
        batch = NO_OUTCOMES if self._outcomes_refused else self._admission.unreported.batch()
        self._outcomes_refused = False
        try:
            self._post(claim, kinds, batch)
        except Exception as error:
            failure = error if isinstance(error, CallFailed) else CallFailed(repr(error))
            if batch.outcomes and failure.status in {400, 413, 422}:
                self._outcomes_refused = True
                self._admission.unreported.refused(batch)
            return self._after_failure(claim, failure)
        self._admission.unreported.delivered(batch)
        self._delivered, self._trouble = (claim, kinds), ""
        self._backoff.reset()
        return 0

    def _claim(self) -> Claim | None:
        row = self._enrolment.row
        view, in_flight = self._admission.snapshot()
        if row is None or not view.heard or not (view.ack_epoch or self._admission.kinds):
            return None
        return Claim(row, view.ack_epoch, view.state != "run" and not in_flight)

    def _owed(self) -> Claim | None:
        claim = self._claim()
        told = (claim, self._admission.kinds) == self._delivered and not self._admission.unreported
        return None if told else claim

    def _post(self, claim: Claim, kinds: frozenset[str], batch: Batch) -> None:
        self._seq = max(self._seq, claim.row.seq) + 1
        ack = {
            "enforced_epoch": claim.epoch,
            "believes_stopped": claim.believes_stopped,
            "last_completed_action": describe(self._admission.last_completed),
            "seq": self._seq,
        }
        details = {"stop_log_ref": self._stop_log.ref, "kinds": sorted(kinds)}
        self._wire.acknowledge(claim.row, ack | details | ({"outcomes": batch.outcomes} if batch.outcomes else {}))
        self._stop_log.note("acknowledged", logging.INFO, **ack)

    def _after_failure(self, claim: Claim, failure: CallFailed) -> float:
        if str(failure) != self._trouble:
            log.warning("Cannot acknowledge epoch %s, and will keep trying: %s", claim.epoch, failure)
        self._trouble = str(failure)
        refused = 400 <= failure.status < 500 and failure.status not in {401, 408, 429}
        delay = self._backoff.next_delay(at_most=LONGEST_DELAY_IF_REFUSED if refused else LONGEST_DELAY)
        if failure.retry_after or failure.status == 401:
            # Not even a new claim cuts this short. After a 401, enrolling again makes a new claim at once.
            self._server_busy_until = time.monotonic() + min(failure.retry_after, LONGEST_RETRY_AFTER) + delay
        if failure.status == 401:
            self._on_lost(claim.row, failure)
        return delay

    def _rest(self, seconds: float, claim: Claim, finished: threading.Event) -> None:
        """A new claim does not wait behind an old one."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and self._claim() == claim and not finished.is_set():
            self._bell.wait(left)
