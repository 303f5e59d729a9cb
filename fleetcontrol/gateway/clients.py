"""Connections from agents: reading each request within limits, finding its key and its route, and answering."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf
from typing import cast
from urllib.parse import unquote_to_bytes

import httptools

from fleetcontrol.gateway import apis, log
from fleetcontrol.gateway.agents import Agent, Agents, revoked, too_many, unknown_key
from fleetcontrol.gateway.exchange import HOP_BY_HOP, Exchange
from fleetcontrol.gateway.provider_work import Follower
from fleetcontrol.gateway.refusals import Refusal, bad_request
from fleetcontrol.gateway.settings import AGENT_KEY_PREFIX, Route, Settings, route_name
from fleetcontrol.gateway.upstream import LARGEST_HEAD, Pool

LARGEST_BODY = 100_000_000
MOST_HEADERS = 200
MOST_BYTES = 512_000_000
MOST_CLIENTS = 10_000
# Beyond `client_seconds`, a body gets a second for each this many bytes that have come.
SLOWEST_UPLOAD = 50_000
# Closing on a client that is still sending resets the connection, and the answer may be lost with it.
LINGER_SECONDS = 5
# Node drops what it has not read when a connection breaks, and with it the reason for a cut.
CUT_SECONDS = 0.2

_MOST_LINE_PARTS = 4 * MOST_HEADERS
_KEY_HEADERS = frozenset({b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key"})
_METHOD_OVERRIDES = {b"x-http-method-override", b"x-http-method", b"x-method-override"}
_NOT_PASSED_ON = HOP_BY_HOP | _KEY_HEADERS | _METHOD_OVERRIDES
_NOT_PASSED_ON |= {b"host", b"content-length", b"expect", b"accept-encoding", b"proxy-authorization", b"http2-settings"}

Page = Callable[[], tuple[int, str, bytes]]  # Gives a status, a media type and a body.


@dataclass
class Gateway:
    """What all connections share."""

    settings: Settings
    agents: Agents
    pools: dict[str, Pool]
    follower: Follower
    most_clients: int = MOST_CLIENTS
    pages: dict[bytes, Page] = field(default_factory=dict)
    clients: "dict[Client, None]" = field(default_factory=dict)
    # The connections that may be closed to make room, oldest first: those with no whole request of a known agent.
    spare: "dict[Client, None]" = field(default_factory=dict)
    errors: Counter[str] = field(default_factory=Counter)
    room: int = MOST_BYTES
    draining: bool = False


class Client(asyncio.Protocol):
    transport: asyncio.Transport
    agent: Agent
    digest: str
    headers: bytes  # The lines to pass on, with names in lower case.

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.exchange: Exchange | None = None
        self.closing = False
        self._parser = httptools.HttpRequestParser(self)
        self._deadline = self._stalled_until = inf
        self._deaf = self._reading = False
        self._reserved = self._received = self._size = self._length = 0
        self._route: Route | None = None
        self._target: apis.Target | None = None
        self._lines: list[bytes] = []
        self._last_asked: object = None
        self._method = b""

    # The connection.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, gateway = cast(asyncio.Transport, transport), self.gateway
        gateway.clients[self] = None
        self._expect_request()
        if len(gateway.clients) > gateway.most_clients:
            oldest = next(iter(gateway.spare))
            oldest._reject(Refusal(503, "too_many", "The gateway has too many connections.", retry_after=1))
            oldest.connection_lost(None)
            oldest.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.gateway.clients.pop(self, None)
        self.gateway.spare.pop(self, None)
        self._drop_request()

    def eof_received(self) -> None:
        self._drop_request()

    def pause_writing(self) -> None:
        self._stalled_until = time.monotonic() + self.gateway.settings.client_seconds
        if self.exchange:
            self.exchange.pause_reading()

    def resume_writing(self) -> None:
        self._stalled_until = inf
        if self.exchange:
            self.exchange.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        self._received += len(data)
        after_offer = None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            after_offer = data[upgrade.args[0] :]
        except httptools.HttpParserCallbackError as error:
            if isinstance(cause := error.__context__, Refusal):
                self._reject(cause)
            elif not isinstance(cause, _Pipelined):
                self._drop_request()
                self._reject(Refusal(500, "failed", "The gateway failed. Its log says how."))
                log.error("A request failed.", exc_info=cause)
        except httptools.HttpParserError:
            self._reject(bad_request("The request is not valid HTTP/1.1. The gateway itself speaks no TLS."))
        if after_offer is not None:
            self._decline_upgrade(after_offer)
        elif self._reading and (self._received > LARGEST_HEAD + 2 * self._size or len(self._lines) > _MOST_LINE_PARTS):
            self._reject(_head_too_large())

    def write(self, data: bytes) -> None:
        # A connection that has just broken is reported only in the next turn of the loop.
        if not self.transport.is_closing():
            self.transport.write(data)

    def check_time(self, now: float) -> None:
        if now > self._stalled_until or (now > self._deadline and not self._reading):
            self.transport.abort()
        elif now > self._deadline:
            self._reject(Refusal(408, "client_slow", "The request took too long to arrive.", retry_after=1))

    def close_when_idle(self) -> None:
        self.closing = True
        if not (self.exchange or self._reading):
            self._close()

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self.exchange or self._deaf or self._stalled_until < inf:
            self._deaf = True
            self.close_when_idle()
            raise _Pipelined
        self._url, self._reading, self._route = b"", True, None
        self._lines = []
        self._noted: dict[bytes, bytes] = {}
        self._body: bytes | bytearray = b""
        self._deadline = time.monotonic() + self.gateway.settings.client_seconds

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in _NOT_PASSED_ON:
            self._noted[name] = value
        else:
            self._lines += (name, b": ", value, b"\r\n")

    def on_headers_complete(self) -> None:
        parser, noted = self._parser, self._noted
        self._method, self.headers = parser.get_method(), b"".join(self._lines)
        if len(self._lines) > _MOST_LINE_PARTS:
            raise _head_too_large()
        self.closing = self.closing or not parser.should_keep_alive()
        self._length = length = int(noted.pop(b"content-length", 0))
        # An agent mostly repeats its last request's path and key, and then what was made of those still holds.
        if (asked := (self._method, self._url, parser.get_http_version(), noted)) != self._last_asked:
            self._read_head()
            self._last_asked = (*asked[:-1], noted.copy())
        if self._target is None:
            return
        self._route, self.agent = self._target.route, self.gateway.agents.with_key(self.digest)
        if self.agent.revoked:
            self.agent.refused += 1
            raise revoked()
        if len(self.headers) + len(self._url) > LARGEST_HEAD:
            raise _head_too_large()
        if length > LARGEST_BODY:
            raise _body_too_large()
        if self.headers.find(self._key) >= 0:
            self._drop_headers(lambda line: self._key in line)
        if self._key_header:
            self._drop_headers(lambda line: line.startswith(self._key_header))
        if b"expect" in noted and not parser.should_upgrade():
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        self._size += (size := len(data))
        if self._target is None:
            raise bad_request("This page takes no body.")
        if self._size > LARGEST_BODY:
            raise _body_too_large()
        if size > self.agent.room or size > self.gateway.room:
            raise too_many("too many megabytes of requests")
        self.agent.room -= size
        self.gateway.room -= size
        self._reserved += size
        if not self._body:
            self._body = data
        else:
            self._body = bytearray(self._body) if isinstance(self._body, bytes) else self._body
            self._body += data
        if self._size != self._length:
            latest = time.monotonic() + self.gateway.settings.client_seconds
            self._deadline = min(self._deadline + size / SLOWEST_UPLOAD, latest)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return None
        self._reading, self._deadline, self._received, self._size = False, inf, 0, 0
        if self._target is None:
            return self._show(self.gateway.pages[self._url.partition(b"?")[0]])
        body, self._body, call = bytes(self._body), b"", self._target.api(self._target)
        try:
            if self.gateway.draining:
                raise shutting_down()
            body = call.read_request(body, self.headers)
        except Refusal as refusal:
            self.agent.refused += 1
            return self.refuse(refusal, call.request_id)
        self.exchange = Exchange(self, call, self._query, body)
        return self.exchange.admit()

    # Ending a request.

    def answered(self) -> None:
        self.exchange = None
        self.free_body()
        if self.closing:
            self._close()
        else:
            self._expect_request()

    def refuse(self, refusal: Refusal, request_id: object = None) -> None:
        self._write_refusal(refusal, request_id)
        self.answered()

    def break_off(self, refusal: Refusal) -> None:
        """Close with the answer unfinished, which every HTTP client reports as an error."""
        self.gateway.errors[refusal.code] += 1
        self.exchange, self._deaf = None, True
        self._deadline = time.monotonic() + LINGER_SECONDS
        asyncio.get_running_loop().call_later(CUT_SECONDS, self.transport.close)

    def free_body(self) -> None:
        if self._reserved:
            self.agent.room += self._reserved
            self.gateway.room += self._reserved
            self._reserved = 0

    def _expect_request(self) -> None:
        self.gateway.spare[self] = None
        # Longer than a proxy in front keeps an idle connection, so that it is the one to close it.
        self._deadline = time.monotonic() + self.gateway.settings.client_seconds * 2

    def _close(self) -> None:
        self._deaf, self._deadline = True, time.monotonic() + self.gateway.settings.client_seconds
        self.transport.close()

    def _drop_request(self) -> None:
        exchange, self.exchange, self._body, self._deaf = self.exchange, None, b"", True
        self._lines = []
        self.free_body()
        if exchange:
            exchange.abandon()

    def _reject(self, refusal: Refusal) -> None:
        """Refuse a request that has not been read to its end, and read no other."""
        self._received = 0
        if self._deaf or self.exchange:
            self._deaf = self.closing = True
            return
        self._drop_request()
        self.closing, self._reading, self._deadline = True, False, time.monotonic() + LINGER_SECONDS
        self._write_refusal(refusal, None)
        if not self.transport.is_closing():
            self.transport.write_eof()

    def _write_refusal(self, refusal: Refusal, request_id: object) -> None:
        self.gateway.errors[refusal.code] += 1
        kind, bodiless = self._route.kind if self._route else "http", self._method == b"HEAD"
        self.write(refusal.response(kind, request_id=request_id, closing=self.closing, bodiless=bodiless))

    def _show(self, page: Page) -> None:
        status, media, body = page()
        head = f"HTTP/1.1 {status} {'OK' if status == 200 else 'Service Unavailable'}\r\nContent-Type: {media}\r\n"
        head += f"Content-Length: {len(body)}\r\nCache-Control: no-store\r\n\r\n"
        self.write(head.encode() + (b"" if self._method == b"HEAD" else body))
        self.answered()

    # Reading a request.

    def _read_head(self) -> None:
        """Find the request's target and its agent's key. A page of the gateway's own has neither."""
        noted, self._target = self._noted, None
        path, mark, query = self._url.partition(b"?")
        if path in self.gateway.pages:
            return
        name, slash, rest = path[1:].partition(b"/")
        self._route = route = self.gateway.settings.routes.get(route_name(name.decode("latin-1")))
        if len(self.headers) + len(self._url) + sum(map(len, noted.values())) > LARGEST_HEAD:
            raise _head_too_large()
        words = [value.rstrip().rpartition(b" ")[2] for name, value in noted.items() if name in _KEY_HEADERS]
        key = next((word for word in words if word.startswith(AGENT_KEY_PREFIX)), b"")
        self._query, self._key = _without_key(mark + query, key) if query else (b"", key)
        if not self._key:
            raise unknown_key()
        self.digest = sha256(self._key).hexdigest()
        if route is None or not path.startswith(b"/"):
            raise Refusal(404, "no_route", f"A path starts with the name of a route: /{', /'.join(self._routes())}.")
        if b"websocket" in noted.get(b"upgrade", b"").lower():
            raise Refusal(426, "websocket", "The gateway relays no WebSocket, since it could not hold one. Use HTTP.")
        if self._parser.get_http_version() != "1.1":
            raise Refusal(505, "bad_request", "Use HTTP/1.1. In HTTP/1.0, a cut answer would look like a whole one.")
        header = route.header.lower().encode()
        self._key_header = b"" if header in _KEY_HEADERS else header + b":"
        self._target = apis.find_target(route, self._method, slash + rest)

    def _drop_headers(self, unwanted: Callable[[bytes], bool]) -> None:
        self.headers = b"".join(line for line in self.headers.splitlines(keepends=True) if not unwanted(line))

    def _routes(self) -> list[str]:
        """The names that this caller may be told."""
        agent = self.gateway.agents.with_key(self.digest)
        names = [name for name in self.gateway.settings.routes if agent.routes is None or name in agent.routes]
        return names if names and agent.takes(self.digest) else ["NAME"]

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on each new connection, and the parser stops at the offer. Read it again."""
        noted = self._noted | ({b"content-length": b"%d" % self._length} if self._length else {})
        kept = b"".join(b"%b: %b\r\n" % each for each in noted.items() if each[0] not in (b"upgrade", b"connection"))
        head = b"%b %b HTTP/1.1\r\n%b%b\r\n" % (self._method, self._url, self.headers, kept)
        if self._method == b"CONNECT":
            return self._reject(bad_request("The gateway is no forward proxy. Give it as the base URL."))
        self._parser, self._received = httptools.HttpRequestParser(self), 0
        return self.data_received(head + rest)


class _Pipelined(Exception):
    """A request came before the last was answered. The connection closes after that answer, as HTTP allows."""


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The gateway is shutting down.", retry_after=1)


def _without_key(query: bytes, key: bytes) -> tuple[bytes, bytes]:
    """The query without the agent's key, and that key, which Google's SDKs may put here."""
    parts = [(part, unquote_to_bytes(part)) for part in query[1:].split(b"&")]
    key = key or next((plain[4:] for _, plain in parts if plain.startswith(b"key=" + AGENT_KEY_PREFIX)), b"")
    if any(plain.lower().startswith((b"$httpmethod", b"$httpheaders")) for _, plain in parts):
        raise bad_request("A query must not override the request's method or headers.")
    kept = b"&".join(part for part, plain in parts if key not in plain)
    return kept and b"?" + kept, key


def _head_too_large() -> Refusal:
    return Refusal(431, "too_large", f"A request may have {MOST_HEADERS} headers, of {LARGEST_HEAD // 1024} KB in all.")


def _body_too_large() -> Refusal:
    return Refusal(413, "too_large", f"A request's body may take {LARGEST_BODY // 10**6} MB.")
