"""What a worker reads, and the note that it has been in contact."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Protocol

import msgspec
from django.db.models import Value
from django.db.models.functions import Coalesce, Greatest

from fleetcontrol.audit import bulk
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.only import Member
from fleetcontrol.epochs.standing import Spell, Standing, state_under
from fleetcontrol.workers.models import Worker

MAX_WAIT = 30
NONCE = re.compile(r"^[!-~]{1,200}$")
# How often a server process looks for what the others have committed.
REREAD_SECONDS = 0.1
# It answers from no view of the database that is older than this.
TRUSTED_SECONDS = 1.0


@dataclass(frozen=True)
class Feed:
    """An answer to a poll."""

    stop_epoch: int
    state: str
    lease_seconds: int
    body: bytes
    halts: bool

    @classmethod
    def of(cls, standing: Standing, epoch: int, *, understands: bool) -> "Feed":
        body = feed_body(standing, epoch, understands=understands)
        return cls(
            epoch, body["state"], standing.policy.lease_seconds, msgspec.json.encode(body), body["state"] != State.RUN
        )

    def is_behind(self, after: int | None) -> bool:
        """Whether a worker knows of a later epoch, as it would once the database had been restored."""
        return (after or 0) > self.stop_epoch

    def hold_seconds(self, after: int | None, wait: float) -> float:
        """How long a request may be held for news."""
        return longest_hold(wait, self.lease_seconds) if after == self.stop_epoch else 0


class Polling(Member, Protocol):
    @property
    def least_epoch(self) -> int: ...


class Feeds:
    """The feeds of one scope's workers. Most share one, which is made once."""

    def __init__(self, standing: Standing) -> None:
        self.standing = standing
        self._made: dict[tuple[int, int, bool], Feed] = {}

    def of(self, worker: Polling, *, understands: bool = False) -> Feed:
        own, epoch = self.standing.of(worker), max(self.standing.epoch_of(worker), worker.least_epoch)
        if (key := (id(own), epoch, understands)) not in self._made:
            self._made[key] = Feed.of(own, epoch, understands=understands)
        return self._made[key]

    def changed_since(self, earlier: "Feeds | None") -> Callable[[Member], bool] | None:
        """Tells the workers that may have news, if any may."""
        now = self.standing
        if earlier is None or (now.records, now.policy) != (earlier.standing.records, earlier.standing.policy):
            return lambda worker: True
        changed = Standing(spells=tuple(map(Spell, set(now.narrow) ^ set(earlier.standing.narrow))))
        return (lambda worker: changed.epoch_of(worker) > 0) if changed.spells else None


def state_to_serve(standing: Standing, *, understands: bool) -> str:
    """A worker that does not say that it `understands` a pause of some actions is served a plain one."""
    return state_under(record for record in standing.records if not understands or record.named.actions.are_all)


def feed_body(standing: Standing, epoch: int, *, understands: bool) -> dict[str, Any]:
    return {
        "scope": standing.scope.name,
        "stop_epoch": epoch,
        "state": state_to_serve(standing, understands=understands),
        "lease_seconds": standing.policy.lease_seconds,
        "forget_after_seconds": standing.policy.forgotten_after_seconds,
        "records": [record.as_published() for record in standing.records],
    }


def longest_hold(wait: float, lease_seconds: int) -> float:
    return min(wait, MAX_WAIT, lease_seconds / 3)


def note_contact(rows: Collection[int], at: datetime, lease_seconds: int = 0) -> None:
    """Heartbeats overwrite two columns and add no history, so an idle fleet does not grow the database."""
    with write(bulk=True):
        latest = {"last_seen": at, "lease_ends_at": at + timedelta(seconds=lease_seconds)}
        Worker.objects.filter(pk__in=bulk.among(rows)).update(
            **{name: Greatest(Coalesce(name, Value(moment)), Value(moment)) for name, moment in latest.items()}
        )
