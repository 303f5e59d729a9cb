"""The history as JSON Lines or CSV, a batch at a time."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from django.db.models import QuerySet

from fleetcontrol.audit.bulk import batches
from fleetcontrol.audit.hashing import HASHED, rfc3339
from fleetcontrol.audit.models import Entry
from fleetcontrol.reports.verify_chain import Checkpoint
from fleetcontrol.reports.verify_database import Progress

_COLUMNS = (*HASHED[:6], "state", "worker_id", "reason", *HASHED[6:], "hash")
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
        yield FORMATS[format].render([entry | {"at": rfc3339(entry["at"])} for entry in batch])
        progress(batch[-1]["id"], head.entry)


def _json_lines(entries: list[dict[str, Any]]) -> bytes:
    """In ASCII, which no editor's choice of encoding or line ends can change."""
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()


def _csv(entries: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cells, entries))
    return text.getvalue().encode()


def _cells(entry: dict[str, Any]) -> list[str]:
    details = entry["details"]
    cells = details | details.get("record", {}) | entry | {"details": msgspec.json.encode(details).decode()}
    return [_FORMULA.sub(r"\1'", str(cells.get(column) or "")) for column in _COLUMNS]


FORMATS = {
    "jsonl": Format("application/jsonl", b"", _json_lines),
    # Without the byte order mark, Excel does not read it as UTF-8.
    "csv": Format("text/csv; charset=utf-8", f"{','.join(_COLUMNS)}\r\n".encode("utf-8-sig"), _csv),
}
