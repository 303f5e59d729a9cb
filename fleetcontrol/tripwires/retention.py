"""Keeping counts bounded: they are merged into minutes, then into hours, and then dropped."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Min, QuerySet

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.writing import write
from fleetcontrol.guard.counting import LARGEST
from fleetcontrol.scopes.names import covers
from fleetcontrol.tripwires.models import Each, Firing, Measure, Tripwire
from fleetcontrol.tripwires.wires import LONGEST_WINDOW, live_tripwires
from fleetcontrol.workers.models import Count, LastReport

EXACT_FOR = timedelta(minutes=10)
BY_THE_MINUTE_FOR = timedelta(days=3)
KEPT_FOR = timedelta(seconds=LONGEST_WINDOW, days=1)
# A process that is silent for longer, with a report that it never saw confirmed, could have that counted twice.
REPORTS_KEPT_FOR = timedelta(days=7)
# Of the biggest users in a merged row. The many are for a tripwire that needs to tell them apart.
FEW, MANY = 20, 1000
# Rows that span so many seconds are merged, at this age, into ones that span so many.
_STAGES = ((0, EXACT_FOR, 60), (60, BY_THE_MINUTE_FOR, 3600))
_ROWS_PER_SWEEP = 2000
_MERGES_PER_WRITE = 25


def tidy_counts() -> None:
    """The sweep's step. It does a bounded part of what is due, and the next goes on."""
    now = clock.now()
    for seconds, age, into in _STAGES:
        due = Count.objects.filter(seconds=seconds, at__lt=_start(now - age, into))
        # Whole minutes or hours, so that each is merged once.
        if (firsts := list(due.order_by("at").values_list("at", flat=True)[:_ROWS_PER_SWEEP])) != []:
            _merge(due.filter(at__lt=_start(firsts[-1], into) + timedelta(seconds=into)), seconds, into)
    for rows, column, age in _expiring():
        if old := list(rows.filter(**{f"{column}__lte": now - age}).values_list("pk", flat=True)[:_ROWS_PER_SWEEP]):
            with write(bulk=True):
                rows.filter(pk__in=bulk.among(old), **{f"{column}__lte": now - age}).delete()


def tidying_times() -> Iterator[datetime]:
    for seconds, age, into in _STAGES:
        if first := Count.objects.filter(seconds=seconds).aggregate(first=Min("at"))["first"]:
            yield _start(first, into) + timedelta(seconds=into) + age
    for rows, column, age in _expiring():
        if first := rows.aggregate(first=Min(column))["first"]:
            yield first + age


def _expiring() -> list[tuple[QuerySet[Any], str, timedelta]]:
    return [
        (Count.objects.filter(seconds=_STAGES[-1][-1]), "at", KEPT_FOR),
        (LastReport.objects.all(), "at", REPORTS_KEPT_FOR),
        (Firing.objects.all(), "heard_at", KEPT_FOR),
    ]


def _start(moment: datetime, seconds: int) -> datetime:
    return moment.replace(microsecond=0) - timedelta(seconds=int(moment.timestamp()) % seconds)


def _merge(due: QuerySet[Count], seconds: int, into: int) -> None:
    """A merged row keeps its earliest time and id: it never counts for longer than it should, nor looks new."""
    groups = defaultdict(list)
    for row in due.select_related("scope").order_by("pk"):
        groups[row.scope_id, row.name, _start(row.at, into)].append(row)
    wires, listed = list(live_tripwires()), list(groups.values())
    for start in range(0, len(listed), _MERGES_PER_WRITE):
        batch = listed[start : start + _MERGES_PER_WRITE]
        merged = [_merged(rows, into, wires) for rows in batch]
        with write(bulk=True):
            parts = Count.objects.filter(pk__in=bulk.among(row.pk for rows in batch for row in rows), seconds=seconds)
            if parts.count() != sum(map(len, batch)):
                return  # Another sweeper has got there first.
            bulk.update(Count, merged, ["at", "seconds", "total", "by"])
            parts.delete()


def _merged(rows: list[Count], seconds: int, wires: list[Tripwire]) -> Count:
    by, first = Counter[str](), rows[0]
    for row in rows:
        by.update(row.by)
    needed = any(
        (wire.each == Each.WORKER or wire.measure == Measure.REPEATS)
        and first.at > clock.now() - wire.window
        and first.name in wire.names
        and covers(wire.scope.name, first.scope.name)
        for wire in wires
    )
    biggest = {user: min(amount, LARGEST) for user, amount in by.most_common(MANY if needed else FEW)}
    at, total = min(row.at for row in rows), sum(row.total for row in rows)
    return Count(pk=first.pk, at=at, seconds=seconds, total=total, by=biggest)
