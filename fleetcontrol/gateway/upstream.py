"""Connections to a route's provider: made directly or through a proxy, kept for reuse, and read as answers arrive."""

import asyncio
import socket
import ssl
import time
from base64 import b64encode
from typing import Protocol, cast

import httptools
import httpx

from fleetcontrol.gateway import log
from fleetcontrol.gateway.refusals import Refusal, provider_failed
from fleetcontrol.gateway.settings import Route
from fleetcontrol.guard import outbound

CONNECT_SECONDS = 10
# Under the 5 s after which Node and uvicorn close a connection, since a request that meets the closing is lost.
IDLE_SECONDS = 4
LARGEST_HEAD = 65_536
LARGEST_ANSWER = 32_000_000  # Of one that is read whole, and of one event in a stream.


class Receiver(Protocol):
    """Gets one answer. Any method may raise `Refusal`, which comes back to it as `on_failure`."""

    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None: ...
    def on_body(self, data: bytes) -> None: ...
    def on_end(self) -> None: ...
    def on_failure(self, failure: Refusal) -> None: ...
    def flush(self) -> None:
        """All that has arrived has been handed over."""


class Upstream(asyncio.Protocol):
    """One connection, which carries one request at a time."""

    transport: asyncio.Transport

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._headers: list[tuple[bytes, bytes]] = []
        self._status = self._unparsed = 0
        self._bodiless = self._ended = self._reusable = False
        self.heard_at = 0.0
        self.paused = False

    def send(self, receiver: Receiver, head: bytes, body: bytes) -> None:
        self._receiver, self._status, self._ended, self._headers = receiver, 0, False, []
        self._bodiless, self.heard_at = head[:5] == b"HEAD ", time.monotonic()
        if len(body) < LARGEST_HEAD:
            self.transport.write(head + body)
        else:
            self.transport.writelines((head, body))

    def pause(self) -> None:
        if not self.transport.is_closing():
            self.paused = True
            self.transport.pause_reading()

    def resume(self) -> None:
        if self.paused and not self.transport.is_closing():
            self.paused, self.heard_at = False, time.monotonic()
            self.transport.resume_reading()

    def abort(self) -> None:
        """Drop the connection, with whatever has not been sent."""
        self._receiver = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (receiver := self._receiver) is None:
            return self.abort()
        self.heard_at = time.monotonic()
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self._ended:
                return self._fail(error.__context__)
            self._reusable = False
        if self._receiver is None:
            return None
        if self._ended:
            return self._end(receiver)
        if self._unparsed > LARGEST_HEAD + len(data):
            return self._fail(provider_failed("The provider's headers are too large."))
        return receiver.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._pool.forget(self)
        if (receiver := self._receiver) is None:
            return
        framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in self._headers)
        if self._status and not framed and error is None:
            self._reusable = False
            self._end(receiver)
        else:
            self._fail(provider_failed("The provider closed the connection before its answer was complete."))

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self._ended:
            raise provider_failed("The provider answered twice.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self._headers = []
        elif self._receiver:
            self._status, self._unparsed = status, 0
            self._receiver.on_head(status, self._headers)
            if self._bodiless:  # The parser would wait for the body.
                self._ended, self._reusable = True, False

    def on_body(self, data: bytes) -> None:
        self._unparsed = 0
        if self._receiver and not self._ended:
            self._receiver.on_body(data)

    def on_message_complete(self) -> None:
        if self._status:
            self._ended, self._reusable = True, self._parser.should_keep_alive()

    def _end(self, receiver: Receiver) -> None:
        self._receiver = None
        # A provider may answer before it has read the whole request.
        if self._reusable and not self.transport.get_write_buffer_size():
            self.resume()
            self._pool.keep(self)
        else:
            self.transport.abort()
        try:
            receiver.on_end()
        except Refusal as failure:
            receiver.on_failure(failure)

    def _fail(self, cause: BaseException | None) -> None:
        receiver = self._receiver
        self.abort()
        if receiver:
            receiver.on_failure(cause if isinstance(cause, Refusal) else provider_failed("The answer is not HTTP."))
        if cause and not isinstance(cause, Refusal):
            raise cause


class Pool:
    """Raises `outbound.BadSetting` if the route needs a proxy or certificates that cannot be used."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._way = outbound.route_to(route.url)
        self._proxy = self._way.proxy_server()
        self._idle: dict[Upstream, None] = {}
        self._origin = self._proxy_login = b""
        self._trouble = ""
        if self._proxy and self._proxy.url.scheme.startswith("socks"):
            raise outbound.BadSetting(f"The gateway cannot use a SOCKS proxy. Add {route.url.host} to NO_PROXY.")
        if self._proxy and self._proxy.raw_auth:
            self._proxy_login = b"Proxy-Authorization: Basic %b\r\n" % b64encode(b":".join(self._proxy.raw_auth))
        self._tls = self._way.tls() if self._way.secure else None
        self._headers = route.headers
        if self._proxy and not self._way.secure:
            self._origin, self._headers = b"http://" + route.url.netloc, route.headers + self._proxy_login

    def head(self, method: bytes, path: bytes, headers: bytes, length: int) -> bytes:
        """A request's head, with the provider's key."""
        framing = b"Content-Length: %d\r\n" % length if length or method in (b"POST", b"PUT", b"PATCH") else b""
        return b"".join((method, b" ", self._origin, path, b" HTTP/1.1\r\n", self._headers, framing, headers, b"\r\n"))

    def take(self) -> Upstream | None:
        while self._idle:
            if not (upstream := self._idle.popitem()[0]).transport.is_closing():
                return upstream
        return None

    def keep(self, upstream: Upstream) -> None:
        self._idle[upstream] = None

    def forget(self, upstream: Upstream) -> None:
        self._idle.pop(upstream, None)

    def close_idle(self) -> None:
        since = time.monotonic() - IDLE_SECONDS
        for upstream in [each for each in self._idle if each.heard_at < since]:
            self.forget(upstream)
            upstream.abort()

    async def connect(self) -> Upstream:
        """Raises `Refusal`."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                upstream = await self._connect()
            if not upstream.transport.is_closing():
                self._trouble = ""
                return upstream
            cause = "it closed the connection"
        except ssl.SSLCertVerificationError as error:
            variable = self._way.authorities.name if self._way.authorities else "SSL_CERT_FILE"
            cause = f"its certificate was refused ({error.verify_message}). Check {variable}"
        except OSError as error:
            cause = (
                "no such host" if isinstance(error, socket.gaierror) else error.strerror or str(error) or "timed out"
            )
            cause += f", through the proxy in {self._way.proxy.name}" if self._way.proxy else ""
        trouble = f"Cannot connect to the provider of the route {self.route.name}: {cause}."
        if trouble != self._trouble:
            self._trouble = trouble
            log.warning("%s", trouble)
        raise provider_failed(trouble)

    async def fetch(self, method: bytes, path: bytes, headers: bytes, body: bytes = b"") -> tuple[int, bytes]:
        """A call of the gateway's own. Raises `Refusal`, and leaves its timing out to the caller."""
        upstream, answer = self.take() or await self.connect(), _WholeAnswer()
        upstream.send(answer, self.head(method, path, headers, len(body)), body)
        try:
            return await answer.arrived
        except asyncio.CancelledError:
            if answer.arrived.cancelled():
                upstream.abort()
            raise

    async def _connect(self) -> Upstream:
        loop, url, upstream = asyncio.get_running_loop(), self.route.url, Upstream(self)
        if self._proxy is None:
            await loop.create_connection(lambda: upstream, *_address(url), ssl=self._tls)
            return upstream
        to_proxy = self._way.tls() if self._proxy.url.scheme == "https" else None
        if self._tls is None:
            await loop.create_connection(lambda: upstream, *_address(self._proxy.url), ssl=to_proxy)
            return upstream
        transport, tunnel = await loop.create_connection(_Tunnel, *_address(self._proxy.url), ssl=to_proxy)
        try:
            authority = url.netloc if url.port else url.netloc + b":443"
            transport.write(b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (authority, authority, self._proxy_login))
            await tunnel.opened
            secured = await loop.start_tls(transport, upstream, self._tls, server_hostname=_address(url)[0])
        except BaseException:
            transport.abort()
            raise
        upstream.connection_made(cast(asyncio.Transport, secured))
        return upstream


class _Tunnel(asyncio.Protocol):
    """Reads a proxy's answer to CONNECT."""

    def __init__(self) -> None:
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._head = b""

    def data_received(self, data: bytes) -> None:
        self._head = (self._head + data)[:LARGEST_HEAD]
        if b"\r\n\r\n" in self._head and not self.opened.done():
            if (status := self._head[9:12]).startswith(b"2"):
                self.opened.set_result(None)
            else:
                self.opened.set_exception(OSError(f"the proxy answered {status.decode('ascii', 'replace')}"))

    def connection_lost(self, error: Exception | None) -> None:
        if not self.opened.done():
            self.opened.set_exception(OSError("the proxy closed the connection"))


class _WholeAnswer:
    def __init__(self) -> None:
        self.arrived: asyncio.Future[tuple[int, bytes]] = asyncio.get_running_loop().create_future()
        self._status, self._body = 0, bytearray()

    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._status = status

    def on_body(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > LARGEST_ANSWER:
            raise provider_failed("The provider's answer is too large.")

    def on_end(self) -> None:
        if not self.arrived.done():
            self.arrived.set_result((self._status, bytes(self._body)))

    def on_failure(self, failure: Refusal) -> None:
        if not self.arrived.done():
            self.arrived.set_exception(failure)

    def flush(self) -> None:
        """Nothing is passed on before the end."""


def _address(url: httpx.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
