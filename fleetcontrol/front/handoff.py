"""Handing a request to Django, on a bounded pool of threads at which callers take turns."""

import asyncio
import re
import time
from collections import Counter, deque
from contextlib import closing, nullcontext
from functools import partial
from string import punctuation
from typing import Any
from urllib.parse import quote

from a2wsgi import WSGIMiddleware
from django.core.handlers.wsgi import WSGIHandler

from fleetcontrol.api.errors import too_busy
from fleetcontrol.api.long_reads import deciding
from fleetcontrol.front.callers import STRANGER, Callers
from fleetcontrol.front.http import Call, Message, Send
from fleetcontrol.front.relay import Relay, until_it_leaves, while_read
from fleetcontrol.refusals import Invalid

_BOUNDARY = re.compile(rb';\s*boundary="?[^;"]+"?', re.IGNORECASE)


class Handoff:
    """When every thread is busy, each caller has a queue of its own. So a flood delays only whoever sends it."""

    def __init__(
        self, callers: Callers, *, threads: int, urgent: bool = False, waiting: int = 1000, each: int | None = None
    ) -> None:
        """A caller may have so many calls `waiting`, and by default use all the threads, or else `each` of them."""
        self._callers, self._urgent, self._waiting, self._each = callers, urgent, waiting, each
        self._free, self._serving = threads, Counter[str]()
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}
        self._arrivals: dict[int, tuple[float, str]] = {}
        application: Any = partial(while_read, WSGIHandler())
        self._django: Any = WSGIMiddleware(application, workers=threads)

    async def __call__(self, call: Call, send: Send) -> None:
        self._arrivals[id(call)] = time.monotonic(), call.secret
        try:
            caller = await self._take_a_thread(call)
            try:
                with deciding() if self._urgent and caller != STRANGER else nullcontext():
                    await self._hand_over(call, send)
            finally:
                self._give_back(caller)
        finally:
            del self._arrivals[id(call)]

    def unanswered_for(self, seconds: float) -> set[str]:
        """The tokens of the calls that have been here for so long."""
        return {secret for arrived, secret in self._arrivals.values() if arrived < time.monotonic() - seconds}

    async def _take_a_thread(self, call: Call) -> str:
        """Returns the caller. Nobody asks who that is while there are threads to spare."""
        if self._free and not self._each:
            self._free, self._serving[""] = self._free - 1, self._serving[""] + 1
            return ""
        caller = await self._callers.identify(call)
        if len(queue := self._queues.setdefault(caller, deque())) >= self._waiting:
            raise too_busy()
        queue.append(turn := asyncio.get_running_loop().create_future())
        self._deal()
        leaving = asyncio.ensure_future(until_it_leaves(call))
        try:
            await asyncio.wait([turn, leaving], return_when=asyncio.FIRST_COMPLETED)
            if leaving.done():
                raise Invalid("The connection closed before the call's turn came.")
        except BaseException:
            self._give_back(caller) if turn.done() else self._leave_the_queue(caller, turn)
            raise
        finally:
            leaving.cancel()
        return caller

    def _deal(self) -> None:
        """Give each free thread to the first caller that may have it, which then goes to the back."""
        while self._free:
            caller = next((each for each in self._queues if not self._each or self._serving[each] < self._each), None)
            if caller is None:
                return
            (queue := self._queues.pop(caller)).popleft().set_result(None)
            self._free, self._serving[caller] = self._free - 1, self._serving[caller] + 1
            if queue:
                self._queues[caller] = queue

    def _give_back(self, caller: str) -> None:
        self._free += 1
        self._serving -= Counter([caller])
        self._deal()

    def _leave_the_queue(self, caller: str, turn: asyncio.Future[None]) -> None:
        self._queues[caller].remove(turn)
        if not self._queues[caller]:
            del self._queues[caller]

    async def _hand_over(self, call: Call, send: Send) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": call.body}

        # Django reads as many bytes as Content-Length names, so a chunked body would look empty.
        headers = [pair for pair in call.scope["headers"] if pair[0] not in (b"content-length", b"transfer-encoding")]
        headers = [(name, _without_codec(value) if name == b"content-type" else value) for name, value in headers]
        headers.append((b"content-length", str(len(call.body)).encode()))
        query = quote(call.scope["query_string"], safe=punctuation).encode()
        with closing(Relay(call, send)) as relay:
            scope = {**call.scope, "headers": headers, "query_string": query, "relay": relay}
            # If this were cancelled, nothing would take what the thread has yet to hand over.
            await asyncio.shield(self._django(scope, receive, relay))


def _without_codec(content_type: bytes) -> bytes:
    """Django decodes with any codec that it names, and fails on one like `zlib`. A form needs only its boundary."""
    return content_type.partition(b";")[0] + b"".join(_BOUNDARY.findall(content_type)[:1])
