"""Claims on recorded rows. A claim lapses soon unless its carrier renews it, so a killed carrier loses nothing."""

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta

from django.db.models import QuerySet
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.outbox.errands import Errand, J, Outcome

CLAIM = timedelta(seconds=6)
_CLAIMS_PER_WRITE = 50


def due(errand: Errand[J]) -> QuerySet[J]:
    now = timezone.now()
    return errand.rows().filter(due_at__lte=now).exclude(claimed_until__gt=now)


def claim(errand: Errand[J], busy: Counter[str]) -> list[J]:
    """Take what is due, in each lane that has room beside the `busy` attempts of this carrier."""
    wanted: list[int] = []
    for lane in due(errand).order_by().values_list("lane", flat=True).distinct():
        if (room := min(errand.lane_width - busy[lane], _CLAIMS_PER_WRITE - len(wanted))) > 0:
            wanted += due(errand).filter(lane=lane).order_by("failures", "pk").values_list("pk", flat=True)[:room]
    if not wanted:
        return []
    with write(bulk=True):
        rows = list(due(errand).filter(pk__in=wanted))
        for row in rows:
            row.tries, row.claimed_until = row.tries + 1, timezone.now() + CLAIM
            row.save(update_fields=["tries", "claimed_until"])
            errand.begin(row)
        return rows


def renew(rows: Iterable[J]) -> None:
    with write(bulk=True):
        for row in rows:
            _still_ours(row).update(claimed_until=timezone.now() + CLAIM)


def release(errand: Errand[J], claimed: J, outcome: Outcome) -> None:
    """Record the outcome, unless another carrier has taken the row over."""
    with write(bulk=True):
        if (row := _still_ours(claimed).first()) is None:
            errand.overtaken(claimed)
            return
        row.claimed_until, row.error = None, outcome.error
        row.failures = row.failures + 1 if outcome.error else 0
        if row.due_at == claimed.due_at:
            row.due_at = timezone.now() + errand.back_off(row.failures) if outcome.error else None
        errand.settle(row, outcome)
        row.save()


def _still_ours(row: J) -> QuerySet[J]:
    return type(row)._default_manager.filter(pk=row.pk, tries=row.tries)
