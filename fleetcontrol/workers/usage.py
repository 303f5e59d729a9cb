"""Storing what guards and gateways have counted. It decides nothing, so it stays out of the audit chain."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.writing import write
from fleetcontrol.guard.counting import AGENT_TOTALS, LARGEST, PLAIN, TOOL_IN_A_NAME
from fleetcontrol.guard.narrowing import KINDS
from fleetcontrol.validation.text import clean, mask_secrets
from fleetcontrol.workers.acks import Number
from fleetcontrol.workers.models import Count, LastReport, Usage, Worker

MAX_COUNTS = 100
# Reports are dated no more finely, so that those of one batch share a row.
_AGE_STEP = 15
_LONGEST = 16 * 1024
_OLDEST = 40 * 86_400
# The name in `Count` of each name in a report. `refused` is only for an agent's totals.
_STORED_AS = {
    **{name: name for name in PLAIN if name != "refused"},
    **{f"actions:{kind}": f"actions:{kind}" for kind in KINDS},
    "input_tokens": "tokens",
    "output_tokens": "tokens",
}
_REPEAT = re.compile(rf"repeats:(.{{0,{TOOL_IN_A_NAME}}})(#[0-9a-f]{{1,64}})")


class UseReport(Struct, gc=False):
    """What one process has counted and the server has not confirmed. A repeat adds nothing."""

    instance: Annotated[str, Meta(pattern=r"^[\w-]{1,64}\Z", description="Random, for as long as the counters last.")]
    counts: Annotated[
        dict[Annotated[str, Meta(max_length=150)], tuple[Number, Number]],
        Meta(max_length=MAX_COUNTS, description="By name: the counter as last confirmed, and as it is now."),
    ]
    age: Annotated[Number, Meta(description="Seconds since the latest thing that it counts.")] = 0

    def __post_init__(self) -> None:
        for confirmed, reached in self.counts.values():
            if reached < confirmed:
                raise ValueError("A counter cannot fall")


_decoder = msgspec.json.Decoder(UseReport)


def read_report(text: bytes | str) -> UseReport | None:
    """None for one that is malformed, or too long to read on the event loop."""
    try:
        return _decoder.decode(text) if len(text) <= _LONGEST else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


class _Reporter(bulk.Row):
    id: int
    scope_id: int
    worker_id: str
    is_agent: bool


class _Last(bulk.Row):
    id: int
    key: str
    counters: dict[str, int]


@dataclass
class _First:
    key: str
    counters: dict[str, int]
    at: datetime
    id: int = 0


def store_use(batch: Sequence[tuple[int, UseReport]]) -> dict[int, int]:
    """Store reports, each with the row that it is about. Returns each row's scope."""
    if not batch:
        return {}
    found = bulk.select(Worker.objects.filter(pk__in=bulk.among({pk for pk, _ in batch})), _Reporter)
    rows = {row.id: row for row in found}
    with write(bulk=True):
        now = clock.now()
        counts = defaultdict[tuple[int, str, int], dict[str, int]](dict)
        totals = defaultdict[int, Counter[str]](Counter)
        for row, age, name, amount in _news([(rows[pk], report) for pk, report in batch if pk in rows], now):
            if row.is_agent and name in AGENT_TOTALS:
                totals[row.id][name] += amount
            if name in _STORED_AS:
                name, user = _STORED_AS[name], row.worker_id
            elif repeat := _REPEAT.fullmatch(name):
                name, user = "repeats", f"{row.worker_id}\n{mask_secrets(clean(repeat[1]))}{repeat[2]}"
            else:
                continue  # A later release may count more.
            by = counts[row.scope_id, name, age]
            by[user] = min(by.get(user, 0) + amount, LARGEST)
        new = [
            Count(scope_id=scope, name=name, at=now - timedelta(seconds=age), total=float(sum(by.values())), by=by)
            for (scope, name, age), by in counts.items()
        ]
        bulk.insert(Count, new)
        _add_to_totals(totals, now)
    return {row.id: row.scope_id for row in found}


def _news(batch: Sequence[tuple[_Reporter, UseReport]], now: datetime) -> Iterator[tuple[_Reporter, int, str, int]]:
    """What each report adds to the earlier ones of its process, with its age."""
    # Not by row, since a process that had to enrol again has a new one.
    keys = [f"{row.scope_id}/{report.instance}/{row.worker_id}" for row, report in batch]
    stored = {each.key: each for each in bulk.select(LastReport.objects.filter(key__in=keys), _Last)}
    first: dict[str, _First] = {}
    for key, (row, report) in zip(keys, batch, strict=True):
        counters = (stored.get(key) or first.setdefault(key, _First(key, {}, now))).counters
        age = min(report.age, _OLDEST) // _AGE_STEP * _AGE_STEP
        for name, (confirmed, reached) in report.counts.items():
            if not name.isprintable():
                continue
            before = max(counters.pop(name, 0), confirmed)
            counters[name] = max(before, reached)
            if reached > before:
                yield row, age, name, reached - before
        if len(counters) > MAX_COUNTS:
            # A report has all that is not confirmed, so what it leaves out is needed only against a stray older one.
            for name in counters.keys() - report.counts.keys() - _STORED_AS.keys():
                del counters[name]
    bulk.update(LastReport, list(stored.values()), ["counters"], at=now)
    bulk.insert(LastReport, list(first.values()))


def _add_to_totals(added: dict[int, Counter[str]], now: datetime) -> None:
    if not added:
        return
    stored = {each.agent_id: each for each in Usage.objects.filter(agent__in=bulk.among(added))}
    changed = []
    for pk, more in added.items():
        figures = {name: min(getattr(stored.get(pk), name, 0) + more[name], LARGEST) for name in AGENT_TOTALS}
        changed.append(Usage(agent_id=pk, last_at=now, **figures))
    Usage.objects.bulk_create(
        changed, update_conflicts=True, unique_fields=["agent"], update_fields=[*AGENT_TOTALS, "last_at"]
    )
