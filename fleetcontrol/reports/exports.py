"""The history, or interruptions, as JSON Lines or CSV, a batch at a time."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from django.db.models import QuerySet

from fleetcontrol.audit.bulk import batches
from fleetcontrol.audit.hashing import HASHED, rfc3339
from fleetcontrol.audit.models import Entry, details_of
from fleetcontrol.reports.sentences import names_of, subjects_in
from fleetcontrol.reports.verify_chain import Checkpoint
from fleetcontrol.reports.verify_database import Progress
from fleetcontrol.workers.interruptions import as_shown
from fleetcontrol.workers.models import Effect

_COLUMNS = (*HASHED[:6], "state", "worker_id", "reason", *HASHED[6:], "hash")
_OF_INTERRUPTIONS = (
    *("id", "at", "effect", "scope", "worker", "worker_id", "task", "action", "ref", "effects", "reason"),
    *("stop_epoch", "dealt_with_at", "dealt_with_by", "note"),
)
# A spreadsheet that expects semicolons or tabs starts a cell after each of those, and after each line end.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff1d\uff0b\uff0d\uff20])""")


@dataclass(frozen=True)
class Format:
    media_type: str
    opening: bytes
    render: Callable[[list[dict[str, Any]]], bytes]


def export(
    entries: QuerySet[Entry], format: str, head: Checkpoint, progress: Progress = lambda done, total: None
) -> Iterator[bytes]:
    """Up to `head`, so that it ends however busy the installation is."""
    yield FORMATS[format].opening
    for batch in batches(entries.filter(pk__lte=head.entry).values(*HASHED, "hash")):
        yield FORMATS[format].render([entry | {"at": entry["at"] and rfc3339(entry["at"])} for entry in batch])
        progress(batch[-1]["id"], head.entry)


def _json_lines(entries: list[dict[str, Any]]) -> bytes:
    """In ASCII, which no editor's choice of encoding or line ends can change."""
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()


def export_interruptions(rows: QuerySet[Any], format: str) -> Iterator[bytes]:
    """Unknown effects first, and of each effect the oldest."""
    yield _heading(_OF_INTERRUPTIONS) if format == "csv" else b""
    for batch in (batch for effect in Effect for batch in batches(rows.filter(effect=effect))):
        shown = list(map(as_shown, batch))
        flat = (each | {"effects": "; ".join(each["effects"])} for each in shown)
        yield _table(flat, _OF_INTERRUPTIONS) if format == "csv" else _json_lines(shown)


def _csv(entries: list[dict[str, Any]]) -> bytes:
    names = names_of(subject for entry in entries for subject in subjects_in(entry["details"]))
    return _table((_cells(entry, names) for entry in entries), _COLUMNS)


def _cells(entry: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    details = {"worker_id": ", ".join(names[each] for each in subjects_in(entry["details"]))} | details_of(
        entry["details"]
    )
    as_json = msgspec.json.encode(entry["details"]).decode()
    return {**details, **details_of(details.get("record")), **entry, "details": as_json}


def _table(rows: Iterable[dict[str, Any]], columns: Sequence[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_FORMULA.sub(r"\1'", str(row.get(name) or "")) for name in columns] for row in rows)
    return text.getvalue().encode()


def _heading(columns: Sequence[str]) -> bytes:
    # Without the byte order mark, Excel does not read it as UTF-8.
    return f"{','.join(columns)}\r\n".encode("utf-8-sig")


FORMATS = {
    "jsonl": Format("application/jsonl", b"", _json_lines),
    "csv": Format("text/csv; charset=utf-8", _heading(_COLUMNS), _csv),
}
