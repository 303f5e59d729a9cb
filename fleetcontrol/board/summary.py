"""How one scope is doing, with everything below it: what the lead and the bar say."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.verdicts.observers import MAY_CHANGE, with_backlog
from fleetcontrol.verdicts.tally import Tally, tallies
from fleetcontrol.workers.continuing import with_continuing
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import Verdict

# In percent of the bar, so that one worker in ten thousand can still be seen.
_THINNEST = 2


@dataclass(frozen=True)
class Segment:
    verdict: Verdict
    count: int
    start: float
    width: float

    @property
    def words(self) -> str:
        several = self.verdict == Verdict.CLAIMED and self.count > 1
        return f"{self.count:,} {'say they stopped' if several else self.verdict.label}"


@dataclass(frozen=True)
class Summary:
    standing: Standing
    tally: Tally
    halted_below: int
    backlog: bool = False
    # The narrow halts in force on its chain or below it, and how many of those miss what they name.
    narrow: frozenset[Record] = frozenset()
    misfits: int = 0
    continuing: bool = False

    @property
    def has_a_halt(self) -> bool:
        return bool(self.standing.halt or self.halted_below or self.narrow)

    @property
    def partly_halted(self) -> bool:
        return self.has_a_halt and not self.standing.halt

    @property
    def tone(self) -> str:
        """No tone says "all clear": the best that a halt can be is accounted for."""
        counts = self.tally.counts
        if counts[Verdict.CONTRADICTED] or counts[Verdict.OVERDUE]:
            return "alarm"
        if not self.has_a_halt:
            return "calm"
        in_doubt = self.backlog or self.misfits or self.continuing
        return "caution" if self.tally.unaccounted or not self.tally.expected or in_doubt else "held"

    @property
    def accounting(self) -> str:
        """The second half of the lead."""
        tally, counts = self.tally, self.tally.counts
        if not self.has_a_halt:
            return f"{_workers(tally.total)} on the roster." if tally.total else "No workers are known here."
        if not tally.expected:
            return "No halted workers are known, so nothing is confirmed stopped."
        claimed = counts[Verdict.CLAIMED]
        parts = {
            "says it stopped" if claimed == 1 else "say they stopped": claimed,
            "held at the gateway": counts[Verdict.HELD],
            "seen to end": counts[Verdict.ENDED],
            "vouched for": counts[Verdict.ATTESTED],
            "fenced": counts[Verdict.FENCED],
            "running": counts[Verdict.RUNNING],
        }
        lead = f"{tally.unaccounted:,} of {tally.expected:,} unaccounted for"
        waiting = f" {MAY_CHANGE}" if self.backlog else ""
        if self.misfits:
            some = "a narrow halt misses what it names" if self.misfits == 1 else "narrow halts miss what they name"
            waiting += f" That is no all-clear: {some}."
        return "; ".join([lead, *(f"{count:,} {words}" for words, count in parts.items() if count)]) + f".{waiting}"

    @property
    def segments(self) -> list[Segment]:
        present = [(verdict, self.tally.counts[verdict]) for verdict in Verdict if self.tally.counts[verdict]]
        shares = [max(100 * count / self.tally.total, _THINNEST) for _, count in present]
        scale = 100 / sum(shares) if shares else 0
        return [
            Segment(verdict, count, round(sum(shares[:index]) * scale, 2), round(shares[index] * scale, 2))
            for index, (verdict, count) in enumerate(present)
        ]


def summaries(roster: Roster, misfits: Iterable[Record] = ()) -> dict[int, Summary]:
    """By scope id and in tree order."""
    counted = tallies(roster)
    halted = [each for each in roster.standings.values() if each.halt and not each.scope.retired_at]
    below = Counter(scope.pk for standing in halted for scope in standing.chain[:-1])
    behind, unseen = with_backlog(roster), with_continuing(roster)
    narrow = defaultdict[int, set[Record]](set)
    for standing in roster.standings.values():
        for scope in standing.chain if standing.narrow else ():
            narrow[scope.pk].update(standing.narrow)
    missing = set(misfits)
    return {
        pk: Summary(
            standing,
            counted[pk],
            below[pk],
            pk in behind,
            frozenset(narrow[pk]),
            len(narrow[pk] & missing),
            pk in unseen,
        )
        for pk, standing in roster.standings.items()
    }


def _workers(count: int) -> str:
    return f"{count:,} worker{'' if count == 1 else 's'}"
