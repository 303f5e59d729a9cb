"""What a link says upstream: counts, and whether they amount to a claim. Never a name."""

from dataclasses import asdict, dataclass
from typing import Any

from fleetcontrol.epochs.models import State
from fleetcontrol.federation.models import Upstream
from fleetcontrol.reconciliation.tally import roster_under, tallies


@dataclass(frozen=True)
class Report:
    enforced_epoch: int
    believes_stopped: bool
    counts: dict[str, int]

    def as_ack(self, seq: int) -> dict[str, Any]:
        return asdict(self) | {"seq": seq, "last_completed_action": "", "stop_log_ref": ""}


def report_of(link: Upstream) -> Report:
    """The mirrored record is among those that each worker owes an answer to. No workers is not an all-clear."""
    tally = tallies(roster_under(link.scope.name))[link.scope_id]
    stopped = link.state != State.RUN and tally.total == tally.expected > 0 and not tally.unaccounted
    return Report(link.ack_epoch, stopped, tally.by_name())
