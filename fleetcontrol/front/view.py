"""One server process's cache of workers and feeds, and keeping it fresh."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db import Error
from django.db.models import QuerySet

from fleetcontrol.api.errors import database_unavailable
from fleetcontrol.audit.actions import ROUTINE, Action, Stale
from fleetcontrol.audit.chain import head
from fleetcontrol.audit.listeners import listening, wait_for_other_processes
from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.prepared import Parameter, prepared
from fleetcontrol.audit.writing import snapshot
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.front.batches import DatabaseThread
from fleetcontrol.front.scheduling import Scheduler, Waiting, settle
from fleetcontrol.scopes.tokens import hash_secret
from fleetcontrol.workers.feed import REREAD_SECONDS, TRUSTED_SECONDS, Feed, Feeds
from fleetcontrol.workers.models import MAY_CALL, Worker

logger = logging.getLogger(__name__)

Position = tuple[int, str]
PATIENCE_SECONDS = 3.0
_MAKING_STALE = [action for action in Action if action.makes_stale is not Stale.NOTHING]
_LOOKUPS_PER_READ = 2000


class Known(NamedTuple):
    """A worker that may call."""

    pk: int
    scope: str
    gate_closed: bool
    worker_id: str
    labels: dict[str, str]
    forebears: list[Any]
    is_gateway: bool
    least_epoch: int


@dataclass
class News:
    position: Position
    feeds_are_stale: bool = False
    keys_are_stale: bool = False
    workers_are_stale: bool = False
    stale_workers: set[int] = field(default_factory=set)
    workers: dict[str, Known] = field(default_factory=dict)
    feeds: dict[str, Feeds] = field(default_factory=dict)


def read_news(since: Position, secrets: Collection[str], scopes: Collection[str]) -> News:
    """Read what has changed, and these secrets' workers. A worker's epoch must agree with its scope's records."""
    if not secrets and head() == since:
        return News(since)
    with snapshot():
        news = _changes(since)
        if by_hash := {hash_secret(secret): secret for secret in secrets}:
            rows = Worker.objects.filter(MAY_CALL, secret_hash__in=by_hash)
            columns = ("secret_hash", "pk", "scope__name", "gate_closed_at", *Known._fields[3:])
            for secret_hash, pk, scope, closed_at, *traits in rows.values_list(*columns):
                news.workers[by_hash[secret_hash]] = Known(pk, scope, closed_at is not None, *traits)
        wanted = {known.scope for known in news.workers.values()}
        if wanted := wanted.union(scopes) if news.feeds_are_stale else wanted.difference(scopes):
            news.feeds = {standing.scope.name: Feeds(standing) for standing in standings_of(wanted).values()}
    return news


_entry_at = prepared(lambda number, hash: Entry.objects.filter(pk=number, hash=hash).values_list("pk"))


@prepared
def _making_stale(after: Parameter, last: Parameter) -> QuerySet[Entry, Any]:
    entries = Entry.objects.filter(pk__gt=after, pk__lte=last, action__in=_MAKING_STALE)
    return entries.values_list("action", "subject", "details__subjects")


def _changes(since: Position) -> News:
    news = News(head())
    if news.position == since:
        return news
    # A new process, or a database that has been swapped for another.
    if not _entry_at(*since):
        news.feeds_are_stale = news.workers_are_stale = True
        return news
    for action, subject, subjects in _making_stale(since[0], news.position[0]):
        if Action(action).makes_stale is Stale.FEEDS:
            news.feeds_are_stale = True
        elif Action(action).makes_stale is Stale.KEYS:
            news.keys_are_stale = True
        else:
            news.stale_workers.update(filter(None, map(Worker.pk_in, subjects or [subject])))
    return news


class View:
    """The process's cache of workers and feeds. All of it runs on the event loop, except the listeners."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._thread = DatabaseThread("front-reader")
        self._position: Position = (-1, "")
        self._workers: dict[str, Known] = {}
        self._secrets: dict[int, str] = {}
        self._feeds: dict[str, Feeds] = {}
        self._confirmed_at = self._committed_at = float("-inf")
        # Set, and replaced, by each read that finds something which a gateway's feed may show.
        self.next_change = asyncio.Event()
        self._due, self._asking = asyncio.Event(), Waiting[str]()
        self._parked: defaultdict[str, Waiting[Known]] = defaultdict(Waiting)

    async def lookup(self, secret: str, *, fresh: bool, understands: bool = False) -> tuple[Known, Feed] | None:
        """A worker and its feed, as of now if `fresh` and otherwise of the last second. None if it may not call."""
        trusted = self._confirmed_at > self._committed_at and self._confirmed_at > time.monotonic() - TRUSTED_SECONDS
        confirmed = (trusted and not fresh and secret in self._workers) or await self._confirm(secret)
        known = self._workers.get(secret)
        found = (known, self._feeds[known.scope].of(known, understands=understands)) if known else None
        # A halt that it knows of can only tighten, so it is served even then.
        if not (confirmed or (found and found[1].halts)):
            raise database_unavailable()
        return found

    def changed(self, worker: Known, seconds: float) -> asyncio.Future[bool]:
        """Settled when the worker's feed changes, or after so long."""
        return self._parked[worker.scope].add(worker, seconds)

    async def follow(self) -> None:
        """Read the database whenever someone asks or any process commits, and each second anyway."""
        loop = asyncio.get_running_loop()

        def committed() -> None:
            self._committed_at = time.monotonic()
            loop.call_soon_threadsafe(self._due.set)

        with self._thread, listening(committed, ignoring=ROUTINE):
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(0 if self._asking else TRUSTED_SECONDS):
                        await self._due.wait()
                self._due.clear()
                await self._read()

    async def follow_other_processes(self) -> None:
        thread = DatabaseThread("front-listener")
        with thread:
            while True:
                try:
                    await thread.run(self._until_out_of_date)
                except Error:
                    await asyncio.sleep(REREAD_SECONDS)
                self._due.set()

    def _until_out_of_date(self) -> None:
        """On the listener's thread. It returns in time for a read to keep the view trusted."""
        for _ in range(int(TRUSTED_SECONDS / REREAD_SECONDS) - 2):
            if wait_for_other_processes(REREAD_SECONDS) or head() != self._position:
                return

    def _confirm(self, secret: str) -> asyncio.Future[bool]:
        self._due.set()
        return self._asking.add(secret, PATIENCE_SECONDS)

    async def _read(self) -> None:
        started = time.monotonic()
        asking: dict[asyncio.Future[bool], str] = {}
        unknown: set[str] = set()
        for future, secret in self._asking.items():
            if secret not in self._workers:
                if len(unknown) == _LOOKUPS_PER_READ:
                    continue
                unknown.add(secret)
            asking[future] = secret
        try:
            news = await self._thread.run(read_news, self._position, unknown, set(self._feeds))
        except Exception as error:
            if self._confirmed_at > started - TRUSTED_SECONDS or not isinstance(error, Error):
                logger.warning("Cannot read the database: %s", error, exc_info=not isinstance(error, Error))
            confirmed = False
        else:
            self._apply(news)
            self._confirmed_at, confirmed = started, True
        for future, secret in asking.items():
            # One that this very read made stale waits for the next, which looks it up again.
            if not confirmed or secret in self._workers or secret in unknown:
                self._asking.pop(future, None)
                settle(future, confirmed)
        if not confirmed:
            await asyncio.sleep(REREAD_SECONDS)

    def _apply(self, news: News) -> None:
        self._position = news.position
        if news.feeds_are_stale or news.keys_are_stale or news.stale_workers:
            self.next_change.set()
            self.next_change = asyncio.Event()
        for pk in list(self._secrets) if news.workers_are_stale else news.stale_workers:
            self._workers.pop(self._secrets.pop(pk, ""), None)
        if news.feeds_are_stale:
            # Only a swapped database lacks a scope that was there before.
            for scope in self._feeds.keys() - news.feeds.keys():
                del self._feeds[scope]
        self._workers |= news.workers
        self._secrets |= {known.pk: secret for secret, known in news.workers.items()}
        for scope, feeds in news.feeds.items():
            earlier, self._feeds[scope] = self._feeds.get(scope), feeds
            # In a swapped database, the same epochs may be other records.
            if earlier and (has_news := feeds.changed_since(None if news.workers_are_stale else earlier)):
                # In the order of their rows, so that each batch of their answers changes few of the database's pages.
                parked = self._parked[scope]
                told = {future: worker.pk for future, worker in parked.items() if has_news(worker)}
                for future in told:
                    del parked[future]
                self._scheduler.tell(sorted(told, key=told.__getitem__))
