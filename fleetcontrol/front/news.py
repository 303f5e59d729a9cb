"""One read of the database for a server process's view: what has changed, and what it does not know yet."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetcontrol.audit.listeners import ROUTINE
from fleetcontrol.audit.models import Entry, Head
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.scopes.secrets import hash_secret
from fleetcontrol.workers.feed import Feed
from fleetcontrol.workers.models import MAY_CALL, Worker

Position = tuple[int, str]


class Known(NamedTuple):
    """A worker that may call."""

    pk: int
    scope: str
    gate_closed: bool


@dataclass
class News:
    position: Position
    feeds_are_stale: bool = False
    workers_are_stale: bool = False
    stale_workers: set[int] = field(default_factory=set)
    workers: dict[str, Known] = field(default_factory=dict)
    feeds: dict[str, Feed] = field(default_factory=dict)


def read_news(since: Position, secrets: Collection[str], scopes: Collection[str]) -> News:
    """The chain is read first. Whatever commits after that is read early or not at all, and found again next time."""
    news = _changes(since)
    if by_hash := {hash_secret(secret): secret for secret in secrets}:
        rows = Worker.objects.filter(MAY_CALL, secret_hash__in=by_hash)
        for secret_hash, pk, scope, closed_at in rows.values_list("secret_hash", "pk", "scope__name", "gate_closed_at"):
            news.workers[by_hash[secret_hash]] = Known(pk, scope, closed_at is not None)
    wanted = {known.scope for known in news.workers.values()}
    if wanted := wanted.union(scopes) if news.feeds_are_stale else wanted.difference(scopes):
        news.feeds = {standing.scope.name: Feed.of(standing) for standing in standings_of(wanted).values()}
    return news


def _changes(since: Position) -> News:
    news = News(Head.objects.values_list("entry", "hash").get())
    if news.position == since:
        return news
    # A new process, or a database that has been swapped for another.
    if not Entry.objects.filter(pk=since[0], hash=since[1]).exists():
        news.feeds_are_stale = news.workers_are_stale = True
        return news
    entries = Entry.objects.filter(pk__gt=since[0], pk__lte=news.position[0]).exclude(action__in=ROUTINE)
    for pk, action, subject in entries.values_list("pk", "action", "subject"):
        news.feeds_are_stale |= action.startswith(("epoch.", "scope."))
        subjects = entries.get(pk=pk).details["subjects"] if action.startswith("fence.gate_") else [subject]
        news.stale_workers.update(int(each.removeprefix("worker:")) for each in subjects if each.startswith("worker:"))
    return news
