"""Handing requests to Django. Each kind of traffic has threads of its own, at which callers take turns."""

import asyncio
import re
import sys
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from io import BytesIO
from string import punctuation
from typing import Any
from urllib.parse import quote

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler

from fleetcontrol.api.errors import too_busy
from fleetcontrol.audit.precedence import PATIENCE_SECONDS, deciding, giving_way
from fleetcontrol.board.refreshes import ARRIVED
from fleetcontrol.front.callers import STRANGER, Callers
from fleetcontrol.front.http import GATE, Answer, Call, Paths, Route

_BOUNDARY = re.compile(r';\s*boundary="?[^;"]+"?', re.IGNORECASE)
_BOARD_DECISIONS = ("board:publish", "board:pause-everything")


class Pool:
    """Threads that run Django. When all are busy, each caller has its own queue, so a flood delays only its sender."""

    def __init__(
        self,
        callers: Callers,
        *,
        threads: int,
        urgent: bool = False,
        gives_way: bool = False,
        waiting: int = 1000,
        each: int | None = None,
    ) -> None:
        """A caller may have so many calls `waiting`, and by default use all the threads, or else `each` of them."""
        self._callers, self._urgent, self._waiting, self._each = callers, urgent, waiting, each
        self._gives_way = gives_way
        self._free, self._serving = threads, Counter[str]()
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}
        self._arrivals: dict[Call, float] = {}
        self._django: Any = WSGIHandler()
        self._threads = ThreadPoolExecutor(threads, "django")

    async def __call__(self, call: Call) -> Answer | None:
        self._arrivals[call], loop = time.monotonic(), asyncio.get_running_loop()
        try:
            caller = await self._take_a_thread(call)
            try:
                environ = _environ(call) | {ARRIVED: self._arrivals[call]}
                with deciding() if self._urgent and caller != STRANGER else nullcontext():
                    return await loop.run_in_executor(self._threads, self._run, call, environ, loop)
            finally:
                self._give_back(caller)
        finally:
            del self._arrivals[call]

    def unanswered_for(self, seconds: float) -> set[str]:
        """The tokens of the calls that have been here for so long."""
        return {call.secret for call, arrived in self._arrivals.items() if arrived < time.monotonic() - seconds}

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
        try:
            await call.connection.unless_it_leaves(asyncio.shield(turn))
        except BaseException:
            self._give_back(caller) if turn.done() else self._leave_the_queue(caller, turn)
            raise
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

    def _run(self, call: Call, environ: dict[str, Any], loop: asyncio.AbstractEventLoop) -> Answer | None:
        """On one of the threads. A download is passed on part by part, as fast as it is read."""
        headers: list[tuple[str, str]] = []
        # Evidence, and a person's fence, must not wait behind the claims that they answer.
        to_workers = environ[ARRIVED] + PATIENCE_SECONDS - time.monotonic() if call.method == "GET" else 0
        with giving_way(to_workers=to_workers) if self._gives_way else nullcontext():
            response = self._django(environ, lambda _, given: headers.extend(given))
        with closing(response):
            if not response.streaming:
                lines = _lines([each for each in headers if each[0].lower() != "content-length"])
                return Answer(response.status_code, response.content, lines)
            has_length = response.has_header("Content-Length")
            begun = call.connection.begin_stream(response.status_code, _lines(headers), has_length=has_length)
            asyncio.run_coroutine_threadsafe(begun, loop).result()
            for part in filter(None, response):
                if not asyncio.run_coroutine_threadsafe(call.connection.stream(part), loop).result():
                    break
            return None


def _lines(headers: list[tuple[str, str]]) -> bytes:
    return "".join(f"{name.lower()}: {value.strip()}\r\n" for name, value in headers).encode("latin-1")


def _environ(call: Call) -> dict[str, Any]:
    (client, _), (host, port) = call.connection.addresses
    # WSGI spells a dash as an underscore, so a header with one could pass for another that a proxy has set.
    names = (name.decode("latin-1") for name in call.headers if b"_" not in name)
    headers = {f"HTTP_{name.upper().replace('-', '_')}": call.header(name) for name in names}
    headers.pop("HTTP_CONTENT_LENGTH", None)
    return {
        "CONTENT_TYPE": _without_codec(headers.pop("HTTP_CONTENT_TYPE", "")),
        "CONTENT_LENGTH": str(len(call.body)),
        **headers,
        "REQUEST_METHOD": call.method,
        "PATH_INFO": call.path.encode().decode("latin-1"),
        "QUERY_STRING": quote(call.query, safe=punctuation),
        "REMOTE_ADDR": client,
        "SERVER_NAME": host,
        "SERVER_PORT": str(port),
        "wsgi.url_scheme": "http",
        "wsgi.input": BytesIO(call.body),
        "wsgi.errors": sys.stderr,
    }


def _without_codec(content_type: str) -> str:
    """Django decodes with any codec that it names, and fails on one like `zlib`. A form needs only its boundary."""
    return content_type.partition(";")[0] + "".join(_BOUNDARY.findall(content_type)[:1])


def pools_by_route(paths: Paths, callers: Callers) -> dict[Route, Pool]:
    pool = partial(Pool, callers)
    fleet, urgent, health = pool(threads=4 if settings.FRONT else 200), pool(threads=4, urgent=True), pool(threads=2)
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
        paths.activity: pool(threads=4, waiting=100, each=1, gives_way=True),
        **{paths.named("GET", name): health for name in ("healthz", "api:healthz")},
        **{paths.named("POST", name): logins for name in ("account_login", "mfa_authenticate")},
        **{paths.named("GET", name): sso for name in ("sso", "sso-return")},
        paths.named("POST", "api:epochs"): urgent,
        **{paths.named(method, name): urgent for method in ("GET", "POST") for name in _BOARD_DECISIONS},
    }
