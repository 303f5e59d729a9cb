"""Taking guards' reports of use, and telling each guard when to report again."""

import time
from collections.abc import Sequence

import msgspec

from fleetcontrol.tripwires.models import Measure, Tripwire
from fleetcontrol.tripwires.tripping import check_after_use
from fleetcontrol.workers.usage import UseReport, store_use

# The calls that one server process asks for. Past that, reports wait longer, and in the end ride on polls.
REPORTS_PER_SECOND = 10
# The least and the most seconds that a count waits. With no tripwire over it, it is only for the board.
_WATCHED, _UNWATCHED = (0.25, 30.0), (2.0, 60.0)
# A worker that has used this part of a limit since its last report does not wait.
_PART = 4
_ACTIVE_FOR_SECONDS = 90


class Reporters:
    """Roughly how many workers have reported to this process lately."""

    def __init__(self) -> None:
        self._now, self._before, self._turns_at = set[int](), 0, 0.0

    def count_with(self, workers: set[int]) -> int:
        if (now := time.monotonic()) > self._turns_at:
            self._before = len(self._now) if now < self._turns_at + _ACTIVE_FOR_SECONDS else 0
            self._now, self._turns_at = set(), now + _ACTIVE_FOR_SECONDS
        self._now |= workers
        return max(len(self._now), self._before)


_reporters = Reporters()


def take_reports(batch: Sequence[tuple[int, UseReport]]) -> list[bytes]:
    """Store and check reports, each with its worker's row. Returns each one's receipt, as JSON."""
    scopes = store_use(batch)
    wait = _reporters.count_with(set(scopes)) / REPORTS_PER_SECOND
    receipts = {scope: _receipt(wires, wait) for scope, wires in check_after_use(set(scopes.values())).items()}
    return [receipts[scopes[pk]] for pk, _ in batch]


def _receipt(wires: list[Tripwire], wait: float) -> bytes:
    least, most = _WATCHED if wires else _UNWATCHED
    sooner_at: dict[str, int] = {}
    for wire in sorted(wires, key=lambda wire: -wire.most):
        name = Measure.ACTIONS.value if len(wire.names) > 1 else wire.names[0]
        sooner_at[name] = max(wire.most // _PART, 1)
    within = max(min([wait, most, *(wire.per_seconds / 2 for wire in wires)]), least)
    return msgspec.json.encode({"stored": True, "within_seconds": within, "sooner_at": sooner_at})
