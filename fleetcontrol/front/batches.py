"""Committing acknowledgements and last-seen times in batches."""

import asyncio
import logging
from collections import deque
from itertools import islice

from django.db import Error
from django.utils import timezone

from fleetcontrol.api.errors import database_unavailable
from fleetcontrol.front.threads import DatabaseThread
from fleetcontrol.refusals import Refusal
from fleetcontrol.workers.acks import store_acks
from fleetcontrol.workers.claims import Claim
from fleetcontrol.workers.feed import note_contact

logger = logging.getLogger(__name__)

# Small, because a publish may have to wait for one.
ACKS_PER_BATCH = 250
CONTACTS_PER_BATCH = 2000
CONTACT_SECONDS = 0.5


class Batches:
    def __init__(self) -> None:
        self._thread = DatabaseThread("front-writer")
        self._acks: deque[tuple[int, Claim, asyncio.Future[Refusal | None]]] = deque()
        self._waiting = asyncio.Event()
        self._seen: set[int] = set()

    async def store(self, worker: int, claim: Claim) -> Refusal | None:
        """Returns once it is durable, or with the reason that it is not."""
        future: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        self._acks.append((worker, claim, future))
        self._waiting.set()
        return await future

    def saw(self, worker: int) -> None:
        self._seen.add(worker)

    async def commit(self) -> None:
        try:
            await asyncio.gather(self._commit_acks(), self._commit_contacts())
        finally:
            self._thread.close()

    async def _commit_acks(self) -> None:
        while True:
            await self._waiting.wait()
            batch = [self._acks.popleft() for _ in range(min(len(self._acks), ACKS_PER_BATCH))]
            if not self._acks:
                self._waiting.clear()
            try:
                refusals = await self._thread.run(store_acks, [(worker, claim) for worker, claim, _ in batch])
            except Exception as error:
                logger.warning("Cannot store acknowledgements: %s", error, exc_info=not isinstance(error, Error))
                refusals = [database_unavailable()] * len(batch)
            for (_, _, future), refusal in zip(batch, refusals, strict=True):
                if not future.done():
                    future.set_result(refusal)

    async def _commit_contacts(self) -> None:
        while True:
            since = timezone.now()
            await asyncio.sleep(CONTACT_SECONDS)
            seen, self._seen = iter(self._seen), set()
            while batch := list(islice(seen, CONTACTS_PER_BATCH)):
                try:
                    await self._thread.run(note_contact, batch, since)
                except Error as error:
                    logger.warning("Cannot note which workers are in contact: %s", error)
