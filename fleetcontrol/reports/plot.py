"""Workers accounted for over time, as the outlines of a plot that is 100 wide and 100 high."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate

from fleetcontrol.epochs.models import Record
from fleetcontrol.reports.conduct import Conduct
from fleetcontrol.workers.verdicts import Verdict

_COLUMNS = 400
# Each layer includes those in front of it, which are drawn after it.
_LAYERS = {
    Verdict.CLAIMED: {Verdict.CLAIMED, Verdict.ATTESTED, Verdict.FENCED},
    Verdict.ATTESTED: {Verdict.ATTESTED, Verdict.FENCED},
    Verdict.FENCED: {Verdict.FENCED},
}


@dataclass(frozen=True)
class Mark:
    words: str
    x: float
    seconds: float
    accounted: int | None


@dataclass(frozen=True)
class Plot:
    seconds: float
    # Where the halt ended, or has got to. Nothing is drawn beyond it.
    edge: float
    layers: dict[str, str]
    deadlines: list[Mark]


def plot(record: Record, rows: Sequence[Conduct], until: datetime) -> Plot:
    """It runs to the later of the deadlines and the last change, however long the halt then went on."""
    start = record.effective_at
    changed = [at for row in rows for at, _ in _steps(row, _LAYERS[Verdict.CLAIMED])]
    length = max(max(record.escalate_at, record.ack_required_by, *changed) - start, timedelta(seconds=1)) * 1.08
    edge = min((until - start) / length, 1) * 100
    layers = {}
    for name, verdicts in _LAYERS.items():
        moves = [0] * (_COLUMNS + 1)
        for at, move in (step for row in rows for step in _steps(row, verdicts)):
            moves[min(max(int((at - start) / length * _COLUMNS), 0), _COLUMNS)] += move
        layers[name.value] = _outline(list(accumulate(moves)), len(rows), edge)
    deadlines = [
        Mark(words, round((at - start) / length * 100, 2), (at - start).total_seconds(), _accounted(rows, at, until))
        for words, at in (("Acknowledgements due", record.ack_required_by), ("Escalation due", record.escalate_at))
    ]
    return Plot(length.total_seconds(), round(edge, 2), layers, deadlines)


def _steps(row: Conduct, verdicts: Collection[str]) -> list[tuple[datetime, int]]:
    """When it came to have one of these verdicts (1), or ceased to (-1)."""
    steps, inside = [], False
    for at, verdict in row.verdicts:
        if (verdict in verdicts) != inside:
            inside = not inside
            steps.append((at, 1 if inside else -1))
    return steps


def _accounted(rows: Sequence[Conduct], moment: datetime, until: datetime) -> int | None:
    if moment > until:
        return None
    return sum(move for row in rows for at, move in _steps(row, _LAYERS[Verdict.CLAIMED]) if at <= moment)


def _outline(counts: list[int], total: int, edge: float) -> str:
    path, before = ["M0 100"], 0
    for column, count in enumerate(counts):
        if count != before:
            path.append(f"H{min(column * 100 / _COLUMNS, edge):.2f}V{100 - count * 100 / total:.2f}")
            before = count
    return "".join([*path, f"H{edge:.2f}V100Z"])
