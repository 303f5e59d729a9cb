"""What a worker reads, and the note that it has been in contact."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import msgspec

from fleetcontrol import bulk
from fleetcontrol.audit.writing import write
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
    longest_hold: float
    body: bytes

    @classmethod
    def of(cls, standing: Standing) -> "Feed":
        body = {
            "scope": standing.scope.name,
            "stop_epoch": standing.stop_epoch,
            "state": standing.state,
            "lease_seconds": standing.policy.lease_seconds,
            "records": [record.as_published() for record in standing.records],
        }
        # A worker is seen only when it calls, so one that was held for too long would be forgotten as silent.
        longest_hold = min(MAX_WAIT, standing.policy.lease_seconds / 3, standing.policy.forget_after_seconds / 3)
        return cls(standing.stop_epoch, standing.state, longest_hold, msgspec.json.encode(body))

    def hold_seconds(self, after: int | None, wait: float) -> float:
        """How long a request may be held for news."""
        return min(wait, self.longest_hold) if after == self.stop_epoch else 0


def note_contact(rows: Collection[int], at: datetime) -> None:
    """Heartbeats overwrite one column and add no history, so an idle fleet does not grow the database."""
    with write(bulk=True):
        Worker.objects.filter(pk__in=bulk.among(rows)).exclude(last_seen__gte=at).update(last_seen=at)
