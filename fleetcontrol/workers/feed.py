"""What a worker reads, and the note that it has been in contact."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.db.models import Value
from django.db.models.functions import Coalesce, Greatest

from fleetcontrol.audit import bulk
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.workers.models import Worker

MAX_WAIT = 30
NONCE = re.compile(r"^[!-~]{1,200}$")
# How often a server process looks for what the others have committed.
REREAD_SECONDS = 0.1
# It answers from no view of the database that is older than this.
TRUSTED_SECONDS = 1.0


@dataclass(frozen=True)
class Feed:
    """One scope's answer, the same for all its workers."""

    stop_epoch: int
    state: str
    lease_seconds: int
    body: bytes

    @classmethod
    def of(cls, standing: Standing) -> "Feed":
        body = msgspec.json.encode(feed_body(standing))
        return cls(standing.stop_epoch, standing.state, standing.policy.lease_seconds, body)

    @property
    def halts(self) -> bool:
        return self.state != State.RUN

    def is_behind(self, after: int | None) -> bool:
        """Whether a worker knows of a later epoch, as it would once the database had been restored."""
        return (after or 0) > self.stop_epoch

    def hold_seconds(self, after: int | None, wait: float) -> float:
        """How long a request may be held for news."""
        return longest_hold(wait, self.lease_seconds) if after == self.stop_epoch else 0


def feed_body(standing: Standing) -> dict[str, Any]:
    return {
        "scope": standing.scope.name,
        "stop_epoch": standing.stop_epoch,
        "state": standing.state,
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
