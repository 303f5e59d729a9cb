"""Carrying out an errand's rows. Each attempt has a thread, so one that hangs delays no other."""

import logging
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic

from django.db import connections

from fleetcontrol.outbox.claims import CLAIM, claim, due, release, renew
from fleetcontrol.outbox.errands import Errand, Failed, J, Outcome

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2
_RENEW_SECONDS = CLAIM.total_seconds() / 4
_carriers: dict[Errand[Any], Future[None]] = {}


def start_carrying(errand: Errand[Any]) -> None:
    """`carry_out` in the background, unless this process is already at it. Raises whatever ended the last run."""
    last = _carriers.get(errand)
    if last and not last.done():
        return
    _carriers.pop(errand, None)
    if due(errand).exists():
        run = _carriers[errand] = Future()
        threading.Thread(target=_run, args=(errand, run), name="carrier", daemon=True).start()
    if last:
        last.result()


def carry_out(errand: Errand[J]) -> None:
    """Returns when nothing is due or under way."""
    flights: list[_Flight[J]] = []
    renewed_at = time.monotonic()
    while True:
        flights += [_Flight(errand, row) for row in claim(errand, Counter(each.row.lane for each in flights))]
        if not flights:
            return
        wait([each.future for each in flights], _LOOK_SECONDS, FIRST_COMPLETED)
        for flight in tuple(flights):
            if outcome := flight.outcome():
                release(errand, flight.row, outcome)
                flights.remove(flight)
        if flights and time.monotonic() > renewed_at + _RENEW_SECONDS:
            renew(each.row for each in flights)
            renewed_at = time.monotonic()


def _run(errand: Errand[Any], run: Future[None]) -> None:
    try:
        carry_out(errand)
    except Exception as error:
        run.set_exception(error)
    else:
        run.set_result(None)
    finally:
        connections.close_all()


class _Flight(Generic[J]):
    def __init__(self, errand: Errand[J], row: J) -> None:
        self.row = row
        self.future: Future[Outcome] = Future()
        self._errand = errand
        self._started = time.monotonic()
        threading.Thread(target=lambda: self.future.set_result(self._attempt()), name="attempt", daemon=True).start()

    def outcome(self) -> Outcome | None:
        if self.future.done():
            return self.future.result()
        if time.monotonic() > self._started + self._errand.patience_seconds:
            return Outcome(error=f"No answer within {self._errand.patience_seconds:g} seconds.")
        return None

    def _attempt(self) -> Outcome:
        try:
            return Outcome(self._errand.attempt(self.row))
        except Failed as failure:
            return Outcome(error=str(failure) or "It failed.")
        except Exception as error:
            # Its text may quote an address with a secret in it.
            name = type(error).__name__
            logger.error("An attempt raised %s:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
            return Outcome(error=f"The server failed with {name}. See its log.")
        finally:
            connections.close_all()
