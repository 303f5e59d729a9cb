"""Handing a request to Django, on a bounded pool of threads."""

import asyncio
import re
from contextlib import closing, nullcontext
from functools import partial
from math import inf
from string import punctuation
from typing import Any
from urllib.parse import quote

from a2wsgi import WSGIMiddleware
from django.core.handlers.wsgi import WSGIHandler

from fleetcontrol.api.errors import too_busy
from fleetcontrol.api.long_reads import deciding
from fleetcontrol.front.http import Call, Message, Send
from fleetcontrol.front.relay import Relay, while_read

_BOUNDARY = re.compile(rb';\s*boundary="?[^;"]+"?', re.IGNORECASE)


class Handoff:
    def __init__(self, threads: int, *, urgent: bool = False, waiting: float = inf) -> None:
        self._room = threads + waiting
        self._precedence = deciding if urgent else nullcontext
        application: Any = partial(while_read, WSGIHandler())
        self._django: Any = WSGIMiddleware(application, workers=threads)

    async def __call__(self, call: Call, send: Send) -> None:
        if self._room < 1:
            raise too_busy()
        self._room -= 1
        try:
            await self._hand_over(call, send)
        finally:
            self._room += 1

    async def _hand_over(self, call: Call, send: Send) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": call.body}

        # Django reads as many bytes as Content-Length names, so a chunked body would look empty.
        headers = [pair for pair in call.scope["headers"] if pair[0] not in (b"content-length", b"transfer-encoding")]
        headers = [(name, _without_codec(value) if name == b"content-type" else value) for name, value in headers]
        headers.append((b"content-length", str(len(call.body)).encode()))
        query = quote(call.scope["query_string"], safe=punctuation).encode()
        with closing(Relay(call, send)) as relay, self._precedence():
            scope = {**call.scope, "headers": headers, "query_string": query, "relay": relay}
            # If this were cancelled, nothing would take what the thread has yet to hand over.
            await asyncio.shield(self._django(scope, receive, relay))


def _without_codec(content_type: bytes) -> bytes:
    """Django decodes with any codec that it names, and fails on one like `zlib`. A form needs only its boundary."""
    return content_type.partition(b";")[0] + b"".join(_BOUNDARY.findall(content_type)[:1])
