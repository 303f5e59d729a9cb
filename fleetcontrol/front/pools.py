"""Handing requests to Django. Each kind of traffic has threads of its own, at which callers take turns."""

import asyncio
import re
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from string import punctuation
from typing import Any
from urllib.parse import quote

from a2wsgi import WSGIMiddleware
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler

from fleetcontrol.api.errors import too_busy
from fleetcontrol.api.long_reads import deciding
from fleetcontrol.front.callers import STRANGER, Callers
from fleetcontrol.front.http import GATE, Call, Message, Paths, Route, Send
from fleetcontrol.validation.refusals import Invalid

STALL_SECONDS = 60
_BOUNDARY = re.compile(rb';\s*boundary="?[^;"]+"?', re.IGNORECASE)
_BOARD_DECISIONS = ("board:publish", "board:pause-everything")


class Relay:
    """A `send` that never fails or waits for good. The thread behind it would then wait for good too."""

    def __init__(self, call: Call, send: Send) -> None:
        self.ended = False
        self._call, self._send, self._messages = call, send, 0
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, message: Message) -> None:
        self._messages += 1
        # An ordinary answer is a start, a body and an end.
        if self._messages == 4:
            self._watcher = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(STALL_SECONDS):
                if not self.ended:
                    await self._send(message)
        except Exception:
            self.ended = True

    def close(self) -> None:
        self.ended = True
        if self._watcher:
            self._watcher.cancel()

    async def _watch(self) -> None:
        await until_it_leaves(self._call)
        self.ended = True


async def until_it_leaves(call: Call) -> None:
    while (await call.receive())["type"] != "http.disconnect":
        pass


def while_read(application: Any, environ: dict[str, Any], start_response: Any) -> Iterator[bytes]:
    with closing(application(environ, start_response)) as response:
        for chunk in response:
            if environ["asgi.scope"]["relay"].ended:
                return
            yield chunk


class Pool:
    """Threads that run Django. When all are busy, each caller has its own queue, so a flood delays only its sender."""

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


def pools_by_route(paths: Paths, callers: Callers) -> dict[Route, Pool]:
    pool = partial(Pool, callers)
    fleet, deciding, health = pool(threads=4 if settings.FRONT else 200), pool(threads=4, urgent=True), pool(threads=2)
    # Each has more threads than its slow work may hold: see `logins.lanes`.
    logins, sso = pool(threads=10), pool(threads=6)
    return {
        **dict.fromkeys([paths.feed, paths.acks, paths.sign_off], fleet),
        paths.gateway_feed: pool(threads=2 if settings.FRONT else 200),
        paths.gateway_acks: pool(threads=2),
        paths.usage: pool(threads=2),
        # Each may pause, so neither waits behind people's pages or workers' reports.
        **{paths.named("POST", name): pool(threads=2) for name in ("api:alerts", "api:alarm")},
        paths.enrol: pool(threads=2),
        GATE: pool(threads=4),
        # Judging a batch takes a while, so no one observer may hold every thread.
        paths.activity: pool(threads=4, waiting=100, each=1),
        **{paths.named("GET", name): health for name in ("healthz", "api:healthz")},
        **{paths.named("POST", name): logins for name in ("account_login", "mfa_authenticate")},
        **{paths.named("GET", name): sso for name in ("sso", "sso-return")},
        paths.named("POST", "api:epochs"): deciding,
        **{paths.named(method, name): deciding for method in ("GET", "POST") for name in _BOARD_DECISIONS},
    }
