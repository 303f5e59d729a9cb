"""Keeping counts bounded: they are merged into minutes, then into hours, and then dropped."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Min, Q, QuerySet

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.writing import write
from fleetcontrol.guard.counting import LARGEST
from fleetcontrol.scopes.names import covers
from fleetcontrol.tripwires.models import Each, Firing, Measure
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
_MERGES_PER_SWEEP, _MERGES_PER_WRITE = 250, 25


def tidy_counts() -> None:
    """The sweep's step. It does a bounded part of what is due, and the next goes on."""
    now = clock.now()
    for seconds, age, into in _STAGES:
        due, room = Count.objects.filter(seconds=seconds, at__lt=_start(now - age, into)), _MERGES_PER_SWEEP
        while room > 0 and (first := due.aggregate(first=Min("at"))["first"]):
            room -= _merge(_start(first, into), seconds, into)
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


class _Row(NamedTuple):
    id: int
    seconds: int
    at: datetime
    total: float
    by: dict[str, int]


def _merge(start: datetime, seconds: int, into: int) -> int:
    """Make one row of each of some scopes' counts in this minute or hour, with any made before. Returns how many."""
    span = Count.objects.filter(at__gte=start, at__lt=start + timedelta(seconds=into))
    series = span.filter(seconds=seconds).values_list("scope", "scope__name", "name").distinct()[:_MERGES_PER_WRITE]
    wires = list(live_tripwires().filter(Q(each=Each.WORKER) | Q(measure=Measure.REPEATS)))
    merged, read = [], set[tuple[int, int]]()
    for scope_id, scope, name in series:
        found: Any = span.filter(scope=scope_id, name=name, seconds__in=(seconds, into)).order_by("pk")
        if rows := [_Row(*row) for row in found.values_list(*_Row._fields)]:
            watching = (wire for wire in wires if name in wire.names and covers(wire.scope.name, scope))
            needed = any(start + timedelta(seconds=into) > clock.now() - wire.window for wire in watching)
            merged.append(_merged(rows, into, MANY if needed else FEW))
            read |= {row[:2] for row in rows}
    with write(bulk=True):
        parts = Count.objects.filter(pk__in=bulk.among(pk for pk, _ in read))
        if set(parts.values_list("pk", "seconds")) == read:  # Or another sweeper has got there first.
            parts.exclude(pk__in=[row.id for row in merged]).delete()
            bulk.update(Count, merged, _Row._fields[1:])
    return max(len(merged), 1)


def _merged(rows: list[_Row], seconds: int, users: int) -> _Row:
    """It keeps the earliest time and id, so it never counts for longer than it should, nor looks new."""
    by = Counter[str]()
    for row in rows:
        by.update(row.by)
    biggest = {user: min(amount, LARGEST) for user, amount in by.most_common(users)}
    return _Row(rows[0].id, seconds, min(row.at for row in rows), sum(row.total for row in rows), biggest)
