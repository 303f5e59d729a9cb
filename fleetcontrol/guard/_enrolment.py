"""This process's row on the roster: getting it, getting it back, and leaving it."""

import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._answers import Row
from fleetcontrol.guard._backoff import Backoff
from fleetcontrol.guard._memory import Hold, Memory
from fleetcontrol.guard._settings import Settings, default_worker_id
from fleetcontrol.guard._stop_log import StopLog
from fleetcontrol.guard._wire import CallFailed, Wire

SIGN_OFF_SECONDS = 3.0
SIGN_OFF_ATTEMPTS = 3
KEEPER = "FLEETCONTROL_KEEPER"


class Enrolment:
    def __init__(self, settings: Settings, admission: Admission, memory: Memory, stop_log: StopLog) -> None:
        self._settings = settings
        self._admission = admission
        self._memory = memory
        self._stop_log = stop_log
        self._changing = threading.Lock()
        self._left = False
        self.row: Row | None = None

    def enrol(self, wire: Wire) -> None:
        with self._changing:
            if self._left:
                return
            self._memory.save()
            row, instance = self._take_row(wire)
            self._admission.inherit(self._memory.enrolled(row, instance))
            self._memory.save(self._admission.view)
            self.row = row
        self._stop_log.note("enrolled", worker_id=row.worker_id, scope=row.scope)
        self._admission.changes.wake()

    def lose(self, row: Row, refusal: CallFailed) -> bool:
        """After a 401. False if that row was given up already."""
        if self.row is not row:
            return False
        self.row = None
        self._admission.lose_contact(str(refusal))
        return True

    def sign_off(self, wire: Wire) -> None:
        # Waits for an enrolment under way, whose row would otherwise be left on the roster.
        with self._changing:
            self._left = True
            row, self.row = self.row, None
        if row is None:
            return
        try:
            _sign_off(wire, row)
        except CallFailed as failure:
            self._stop_log.note("sign_off_failed", logging.WARNING, reason=str(failure))
        else:
            self._stop_log.note("signed_off", epoch=self._admission.view.epoch)
            if self._memory.hold:
                _tell_keeper(instance=self._memory.hold.instance)

    def _take_row(self, wire: Wire) -> tuple[Row, str]:
        if self._memory.hold:
            try:
                return self._ask(wire, self._memory.hold)
            except CallFailed as failure:
                if failure.status != 401:
                    raise
        return self._ask(wire, self._memory.offer or Hold(self._settings.token, self._memory.next_instance))

    def _ask(self, wire: Wire, hold: Hold) -> tuple[Row, str]:
        settings = self._settings
        asked = {"worker_id": settings.name or settings.worker_id or default_worker_id(), "scope": settings.scope}
        _tell_keeper(url=settings.url, token=hold.token, instance=hold.instance, **asked)
        row = wire.enrol(hold.token, instance=hold.instance, earlier_token=hold.earlier_token, **asked)
        _tell_keeper(url=settings.url, token=row.token, instance=hold.instance, **asked)
        return row, hold.instance


def _tell_keeper(**enrolment: str) -> None:
    """Under `fleetcontrol run`, which speaks for this row while it has this process frozen, and once it has ended."""
    if address := os.environ.get(KEEPER):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.settimeout(1)
            line.sendto(json.dumps(enrolment).encode(), f"\0{address}")


def _sign_off(wire: Wire, row: Row) -> None:
    backoff, deadline = Backoff(), time.monotonic() + SIGN_OFF_SECONDS
    for attempts_left in reversed(range(SIGN_OFF_ATTEMPTS)):
        try:
            return wire.sign_off(row, SIGN_OFF_SECONDS)
        except CallFailed as failure:
            if failure.status == 401:
                return None  # It is off the roster already.
            delay = backoff.next_delay(at_most=1, retry_after=failure.retry_after)
            if not attempts_left or time.monotonic() + delay > deadline:
                raise
            time.sleep(delay)
    return None
