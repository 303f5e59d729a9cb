"""When workers' deadlines fall. `Roster.missed` is the same rule, as a filter."""

from collections.abc import Sequence

from django.db.models import F, Min, Q, QuerySet
from django.db.models.functions import Greatest

from fleetcontrol.epochs.models import Deadlines
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster


def earliest_deadlines(roster: Roster, workers: QuerySet[Worker]) -> Deadlines | None:
    """The earliest of each deadline that any of these workers has yet to meet, in two queries."""
    entered = Q(entry_owed__gte=roster.halt_epoch, deadlines_met__lt=F("entry_owed"))
    by_scope = (
        workers.order_by()
        .values_list("scope_id")
        .annotate(
            after=Min(Greatest("deadlines_met", "enrolled_epoch")),
            ack=Min("entry_ack_required_by", filter=entered),
            escalate=Min("entry_escalate_at", filter=entered),
        )
    )
    unmet = []
    for scope_id, after, ack, escalate in by_scope:
        unmet += roster.deadlines_after(roster.standings[scope_id], after)
        unmet += [Deadlines(ack, escalate)] if ack else []
    return _earliest(unmet)


def deadlines_of(row: Worker, roster: Roster, *, met: int) -> Deadlines | None:
    """The same for one row, at a time when it had met the deadlines of the records up to `met`."""
    standing = roster.standings[row.scope_id]
    unmet = roster.deadlines_after(standing, max(met, row.enrolled_epoch))
    if standing.halt and row.entry_owed >= max(standing.halt.epoch, met + 1):
        assert row.entry_ack_required_by
        assert row.entry_escalate_at
        unmet.append(Deadlines(row.entry_ack_required_by, row.entry_escalate_at))
    return _earliest(unmet)


def _earliest(unmet: Sequence[Deadlines]) -> Deadlines | None:
    if not unmet:
        return None
    return Deadlines(min(each.ack_required_by for each in unmet), min(each.escalate_at for each in unmet))
