"""Telling the server what a worker has used, and of its alarm. It has its own connection, so no claim waits for it."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any

from fleetcontrol.guard.admission import Admission, Alarm, Wakeup, log
from fleetcontrol.guard.connection import CALL_SECONDS, Backoff, CallFailed, Connection, Rider
from fleetcontrol.guard.feed import Row, is_count

# How often unsent counts are looked at, and so the least time between two reports.
LOOK_SECONDS = 0.25
LONGEST_WAIT = 60.0
LAST_CALLS_SECONDS = 3.0
# Proxies refuse longer headers.
LONGEST_RIDER = 3000
_NO_SUCH_ROUTE = {404, 405}


class Reporter:
    """The server sets its pace: in a small fleet a count goes at once, and in a large one with a poll."""

    def __init__(self, admission: Admission, row: Callable[[], Row | None], connection: Connection) -> None:
        self._admission, self._meter, self._row, self._connection = admission, admission.meter, row, connection
        self._wakeup, self._backoff = Wakeup(), Backoff()
        self._within, self._sooner_at = LOOK_SECONDS, dict[str, float]()
        self._had_a_receipt = self._polls_carry = False
        self._counts_at = self._alarm_at = -inf  # When each may be tried again.

    def run(self, finished: threading.Event) -> None:
        self._meter.on_first = self._wakeup.wake
        with self._admission.changes.waking(self._wakeup.wake):
            while not finished.is_set():
                self.send_alarm()
                if self._is_due():
                    self.send_counts()
                waiting = self._meter.unsent_since is not None or self._untold_alarm()
                self._wakeup.wait(LOOK_SECONDS if waiting else None)
        self.flush()

    def flush(self) -> None:
        """Before signing off: an alarm a few times, and the counts once."""
        deadline = time.monotonic() + LAST_CALLS_SECONDS
        self._alarm_at = -inf
        while self._untold_alarm() and self._row() and self._alarm_at < deadline:
            time.sleep(max(self._alarm_at - time.monotonic(), 0))
            self.send_alarm(LAST_CALLS_SECONDS)
        if alarm := self._untold_alarm():
            log.error("The server was never told of this worker's alarm: %s", alarm.reason)
        self.send_counts(LAST_CALLS_SECONDS)

    @contextmanager
    def riding(self, wait: int, *, always: bool = False) -> Iterator[Rider | None]:
        """Around a poll: the report for it to carry, if one would otherwise need a call before the next poll."""
        since, report, rider = self._meter.unsent_since, None, None
        falls_due = since is not None and since + self._within < self._admission.clock() + wait + 1
        if always or (self._polls_carry and falls_due and 0 < wait <= self._within):
            report = self._meter.report()
        if report and len(text := json.dumps(report, separators=(",", ":"))) <= LONGEST_RIDER:
            rider = Rider(text)
        elif report and always:
            self.send_counts()
        try:
            yield rider
        finally:
            if report and rider and self._take(_parsed(rider.receipt)):
                self._meter.confirm(report)
            elif report:
                self._polls_carry = False  # Until a call has worked, in case a proxy drops the header.
                self._meter.send_again()

    def send_counts(self, seconds: float = CALL_SECONDS) -> None:
        if (row := self._row()) is None or (report := self._meter.report()) is None:
            return
        try:
            self._polls_carry = self._take(self._connection.post(row, "/usage", report, seconds))
            self._backoff.reset()
            self._counts_at = time.monotonic() + LOOK_SECONDS / 2
        except Exception as error:
            failure = error if isinstance(error, CallFailed) else CallFailed(repr(error))
            log.debug("Cannot report use: %s", failure)
            counts_nothing = failure.status in _NO_SUCH_ROUTE and not self._had_a_receipt
            self._counts_at = time.monotonic() + (LONGEST_WAIT if counts_nothing else self._delay(failure))
            if not counts_nothing:
                self._meter.send_again()
                return
        self._meter.confirm(report)

    def send_alarm(self, seconds: float = CALL_SECONDS) -> None:
        if (alarm := self._untold_alarm()) is None or (row := self._row()) is None or time.monotonic() < self._alarm_at:
            return
        try:
            answer = self._connection.post(row, "/workers/me/alarm", {"reason": alarm.reason, "id": alarm.id}, seconds)
        except Exception as error:
            failure = error if isinstance(error, CallFailed) else CallFailed(repr(error))
            if failure.status not in _NO_SUCH_ROUTE or self._had_a_receipt:
                if not alarm.has_failed:
                    log.warning("Cannot tell the server of the alarm, and will keep trying: %s", failure)
                alarm.has_failed, self._alarm_at = True, time.monotonic() + self._delay(failure)
                return
            answer = {"warnings": ["The server is too old to take alarms, so nobody was called."]}
        if not is_count(epoch := answer.get("stop_epoch")):
            log.warning("No record holds this worker's alarm. %s", answer.get("warnings", ""))
        self._admission.note_alarm_told(alarm, epoch if is_count(epoch) else None)

    def _untold_alarm(self) -> Alarm | None:
        alarm = self._admission.alarm
        return alarm if alarm and not alarm.is_told else None

    def _is_due(self) -> bool:
        if (since := self._meter.unsent_since) is None or time.monotonic() < self._counts_at:
            return False
        return self._admission.clock() >= since + self._within or self._meter.has_unsent(self._sooner_at)

    def _delay(self, failure: CallFailed) -> float:
        return self._backoff.next_delay(at_most=max(self._within, 3), retry_after=failure.retry_after)

    def _take(self, receipt: dict[str, Any]) -> bool:
        """Take the pace from a receipt, which may be garbage. False if it is none."""
        within, sooner_at = receipt.get("within_seconds"), receipt.get("sooner_at")
        if not (isinstance(within, int | float) and within >= 0 and isinstance(sooner_at, dict)):
            return False
        self._within, self._had_a_receipt = min(within, LONGEST_WAIT), True
        self._sooner_at = {name: amount for name, amount in sooner_at.items() if is_count(amount)}
        return True


def _parsed(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}
