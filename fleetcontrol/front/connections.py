"""HTTP/1.1 connections: reading each request within limits, and writing its answer.

A halt is two requests from every worker, and a general server spends longer on each than the front does.
"""

import asyncio
import logging
import select
import socket
import time
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from http import HTTPStatus
from math import inf
from string import punctuation
from typing import Any, cast
from urllib.parse import quote

import httptools
from django.conf import settings

from fleetcontrol.api.parsing import too_large
from fleetcontrol.audit.precedence import note_reading
from fleetcontrol.front.http import GATE, Answer, Call, Paths
from fleetcontrol.validation.refusals import HeadTooLarge, Invalid, Refusal, TooSlow, Unavailable

logger = logging.getLogger(__name__)

LARGEST_HEAD, MOST_HEADERS = 64 * 1024, 200
# Longer than a proxy keeps an idle connection, so that it is the one to close it.
IDLE_SECONDS = 75
BODY_SECONDS = 10
STALL_SECONDS = 60
# Closing on a client that is still sending resets the connection, and the answer may be lost with it.
_LINGER_SECONDS, _DISCARDED_AT_MOST = 5, 16 * 1024 * 1024
# Any decision or plain acknowledgement is smaller, so no crowd of large bodies can keep one out.
_ALWAYS_TAKEN = 32 * 1024
_HELD_AT_MOST = 64 * 1024 * 1024
# After a restart every worker connects at once.
_CONNECTIONS_WAITING = 16_384
_ACCEPTED_AT_ONCE = 32
_BODILESS = (204, 304)
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}

# Returns the answer, or None once it has streamed one.
Handler = Callable[[Call], Awaitable[Answer | None]]


class Connections:
    """Those of one process, and what they share."""

    def __init__(self, handler: Handler, paths: Paths) -> None:
        self.handler, self.paths, self.loop = handler, paths, asyncio.get_running_loop()
        self.open: set[Connection] = set()
        self.answering: set[asyncio.Task[None]] = set()
        self.room, self.date = _HELD_AT_MOST, b""
        self.is_reading = False
        self._servers: list[asyncio.Server] = []
        self._unaccepted, self._has_accepted = select.poll(), False
        self.check_times()

    async def listen(self, listener: socket.socket) -> None:
        """libuv accepts one connection a turn from each descriptor, and a stop may be behind thousands of others."""
        self._unaccepted.register(listener, select.POLLIN)
        for each in [listener, *(listener.dup() for _ in range(_ACCEPTED_AT_ONCE - 1))]:
            self._servers.append(await self.loop.create_server(self.accept, sock=each, backlog=_CONNECTIONS_WAITING))

    def accept(self) -> "Connection":
        self._has_accepted = True
        self.begin_reading()
        return Connection(self)

    def begin_reading(self) -> None:
        if not self.is_reading:
            self.is_reading = True
            note_reading(has_caught_up=False)
            self.loop.call_soon(self._end_reading)

    def _end_reading(self) -> None:
        """At the loop's next turn it has read every socket, but has accepted only a few more connections."""
        has_accepted, self._has_accepted = self._has_accepted, False
        if has_accepted and self._unaccepted.poll(0):
            self.loop.call_soon(self._end_reading)
        else:
            self.is_reading = False
            note_reading(has_caught_up=True)

    def check_times(self) -> None:
        now, self.date = time.monotonic(), f"date: {formatdate(usegmt=True)}\r\n".encode()
        for connection in [each for each in self.open if each.deadline < now]:
            connection.time_out()

    async def keep_times(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.check_times()

    async def close(self, seconds: float) -> None:
        """Drop the calls that only wait, and give the others so long to be answered."""
        for server in self._servers:
            server.close()
        for connection in list(self.open):
            connection.close_when_idle()
        if self.answering:
            await asyncio.wait(self.answering, timeout=seconds)


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _call: Call

    def __init__(self, shared: Connections) -> None:
        self._shared, self._parser = shared, httptools.HttpRequestParser(self)
        self.deadline = time.monotonic() + IDLE_SECONDS
        self._url, self._headers = b"", list[tuple[bytes, bytes]]()
        self._body: bytearray | None = None  # While one is arriving.
        self._received = self._room = 0
        self._task: asyncio.Task[None] | None = None
        self._drained: asyncio.Event | None = None  # While the client is behind with reading.
        self._deaf = self._closing = self._droppable = self._is_old = self._chunked = False
        self._unsent = b""  # The latest part of a stream. Once the client has the last, it may ask again at once.

    # The transport calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._shared.open.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._shared.open.discard(self)
        self._parser = cast(httptools.HttpRequestParser, None)  # They refer to each other.
        self.resume_writing()
        if not self._task:
            self._drop_body()
        elif self._droppable:
            self._task.cancel()

    def pause_writing(self) -> None:
        self._drained, self.deadline = asyncio.Event(), time.monotonic() + STALL_SECONDS

    def resume_writing(self) -> None:
        if self._drained:
            self._drained.set()
            self._drained, self.deadline = None, inf if self._task else time.monotonic() + IDLE_SECONDS

    def data_received(self, data: bytes) -> None:
        self._shared.begin_reading()
        if not (self._received or data.isascii()) and self._body is None:
            # curl sends an address as it was typed, and the parser takes only ASCII there.
            line, end, rest = data.partition(b"\r\n")
            data = quote(line, safe=f" {punctuation}").encode() + end + rest
        self._received += len(data)
        if self._deaf:
            if self._received > _DISCARDED_AT_MOST:
                self._transport.abort()
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(_cause_of(error))
        else:
            # Whatever is not the body counts: a head that never ends, and trailers.
            if self._received > LARGEST_HEAD + 2 * len(self._body or b"") or len(self._headers) > MOST_HEADERS:
                self._refuse(_head_too_large())

    # The parser calls these.

    def on_url(self, url: bytes) -> None:
        if self._task or self._drained:
            # HTTP allows closing after the answer that is owed, and the client then asks again.
            raise Invalid("A request came before the last answer was read.")
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if parser.should_upgrade():
            return
        if len(headers) > MOST_HEADERS or (self._received > LARGEST_HEAD and self._head_size() > LARGEST_HEAD):
            raise _head_too_large()
        self._is_old = parser.get_http_version() != "1.1"
        self._closing = self._closing or self._is_old or not parser.should_keep_alive()
        self._call = call = Call(self, self._shared.paths, parser.get_method(), self._url, headers)
        length = int(call.headers.get(b"content-length", 0))
        if not length and b"transfer-encoding" not in call.headers:
            return
        if call.route is GATE or call.method in ("GET", "HEAD"):
            # A proxy may pass on the length of a body that it does not send.
            self._deaf = self._closing = True
            self._begin()
            return
        if length > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
            raise too_large()
        self._body, self.deadline = bytearray(), time.monotonic() + BODY_SECONDS
        if b"expect" in call.headers and not self._is_old:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        if (body := self._body) is None:
            return
        body += data
        if (size := len(body)) > _ALWAYS_TAKEN:
            self._shared.room, self._room = self._shared.room + self._room - size, size
            if size > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
                raise too_large()
            if self._shared.room < 0:
                raise Unavailable("Too many large bodies are arriving. Try again.")

    def on_message_complete(self) -> None:
        if not (self._deaf or self._parser.should_upgrade()):
            self._begin()

    # For whoever answers a call.

    @property
    def addresses(self) -> tuple[tuple[str, int], tuple[str, int]]:
        """The client's, and the server's own."""
        client, own = (self._transport.get_extra_info(name) or ("", 0) for name in ("peername", "sockname"))
        return client[:2], own[:2]

    async def unless_it_leaves(self, wait: asyncio.Future[Any]) -> None:
        """Drop the call if its client goes meanwhile. Any other goes on: a claim, or an attempt, counts even then."""
        if self._transport.is_closing():
            wait.cancel()
        self._droppable = True
        try:
            await wait
        finally:
            self._droppable = False

    async def begin_stream(self, status: int, headers: bytes, *, has_length: bool) -> None:
        self._chunked = not (has_length or self._is_old or self._call.method == "HEAD" or status in _BODILESS)
        self._unsent = self._head(status, headers + (b"transfer-encoding: chunked\r\n" if self._chunked else b""))

    async def stream(self, part: bytes) -> bool:
        """Send a part of the answer. Returns, once the client keeps up, whether it wants more."""
        if self._call.method == "HEAD":
            return False
        self._write(self._unsent)
        self._unsent = b"%x\r\n%b\r\n" % (len(part), part) if self._chunked else part
        if self._drained:
            await self._drained.wait()
        return not self._transport.is_closing()

    # For `Connections`.

    def time_out(self) -> None:
        if self._body is None:
            self._transport.abort()
        else:
            self._refuse(TooSlow(f"A request's body must arrive within {BODY_SECONDS} seconds."))

    def close_when_idle(self) -> None:
        self._closing = True
        if self._droppable or not self._task:
            self._transport.close()

    def _begin(self) -> None:
        if self._body is not None:
            self._call.body, self._body = bytes(self._body), None
        self._url, self._headers, self._received, self.deadline = b"", [], 0, inf
        self._task = self._shared.loop.create_task(self._serve())
        self._shared.answering.add(self._task)

    async def _serve(self) -> None:
        try:
            if answer := await self._shared.handler(self._call):
                self._write(self._whole(answer, bodiless=self._call.method == "HEAD"))
            else:
                self._write(self._unsent + (b"0\r\n\r\n" if self._chunked else b""))
        except Exception:
            logger.exception("A request failed, so its connection was broken off.")
            self._transport.abort()
        finally:
            self._shared.answering.discard(self._task)
            self._task, self._unsent = None, b""
            del self._call
            if self._room:
                self._drop_body()
            if self._closing:
                self._close()
            elif not self._drained:
                self.deadline = time.monotonic() + IDLE_SECONDS

    def _whole(self, answer: Answer, *, bodiless: bool = False) -> bytes:
        if answer.status in _BODILESS:
            return self._head(answer.status, answer.headers)
        head = self._head(answer.status, b"%bcontent-length: %d\r\n" % (answer.headers, len(answer.body)))
        return head if bodiless else head + answer.body

    def _head(self, status: int, headers: bytes) -> bytes:
        ending = b"connection: close\r\n\r\n" if self._closing else b"\r\n"
        return b"".join((_STATUS_LINES[status], self._shared.date, headers, ending))

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _refuse(self, refusal: Refusal) -> None:
        """Refuse a request that has not been read to its end, and read no other."""
        self._deaf = self._closing = True
        self._url, self._headers = b"", []
        if not self._task:
            self._drop_body()
            self._write(self._whole(Answer.refusing(refusal)))
            self._close()

    def _close(self) -> None:
        self.deadline = time.monotonic() + (STALL_SECONDS if self._drained else _LINGER_SECONDS)
        if self._deaf and not self._transport.is_closing():
            self._transport.write_eof()
        else:
            self._transport.close()

    def _drop_body(self) -> None:
        self._shared.room, self._room, self._body = self._shared.room + self._room, 0, None

    def _head_size(self) -> int:
        return len(self._url) + sum(len(name) + len(value) for name, value in self._headers)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on each new connection, and the parser stops at the offer. Read it again."""
        if (method := self._parser.get_method()) == b"CONNECT":
            return self._refuse(Invalid("This server is no proxy."))
        kept = b"".join(b"%b: %b\r\n" % each for each in self._headers if each[0] not in (b"upgrade", b"connection"))
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, self._parser.get_http_version().encode(), kept)
        self._parser, self._url, self._headers, self._received = httptools.HttpRequestParser(self), b"", [], 0
        return self.data_received(head + rest)


def _cause_of(error: Exception) -> Refusal:
    """Without its traceback, which would keep the request's body in memory."""
    cause = error.__context__
    return cause.with_traceback(None) if isinstance(cause, Refusal) else Invalid("The request is not valid HTTP/1.1.")


def _head_too_large() -> Refusal:
    return HeadTooLarge(f"A request may have {MOST_HEADERS} headers, of {LARGEST_HEAD // 1024} KB in all.")
