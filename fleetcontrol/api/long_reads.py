"""Exports, whole reports and verifications. Only a few run at once, and they give way to decisions."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header

from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.precedence import give_way
from fleetcontrol.reports.exports import FORMATS, export, export_interruptions
from fleetcontrol.reports.verify_database import current_head
from fleetcontrol.validation.refusals import Unavailable

AT_ONCE = 2
_turns = threading.BoundedSemaphore(AT_ONCE)


def between_batches(done: int, total: int) -> None:
    give_way()


@contextmanager
def long_read() -> Iterator[None]:
    if not _turns.acquire(blocking=False):
        raise Unavailable(f"{AT_ONCE} other downloads or verifications are under way. Try again when one has ended.")
    try:
        yield
    finally:
        _turns.release()


class _Download:
    """It keeps its turn until Django closes it, which a generator that never started would not notice."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, turn = chunks, ExitStack()
        turn.enter_context(long_read())
        self.close = turn.close

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks


def export_response(request: HttpRequest, entries: QuerySet[Entry], format: str) -> StreamingHttpResponse:
    head = current_head()
    response = _file(request, export(entries, format, head, between_batches), f"history-to-{head.entry}", format)
    response["Fleetcontrol-Checkpoint"] = str(head)
    return response


def interruptions_response(request: HttpRequest, rows: QuerySet[Any], format: str) -> StreamingHttpResponse:
    return _file(request, export_interruptions(rows, format), "interruptions", format)


def _file(request: HttpRequest, chunks: Iterator[bytes], name: str, format: str) -> StreamingHttpResponse:
    headers = {
        "Content-Type": FORMATS[format].media_type,
        "Content-Disposition": content_disposition_header(True, f"fleetcontrol-{name}.{format}"),
    }
    return StreamingHttpResponse(() if request.method == "HEAD" else _Download(chunks), headers=headers)
