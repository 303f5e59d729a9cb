"""The list of halts in force, each with how many workers it reaches."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from django.http import HttpRequest

from fleetcontrol.board.pages import Paged, paged
from fleetcontrol.epochs.models import Record
from fleetcontrol.verdicts.tally import Tally
from fleetcontrol.verdicts.verdict import BY_RANK, judged
from fleetcontrol.workers.roster import Roster


@dataclass(frozen=True)
class Listed:
    """`tally` is a narrow record's own, and `misses` says that it fits nobody or names an unknown worker or tool."""

    record: Record
    tally: Tally
    misses: bool


def halts_listed(request: HttpRequest, roster: Roster, records: Sequence[Record], misfits: Collection[Record]) -> Paged:
    """In the given order, but with any that miss what they name first."""
    page = paged(request, sorted(records, key=lambda record: record not in misfits), size=10, parameter="halts")
    tallies = defaultdict[Record, Tally](Tally)
    if narrow := {record for record in page.rows if record.is_narrow}:
        reached = roster.part(lambda each: not narrow.isdisjoint(each.records))
        for standing, rank, count in reached.count(judged(reached), "rank"):
            for record in standing.records:
                tallies[record].counts[BY_RANK[rank]] += count
    return replace(page, rows=[Listed(record, tallies[record], record in misfits) for record in page.rows])
