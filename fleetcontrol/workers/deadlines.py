"""When workers' deadlines fall, for countdowns. `Roster.missed` is the same rule, as a filter."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Min, QuerySet
from django.db.models.functions import Greatest

from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster


@dataclass(frozen=True)
class Deadlines:
    ack_required_by: datetime
    escalate_at: datetime


def earliest_deadlines(roster: Roster, workers: QuerySet[Worker]) -> Deadlines | None:
    """The earliest of each deadline that any of these workers has yet to meet, in two queries."""
    entered = roster.owes_entry()
    by_scope = list(
        workers.order_by()
        .values("scope_id")
        .annotate(
            after=Min(Greatest("deadlines_met", "enrolled_epoch")),
            ack=Min("entry_ack_required_by", filter=entered),
            escalate=Min("entry_escalate_at", filter=entered),
        )
    )
    unmet = [Deadlines(row["ack"], row["escalate"]) for row in by_scope if row["ack"]]
    # For each scope that can hold a record, the lowest epoch on it that binds one of these workers.
    binding: dict[int, int] = {}
    for row in by_scope:
        standing = roster.standings[row["scope_id"]]
        if standing.halt:
            lowest = max(row["after"] + 1, standing.halt.epoch)
            binding |= {scope.pk: min(lowest, binding.get(scope.pk, lowest)) for scope in standing.chain}
    records = roster.halting_records().filter(stop_epoch__gte=min(binding.values(), default=0), scope_id__in=binding)
    for scope, epoch, *times in records.values_list("scope_id", "stop_epoch", "ack_required_by", "escalate_at"):
        if epoch >= binding[scope]:
            unmet.append(Deadlines(*times))
    return _earliest(unmet) if unmet else None


def _earliest(unmet: Sequence[Deadlines]) -> Deadlines:
    return Deadlines(min(each.ack_required_by for each in unmet), min(each.escalate_at for each in unmet))
