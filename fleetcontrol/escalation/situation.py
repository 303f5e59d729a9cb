"""How each halt stands, counted by scope in one query."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from django.db.models import Case, QuerySet, When
from django.utils.functional import cached_property

from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.notifications.models import Delivery
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import covers
from fleetcontrol.verdicts.tally import Tally, halted_roster, roster_under
from fleetcontrol.verdicts.verdict import BY_RANK, judged
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict


@dataclass
class Part:
    """The halted workers of one scope that have the same standing."""

    standing: Standing
    tally: Tally = field(default_factory=Tally)
    # Those that are contradicted, or unaccounted for past `escalate_at`.
    alarming: int = 0
    late: int = 0

    @property
    def name(self) -> str:
        return self.standing.scope.name

    @property
    def has_missed_any(self) -> bool:
        return bool(self.alarming or self.late or self.tally.counts[Verdict.OVERDUE])


@dataclass
class Situation:
    """How one halt stands. It has no `parts` once it has ended everywhere."""

    halt_epoch: int
    whole: Roster
    everywhere: dict[int, list[Part]]

    @property
    def parts(self) -> list[Part]:
        return self.everywhere.get(self.halt_epoch, [])

    def deliveries(self) -> QuerySet[Delivery]:
        """What those on call have been sent about this halt."""
        return Delivery.objects.filter(halt_epoch=self.halt_epoch)

    @cached_property
    def scope(self) -> Scope:
        """Where the halt began."""
        return Record.objects.select_related("scope").get(pk=self.halt_epoch).scope

    def under(self, view: Scope) -> list[Part]:
        return [part for part in self.parts if covers(view.name, part.name)]

    def holds(self, scope: Scope) -> bool:
        """Whether the halt still holds this scope itself, and not only some below it."""
        return any(part.standing.scope == scope for part in self.parts)

    def tally(self, view: Scope) -> Tally:
        return total(self.under(view))

    def roster(self, view: Scope) -> Roster:
        return self.whole.part(
            lambda each: each.halt and each.halt.epoch == self.halt_epoch and covers(view.name, each.scope.name)
        )

    def unaccounted_in_other_halts(self, view: Scope) -> int:
        others = (part for epoch, parts in self.everywhere.items() if epoch != self.halt_epoch for part in parts)
        return total(part for part in others if covers(view.name, part.name)).unaccounted


def total(parts: Iterable[Part]) -> Tally:
    tally = Tally()
    for part in parts:
        tally.counts.update(part.tally.counts)
    return tally


def situations(also: Iterable[int] = (), roster: Roster | None = None) -> dict[int, Situation]:
    """The situation of each halt on the roster, by default everyone's, and `also` of these, which may have ended."""
    roster = roster or halted_roster()
    everywhere = defaultdict(list)
    for part in _count(roster) if roster else ():
        if part.standing.halt:
            everywhere[part.standing.halt.epoch].append(part)
    return {epoch: Situation(epoch, roster, everywhere) for epoch in sorted({*everywhere, *also})}


def situation_now(halt_epoch: int, scope: Scope) -> Situation:
    """One halt's situation, read afresh for a write that acts on it."""
    return situations([halt_epoch], roster_under(scope.name))[halt_epoch]


def _count(roster: Roster) -> Iterable[Part]:
    parts = {id(standing): Part(standing) for standing in roster.each()}
    rows = judged(roster).annotate(past=Case(When(roster.missed("escalate_at"), then=True), default=False))
    for standing, rank, past, late, count in roster.count(rows, "rank", "past", "late"):
        part, verdict = parts[id(standing)], BY_RANK[rank]
        part.tally.counts[verdict] += count
        part.alarming += count * (verdict == Verdict.CONTRADICTED or (past and verdict in UNACCOUNTED))
        part.late += count * late
    return parts.values()
