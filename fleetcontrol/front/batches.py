"""Doing many requests' database work at once."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, TypeVar

from django.db import Error
from django.utils import timezone

from fleetcontrol.api.errors import database_unavailable
from fleetcontrol.front.threads import DatabaseThread
from fleetcontrol.refusals import Refusal
from fleetcontrol.workers.feed import note_contact

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Small, because a publish may have to wait for one.
REQUESTS_PER_BATCH = 250
CONTACTS_PER_BATCH = 2000
CONTACT_SECONDS = 0.5


class Batches(Generic[T]):
    """Whatever arrives while one batch is being committed makes up the next."""

    def __init__(self, commit: Callable[[Sequence[T]], list[Refusal | None]]) -> None:
        self._commit = commit
        self._thread = DatabaseThread(commit.__name__)
        self._queue: deque[tuple[T, asyncio.Future[Refusal | None]]] = deque()
        self._waiting = asyncio.Event()

    async def submit(self, item: T) -> Refusal | None:
        """Returns once its batch is durable."""
        future: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        self._queue.append((item, future))
        self._waiting.set()
        return await future

    async def run(self) -> None:
        with self._thread:
            while await self._waiting.wait():
                batch = [self._queue.popleft() for _ in range(min(len(self._queue), REQUESTS_PER_BATCH))]
                if not self._queue:
                    self._waiting.clear()
                try:
                    refusals = await self._thread.run(self._commit, [item for item, _ in batch])
                except Exception as error:
                    logger.warning("%s failed: %s", self._commit.__name__, error, exc_info=not isinstance(error, Error))
                    refusals = [database_unavailable()] * len(batch)
                for (_, future), refusal in zip(batch, refusals, strict=True):
                    if not future.done():
                        future.set_result(refusal)


class Contacts:
    """Last-seen times, which nobody waits for."""

    def __init__(self) -> None:
        self._thread = DatabaseThread("note_contact")
        self._seen: set[int] = set()

    def saw(self, worker: int) -> None:
        self._seen.add(worker)

    async def run(self) -> None:
        with self._thread:
            while True:
                await asyncio.sleep(CONTACT_SECONDS)
                seen, self._seen, now = iter(self._seen), set(), timezone.now()
                while batch := list(islice(seen, CONTACTS_PER_BATCH)):
                    try:
                        await self._thread.run(note_contact, batch, now)
                    except Error as error:
                        logger.warning("Cannot note which workers are in contact: %s", error)
