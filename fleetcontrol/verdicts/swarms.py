"""Nested swarms: who is below each worker. A parent's claim covers none of them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from fleetcontrol.verdicts.verdict import BY_RANK, judged, worst_first
from fleetcontrol.workers.ancestry import with_ancestors
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED


@dataclass(frozen=True)
class Below:
    """A worker's descendants on the roster, at any depth."""

    total: int
    unaccounted: int


@dataclass(frozen=True)
class Place:
    """A row of the tree."""

    pk: int
    level: int


class Swarms:
    """The families of a roster, which must hold all the scopes below its own. It takes two queries at most."""

    def __init__(self, roster: Roster) -> None:
        children = list(judged(roster).exclude(parent=None).values_list("pk", "parent_id", "rank"))
        self._ranks = {pk: rank for pk, _, rank in children}
        self._parents: dict[int, int | None] = {pk: parent for pk, parent, _ in children}
        # A parent that has left the roster still joins its children to those above it.
        above_all = with_ancestors({parent for _, parent, _ in children} - self._ranks.keys())
        self._parents |= {each.pk: each.parent_id for each in above_all if each.scope_id in roster.standings}
        self._total: Counter[int] = Counter()
        self._unaccounted: Counter[int] = Counter()
        for pk, rank in self._ranks.items():
            above = list(self._above(pk))
            self._total.update(above)
            self._unaccounted.update(above if BY_RANK[rank] in UNACCOUNTED else ())

    def below(self, pk: int) -> Below:
        return Below(self._total[pk], self._unaccounted[pk])

    def tree(self, top: int | None = None) -> list[Place]:
        """Each parent before its children, and the worst branch first. Workers with no family are left out."""
        children = defaultdict(list)
        for pk in sorted(self._parents, key=lambda pk: (-self._missing(pk), pk)):
            children[next(self._above(pk), None)].append(pk)

        def branch(pk: int, level: int) -> Iterator[Place]:
            yield Place(pk, level)
            for child in children[pk]:
                yield from branch(child, level + 1)

        tops = [top] if top else [pk for pk in children[None] if self._total[pk]]
        return [place for pk in tops for place in branch(pk, 0)]

    def _missing(self, pk: int) -> int:
        return self._unaccounted[pk] + (pk in self._ranks and BY_RANK[self._ranks[pk]] in UNACCOUNTED)

    def _above(self, pk: int) -> Iterator[int]:
        while (parent := self._parents[pk]) is not None and parent in self._parents:
            yield (pk := parent)


_known: WeakKeyDictionary[Roster, Swarms] = WeakKeyDictionary()


def swarms_of(roster: Roster) -> Swarms:
    """Worked out once for each roster, however many of its rows ask."""
    if roster not in _known:
        _known[roster] = Swarms(roster)
    return _known[roster]


def workers_at(roster: Roster, places: Collection[Place]) -> dict[int, Worker]:
    """By id. Those on the roster have their verdict."""
    pks = [place.pk for place in places]
    rows = Worker.objects.select_related("scope", "ack").in_bulk(pks)
    return rows | {row.pk: row for row in worst_first(judged(roster).filter(pk__in=pks))}
