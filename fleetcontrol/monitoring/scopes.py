"""The figures for each scope that has series of its own. Every worker counts in just one."""

from dataclasses import dataclass, field

from django.db.models import Count

from fleetcontrol.epochs.models import strictness
from fleetcontrol.monitoring.accounting import accountings
from fleetcontrol.reconciliation.tally import Tally
from fleetcontrol.reconciliation.verdicts import BY_RANK, judged
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdicts import UNACCOUNTED

MAX_SCOPES = 100


@dataclass
class Figures:
    """Of one scope, and of those below it that have no series."""

    tally: Tally = field(default_factory=Tally)
    strictness: int = 0
    halt_seconds: float = 0
    # The epoch of the latest halt, and its time to account.
    accounting: tuple[int, float] | None = None


def figures_by_scope(roster: Roster, tops: list[str]) -> dict[str, Figures]:
    found = {name: Figures() for name in _labels(roster, tops)}
    counted_in = {
        pk: next(found[scope.name] for scope in reversed(standing.chain) if scope.name in found)
        for pk, standing in roster.standings.items()
    }
    for pk, standing in roster.standings.items():
        if standing.halt and not standing.scope.retired_at:
            figures, age = counted_in[pk], (roster.now - standing.halt.started_at).total_seconds()
            figures.strictness = max(figures.strictness, strictness(standing.state))
            figures.halt_seconds = max(figures.halt_seconds, age)
    unaccounted = set()
    for pk, rank, count in judged(roster).values_list("scope_id", "rank").annotate(Count("pk")):
        counted_in[pk].tally.counts[BY_RANK[rank]] += count
        if BY_RANK[rank] in UNACCOUNTED:
            unaccounted.add(pk)
    for each in accountings(roster, unaccounted):
        figures = counted_in[each.scope_id]
        figures.accounting = max(figures.accounting or (0, 0), (each.halt_epoch, each.seconds))
    return found


def _labels(roster: Roster, tops: list[str]) -> list[str]:
    """The highest scopes, and of those the oldest, so that adding one seldom moves another's workers."""
    live = [each for each in roster.standings.values() if not (each.scope.retired_at or each.scope.name in tops)]
    below = sorted(live, key=lambda each: (len(each.chain), each.scope.pk))[: max(MAX_SCOPES - len(tops), 0)]
    return sorted([*tops, *(each.scope.name for each in below)])
