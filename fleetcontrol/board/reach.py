"""Whom a decision would touch, for its confirmation."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import Count

from fleetcontrol.epochs.models import Record
from fleetcontrol.reconciliation.verdicts import unaccounted
from fleetcontrol.workers.roster import Roster


@dataclass(frozen=True)
class Reach:
    """`freed` and `remaining` say what lifting `lifted` would do: the workers let go, and the records that stay."""

    workers: int
    scopes: int
    unaccounted: int
    freed: int
    remaining: Sequence[Record]

    @property
    def still_halted(self) -> int:
        return self.workers - self.freed


def reach_of(roster: Roster, lifted: Record | None = None) -> Reach:
    by_scope = dict(roster.workers().values_list("scope_id").annotate(Count("pk")))
    held = {pk for pk, each in roster.standings.items() if any(r.halts and r != lifted for r in each.records)}
    return Reach(
        workers=sum(by_scope.values()),
        scopes=len(by_scope),
        unaccounted=unaccounted(roster).count() if lifted else 0,
        freed=sum(count for pk, count in by_scope.items() if pk not in held),
        remaining=[record for record in roster.in_force() if record != lifted],
    )
