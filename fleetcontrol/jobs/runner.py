"""Running recorded jobs: claim, try, retry, settle. A claim lapses unless renewed, so a crash loses nothing."""

import logging
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

from django.db import connections
from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.jobs.models import Job

logger = logging.getLogger(__name__)

J = TypeVar("J", bound=Job)

FIRST_RETRY_SECONDS = 3
LONGEST_RETRY_SECONDS = 300
CLAIM = timedelta(seconds=6)
_CLAIMS_PER_WRITE = 50


class Failed(Exception):
    """An attempt failed. Its text is kept and shown, so it holds no secret; that of any other exception is dropped."""


class Rejected(Failed):
    """The other side has refused it for good."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    error: str = ""


class Errand(ABC, Generic[J]):
    """An attempt may be repeated, and one that ran out of patience may still take effect later."""

    lane_width = 4
    patience_seconds = 15.0

    @abstractmethod
    def rows(self) -> QuerySet[J]:
        """Those that may be tried once they are due, with whatever `attempt` needs selected."""

    def begin(self, row: J) -> None:
        """Note that an attempt starts, in the write that claims the row."""

    @abstractmethod
    def attempt(self, row: J) -> Any:
        """Do it, on a thread of its own and in no transaction, or raise `Failed`."""

    @abstractmethod
    def settle(self, row: J, outcome: Outcome) -> None:
        """Note the outcome, in a write. The row is fresh, has its next `due_at`, and is saved afterwards."""

    def overtaken(self, claimed: J) -> None:
        """In a write. An attempt has ended after another carrier took its row over, and may have undone that one's."""

    def back_off(self, failures: int) -> timedelta:
        return timedelta(seconds=min(FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 16), LONGEST_RETRY_SECONDS))


def due(errand: Errand[J]) -> QuerySet[J]:
    now = clock.now()
    return errand.rows().filter(due_at__lte=now).exclude(claimed_until__gt=now)


def claim(errand: Errand[J], busy: Counter[str]) -> list[J]:
    """Take what is due, in each lane that has room beside the `busy` attempts of this carrier."""
    wanted: list[int] = []
    for lane in due(errand).order_by().values_list("lane", flat=True).distinct():
        if (room := min(errand.lane_width - busy[lane], _CLAIMS_PER_WRITE - len(wanted))) > 0:
            wanted += due(errand).filter(lane=lane).order_by("failures", "pk").values_list("pk", flat=True)[:room]
    if not wanted:
        return []
    with write(bulk=True):
        rows = list(due(errand).filter(pk__in=wanted))
        for row in rows:
            row.tries, row.claimed_until = row.tries + 1, clock.now() + CLAIM
            row.save(update_fields=["tries", "claimed_until"])
            errand.begin(row)
        return rows


def renew(rows: Iterable[J]) -> None:
    with write(bulk=True):
        for row in rows:
            _still_ours(row).update(claimed_until=clock.now() + CLAIM)


def release(errand: Errand[J], claimed: J, outcome: Outcome) -> None:
    """Record the outcome, unless another carrier has taken the row over."""
    with write(bulk=True):
        if (row := _still_ours(claimed).first()) is None:
            errand.overtaken(claimed)
            return
        row.claimed_until, row.error = None, outcome.error
        row.failures = row.failures + 1 if outcome.error else 0
        if row.due_at == claimed.due_at:
            row.due_at = clock.now() + errand.back_off(row.failures) if outcome.error else None
        errand.settle(row, outcome)
        row.save()


def _still_ours(row: J) -> QuerySet[J]:
    return type(row)._default_manager.filter(pk=row.pk, tries=row.tries)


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
