"""Running recorded jobs: claim, try, retry, settle. Celery's workers and `serve` both do it through a `Runner`.

Claims, retries and lane limits are all in the database. A claim lapses unless renewed, so a crash loses nothing.
"""

import logging
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Generic, TypeVar

from django.db import connections
from django.db.models import Q, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.prepared import Parameter
from fleetcontrol.audit.writing import write
from fleetcontrol.jobs.models import Job

logger = logging.getLogger(__name__)

J = TypeVar("J", bound=Job)

FIRST_RETRY_SECONDS = 3
LONGEST_RETRY_SECONDS = 300
CLAIM = timedelta(seconds=6)
_CLAIMS_PER_WRITE = 50
_RENEW_SECONDS = CLAIM.total_seconds() / 4
_POLL_SECONDS = 0.2


class Failed(Exception):
    """An attempt failed. Its text is kept and shown, so it holds no secret; that of any other exception is dropped."""


class Rejected(Failed):
    """The other side has refused it for good."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    error: str = ""


class JobKind(ABC, Generic[J]):
    """How one model's jobs are done. An attempt may be repeated, and one that timed out may still take effect later."""

    # Its name as a step of the sweep.
    name: str
    model: type[J]
    # How many attempts one lane may have under way, in all processes together.
    lane_width = 4
    timeout_seconds = 15.0

    def __init__(self) -> None:
        self.runner = Runner(self)

    @abstractmethod
    def rows(self) -> QuerySet[J]:
        """The jobs that may be tried once they are due, with whatever `attempt` needs selected."""

    def begin(self, row: J) -> None:
        """Note that an attempt starts, in the write that claims the row."""

    @abstractmethod
    def attempt(self, row: J) -> Any:
        """Do the job, on a thread of its own and in no transaction, or raise `Failed`."""

    @abstractmethod
    def settle(self, row: J, outcome: Outcome) -> None:
        """Note the outcome, in a write. The row is fresh, has its next `due_at`, and is saved afterwards."""

    def overtaken(self, claimed: J) -> None:
        """Repair, in a write, what an attempt may have undone by ending after another runner took its row over."""

    def back_off(self, failures: int) -> timedelta:
        return timedelta(seconds=min(FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 16), LONGEST_RETRY_SECONDS))


def due(jobs: QuerySet[J], at: Parameter | None = None) -> QuerySet[J]:
    """Those of the jobs whose time has come, and which no runner has claimed."""
    now = at or clock.now()
    return jobs.filter(Q(claimed_until=None) | Q(claimed_until__lte=now), due_at__lte=now)


def ready(kind: JobKind[J], waited: timedelta = timedelta()) -> list[int]:
    """The ids of the jobs to start next: due for at least `waited`, and in a lane with room."""
    jobs, ids = due(kind.rows()).filter(due_at__lte=clock.now() - waited), list[int]()
    if lanes := list(jobs.order_by().values_list("lane", flat=True).distinct()):
        running = _running(kind)
        for lane in lanes:
            if (room := min(kind.lane_width - running[lane], _CLAIMS_PER_WRITE - len(ids))) > 0:
                ids += jobs.filter(lane=lane).order_by("failures", "pk").values_list("pk", flat=True)[:room]
    return ids


def claim(kind: JobKind[J], ids: Collection[int]) -> list[J]:
    """Claim those of the jobs that are still due and whose lane still has room."""
    if not (ids and due(kind.model._default_manager.filter(pk__in=ids)).exists()):
        return []
    with write(bulk=True):
        running, claimed = _running(kind), []
        for row in due(kind.rows()).filter(pk__in=ids).order_by("failures", "pk"):
            if running[row.lane] < kind.lane_width:
                running[row.lane] += 1
                row.tries, row.claimed_until = row.tries + 1, clock.now() + CLAIM
                row.save(update_fields=["tries", "claimed_until"])
                kind.begin(row)
                claimed.append(row)
        return claimed


def renew(rows: Iterable[J]) -> None:
    with write(bulk=True):
        for row in rows:
            _still_ours(row).update(claimed_until=clock.now() + CLAIM)


def release(kind: JobKind[J], claimed: J, outcome: Outcome) -> None:
    """Record an attempt's outcome, unless another runner has taken the row over."""
    with write(bulk=True):
        if (row := _still_ours(claimed).first()) is None:
            kind.overtaken(claimed)
            return
        row.claimed_until, row.error = None, outcome.error
        row.failures = row.failures + 1 if outcome.error else 0
        if row.due_at == claimed.due_at:
            row.due_at = clock.now() + kind.back_off(row.failures) if outcome.error else None
        kind.settle(row, outcome)
        row.save()


def _running(kind: JobKind[J]) -> Counter[str]:
    now = clock.now()
    claimed = kind.model._default_manager.filter(due_at__lte=now, claimed_until__gt=now)
    return Counter(claimed.values_list("lane", flat=True))


def _still_ours(row: J) -> QuerySet[J]:
    return type(row)._default_manager.filter(pk=row.pk, tries=row.tries)


def start_here(kind: JobKind[Any], waited: timedelta = timedelta()) -> None:
    """Start the ready jobs in this process, and more as each one ends."""
    kind.runner.start(ready(kind, waited), then=partial(start_here, kind, waited))
    kind.runner.raise_failure()


class Runner(Generic[J]):
    """One process's attempts at one kind of job.

    Each call to the other side has a thread of its own, so one that hangs holds up nobody. One more thread renews all
    their claims and records their outcomes, so that many slow calls need no more database connections than one.
    """

    def __init__(self, kind: JobKind[J]) -> None:
        self._kind = kind
        self._attempts: list[_Attempt[J]] = []
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._is_watching, self._renewed_at = False, 0.0
        self._then: Callable[[], object] = lambda: None
        self._failure: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._attempts)

    def start(self, ids: Collection[int], *, then: Callable[[], object]) -> None:
        """Begin these jobs and see them through in the background. `then` is called whenever one makes room."""
        self.begin(ids)
        with self._lock:
            self._then = then
            if self._attempts and not self._is_watching:
                threading.Thread(target=self._watch, name=f"run {self._kind.name}", daemon=True).start()
                self._is_watching = True

    def begin(self, ids: Collection[int]) -> None:
        """Claim these jobs, and begin an attempt at each that could be claimed."""
        attempts = [_Attempt(self._kind, row, self._ended.set) for row in claim(self._kind, ids)]
        with self._lock:
            if not self._attempts:
                self._renewed_at = time.monotonic()
            self._attempts += attempts

    def poll(self) -> bool:
        """Wait a moment, record the attempts that have ended and renew the others' claims. True if any ended."""
        self._ended.wait(_POLL_SECONDS)
        self._ended.clear()
        ended = [(attempt, outcome) for attempt in tuple(self._attempts) if (outcome := attempt.outcome())]
        for attempt, outcome in ended:
            self._attempts.remove(attempt)
            release(self._kind, attempt.row, outcome)
        if self._attempts and time.monotonic() > self._renewed_at + _RENEW_SECONDS:
            renew([attempt.row for attempt in tuple(self._attempts)])
            self._renewed_at = time.monotonic()
        return bool(ended)

    def raise_failure(self) -> None:
        """Raise, once, the last error of the background thread, so that the sweep reports it."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _watch(self) -> None:
        while self._goes_on():
            try:
                if self.poll():
                    self._then()
            except Exception as error:
                # An outcome that could not be recorded is lost, so its claim lapses and the job is tried again.
                self._failure = error
                connections.close_all()
        connections.close_all()

    def _goes_on(self) -> bool:
        with self._lock:
            self._is_watching = self.is_busy
            return self._is_watching


class _Attempt(Generic[J]):
    def __init__(self, kind: JobKind[J], row: J, on_end: Callable[[], None]) -> None:
        self.row, self._kind, self._on_end = row, kind, on_end
        self._outcome: Outcome | None = None
        self._started = time.monotonic()
        threading.Thread(target=self._run, name="attempt", daemon=True).start()

    def outcome(self) -> Outcome | None:
        if self._outcome is None and time.monotonic() > self._started + self._kind.timeout_seconds:
            return Outcome(error=f"No answer within {self._kind.timeout_seconds:g} seconds.")
        return self._outcome

    def _run(self) -> None:
        try:
            self._outcome = Outcome(self._kind.attempt(self.row))
        except Failed as failure:
            self._outcome = Outcome(error=str(failure) or "It failed.")
        except Exception as error:
            # Its text may quote an address with a secret in it.
            name = type(error).__name__
            logger.error("An attempt raised %s:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
            self._outcome = Outcome(error=f"The server failed with {name}. See its log.")
        finally:
            self._on_end()
            connections.close_all()
