"""A halt's story in order, short enough to read however many workers it had."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Count, Max, Q, QuerySet, Window
from django.db.models.functions import RowNumber

from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.models import Record
from fleetcontrol.reports.conduct import Conduct
from fleetcontrol.reports.searching import PUBLISHED

_BOOKKEEPING = ("ack.stored", "verdicts.logged", "activity.stored", "delivery.recorded", "delivery.sent")
_FIRST_FEW = 8


@dataclass(frozen=True)
class Moment:
    """An entry, or something that `words` tell. With `last_at`, it stands for many of a kind."""

    at: datetime
    words: str = ""
    entry: Entry | None = None
    last_at: datetime | None = None


def timeline(record: Record, entries: QuerySet[Entry], rows: Sequence[Conduct], until: datetime) -> list[Moment]:
    moments = [*_from_entries(entries), *_claims(rows)]
    if record.halts:
        due = (("Acknowledgements were due", record.ack_required_by), ("Escalation was due", record.escalate_at))
        moments += [Moment(at, words) for words, at in due if at <= until]
    return sorted(moments, key=lambda moment: (moment.at, moment.entry.pk if moment.entry else 0))


def _from_entries(entries: QuerySet[Entry]) -> Iterator[Moment]:
    """Every record is told. Of any other kind of entry, the first few are, and the rest are counted."""
    numbered = entries.exclude(action__in=_BOOKKEEPING).annotate(
        nth=Window(RowNumber(), "action", "id"),
        count=Window(Count("id"), "action"),
        last_at=Window(Max("at"), "action"),
    )
    for entry in numbered.filter(Q(nth__lte=_FIRST_FEW) | PUBLISHED):
        if entry.nth == _FIRST_FEW < entry.count and entry.action != "epoch.published":
            yield Moment(entry.at, f"{entry.count - entry.nth + 1:,} more of {entry.action}", last_at=entry.last_at)
        else:
            yield Moment(entry.at, entry=entry)


def _claims(rows: Sequence[Conduct]) -> list[Moment]:
    said = sorted((row.stopped_at, row.worker_id) for row in rows if row.stopped_at)
    first = [Moment(at, f"The first worker said that it had stopped: {name}") for at, name in said[:1]]
    return first + [Moment(at, f"The last of {len(said):,} said so: {name}") for at, name in said[1:][-1:]]
