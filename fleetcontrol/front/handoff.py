"""Handing a request to Django, on a bounded pool of threads."""

from string import punctuation
from typing import Any
from urllib.parse import quote

from a2wsgi import WSGIMiddleware
from django.core.handlers.wsgi import WSGIHandler

from fleetcontrol.front.http import Call, Message, Send


class Handoff:
    def __init__(self, threads: int) -> None:
        application: Any = WSGIHandler()
        self._django: Any = WSGIMiddleware(application, workers=threads)

    async def __call__(self, call: Call, send: Send) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": call.body}

        # Django reads as many bytes as Content-Length names, so a chunked body would look empty.
        headers = [pair for pair in call.scope["headers"] if pair[0] not in (b"content-length", b"transfer-encoding")]
        headers.append((b"content-length", str(len(call.body)).encode()))
        query = quote(call.scope["query_string"], safe=punctuation).encode()
        await self._django({**call.scope, "headers": headers, "query_string": query}, receive, send)
