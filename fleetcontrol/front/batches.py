"""The front's database work: one thread for each kind, and many requests' work at once."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import islice
from typing import Generic, ParamSpec, TypeVar

from django.db import Error, connection

from fleetcontrol.api.errors import database_unavailable
from fleetcontrol.audit import clock
from fleetcontrol.front.scheduling import Scheduler
from fleetcontrol.validation.refusals import Refusal
from fleetcontrol.workers.feed import note_contact

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

_FILLING_STEPS, _FILLING_STEP_SECONDS = 50, 0.002
_WORTH_A_BATCH = 200
CONTACTS_PER_BATCH = 2000
CONTACT_SECONDS = 0.5
_TIDY_SECONDS = 60


class DatabaseThread:
    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        def attempt() -> T:
            try:
                return work(*args, **kwargs)
            except Error:
                connection.close()
                raise

        return await asyncio.get_running_loop().run_in_executor(self._executor, attempt)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._executor.submit(lambda: connection.close())
        self._executor.shutdown(wait=False)


class Batches(Generic[T, R]):
    """A queue whose items are committed together: whatever arrives during one batch makes up the next."""

    def __init__(self, commit: Callable[[Sequence[T]], list[R]], scheduler: Scheduler, *, at_most: int) -> None:
        """A publish may have to wait for one batch, so `at_most` keeps each to some hundredths of a second."""
        self._commit, self._scheduler, self._at_most = commit, scheduler, at_most
        self._thread = DatabaseThread(commit.__name__)
        self._queue: deque[tuple[T, asyncio.Future[R | Refusal]]] = deque()
        self._waiting = asyncio.Event()

    def __len__(self) -> int:
        return len(self._queue)

    def submit(self, item: T) -> asyncio.Future[R | Refusal]:
        """Queue an item. The future is settled once its batch is durable."""
        future: asyncio.Future[R | Refusal] = asyncio.get_running_loop().create_future()
        self._queue.append((item, future))
        self._waiting.set()
        return future

    async def run(self) -> None:
        with self._thread:
            while await self._waiting.wait():
                await self._let_fill()
                batch = [self._queue.popleft() for _ in range(min(len(self._queue), self._at_most))]
                if not self._queue:
                    self._waiting.clear()
                results: Sequence[R | Refusal]
                try:
                    results = await self._thread.run(self._commit, [item for item, _ in batch])
                except Exception as error:
                    logger.warning("%s failed: %s", self._commit.__name__, error, exc_info=not isinstance(error, Error))
                    results = [database_unavailable()] * len(batch)
                self._scheduler.answer(zip([future for _, future in batch], results, strict=True))

    async def _let_fill(self) -> None:
        """Wait a little for more items, or for a decision to pass. Much of a batch's cost is the same at any size."""
        for _ in range(_FILLING_STEPS):
            if not (
                self._scheduler.gives_way() or (self._scheduler.has_arrivals and len(self._queue) < _WORTH_A_BATCH)
            ):
                return
            await asyncio.sleep(_FILLING_STEP_SECONDS)


def note_returns(batch: Sequence[tuple[int, int]]) -> list[None]:
    """Store the contact of workers that are back, each given with the lease that it is about to get."""
    for lease_seconds in {lease for _, lease in batch}:
        note_contact([pk for pk, lease in batch if lease == lease_seconds], clock.now(), lease_seconds)
    return [None] * len(batch)


class Contacts:
    """Last-seen times. Nobody waits for them, except a worker that is back after a silence."""

    def __init__(self) -> None:
        self._thread = DatabaseThread("note_contact")
        self._seen: defaultdict[int, set[int]] = defaultdict(set)
        self._recent_until: dict[int, float] = {}
        self._tidy_at = 0.0

    def saw(self, worker: int, lease_seconds: int = 0) -> None:
        self._seen[lease_seconds].add(worker)
        if lease_seconds:
            self._recent_until[worker] = time.monotonic() + lease_seconds * 2 / 3

    def saw_lately(self, worker: int) -> bool:
        """Whether a worker is too far from being forgotten for a note that is stored a moment late to matter."""
        if (now := time.monotonic()) > self._tidy_at:
            self._recent_until = {pk: until for pk, until in self._recent_until.items() if until > now}
            self._tidy_at = now + _TIDY_SECONDS
        return self._recent_until.get(worker, 0) > now

    async def run(self) -> None:
        with self._thread:
            while True:
                await asyncio.sleep(CONTACT_SECONDS)
                seen, self._seen, now = self._seen, defaultdict(set), clock.now()
                for lease_seconds, workers in seen.items():
                    await self._note(iter(workers), now, lease_seconds)

    async def _note(self, workers: Iterator[int], now: datetime, lease_seconds: int) -> None:
        while batch := list(islice(workers, CONTACTS_PER_BATCH)):
            try:
                await self._thread.run(note_contact, batch, now, lease_seconds)
            except Error as error:
                logger.warning("Cannot note which workers are in contact: %s", error)
                # Or they could be forgotten while their leases run.
                self._seen[lease_seconds].update(batch, workers)
