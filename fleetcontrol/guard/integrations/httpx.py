"""Transports that put each request of an httpx or httpx2 client through a guard."""

import asyncio
import copy
import gc
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from queue import Empty, SimpleQueue
from typing import Any, Self

import httpx

from fleetcontrol.guard import Guard
from fleetcontrol.guard.adapter import Adapter, known_kind

__all__ = ["AsyncGuardedTransport", "GuardedTransport"]

_HEADER = "Fleetcontrol-Token"
_FIRST_HOP = "fleetcontrol_first_hop"
_LOOK_SECONDS, _LONGEST_REST = 0.25, 5
# The SDKs of Anthropic and others are built on httpx2, which has the same interface and classes of its own.
_LIBRARIES = [import_module(name) for name in ("httpx", "httpx2") if find_spec(name)]
# Anthropic's SDK refuses a transport that derives from httpx's, and httpx takes any. Each checks the class of a stream.
_Transport: Any = _LIBRARIES[-1].BaseTransport
_AsyncTransport: Any = _LIBRARIES[-1].AsyncBaseTransport
_STREAMS = {kind: None for each in _LIBRARIES for kind in (each.SyncByteStream, each.AsyncByteStream)}
_Stream: Any = type("_Stream", tuple(_STREAMS), {})


class _Guarded:
    _default: str

    def __init__(
        self,
        guard: Guard,
        *,
        gateway: str | None = None,
        kind: str = "send",
        tool: str | None = None,
        effect: bool | None = None,
        wait: bool = False,
        transport: Any = None,
    ) -> None:
        self.adapter, self._kind, self._wait = Adapter(guard), known_kind(kind), wait
        self._tool, self._effect = tool, effect
        self._gateway = None if gateway is None else _gateway(gateway)
        self.inner = transport

    def around(self, transport: Any) -> Self:
        guarded = copy.copy(self)
        guarded.inner = transport
        return guarded

    def _sender(self, request: httpx.Request) -> Any:
        """The transport that does the sending. One is made here if this was given to a mount, and not to a client."""
        self.inner = self.inner or getattr(_library_of(request), self._default)()
        return self.inner

    def _label(self, request: httpx.Request) -> dict[str, Any]:
        tool, effect = self.adapter.inside
        return {
            "kind": self._kind,
            # The board shows this, and paths and queries can hold secrets.
            "name": f"{request.method} {request.url.netloc.decode()}",
            "tool": tool if self._tool is None else self._tool,
            "effect": effect if self._effect is None else self._effect,
        }

    def _outgoing(self, request: httpx.Request) -> httpx.Request:
        """A copy of the request, with the token if it is for the gateway. A redirect is built from the original."""
        first_hop = request.extensions.setdefault(_FIRST_HOP, weakref.ref(request))() is request
        headers = request.headers.copy()
        headers.pop(_HEADER, None)
        if first_hop and self._is_for_gateway(request.url) and (token := self.adapter.token):
            headers[_HEADER] = token
        extensions = request.extensions
        return type(request)(request.method, request.url, headers=headers, stream=request.stream, extensions=extensions)

    def _until_closed(self, label: dict[str, Any], response: httpx.Response) -> httpx.Response:
        if not response.is_closed:  # It may have come whole, from a mock or a cache.
            response.stream = _Body(_Transfer(self, label, response.stream))
        return response

    def _end_transfers(self) -> None:
        for transfer in _transfers.copy():
            if transfer.transport is self:
                transfer.end(completed=False)

    def _is_for_gateway(self, url: httpx.URL) -> bool:
        if (gateway := self._gateway) is None:
            return False
        same_origin = (url.scheme, url.host, url.port) == (gateway.scheme, gateway.host, gateway.port)
        return same_origin and f"{url.path}/".startswith(f"{gateway.path.rstrip('/')}/")


class GuardedTransport(_Guarded, _Transport):  # type: ignore[misc]
    """Makes each request of the client that it is given to an action of `kind`, in flight until its response is closed.

    The client's proxies, mounts and TLS settings work as they would without it, or with `transport` in its place. A
    request to `gateway`, or below its path, carries the worker's token, unless it follows a redirect. `wait` is as for
    `guard.action`, and so are `tool` and `effect`. Left out, they are those of the action around the request. With
    none around it, every narrow pause holds it.
    """

    _default = "HTTPTransport"

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with self.adapter.action(**(label := self._label(request)), wait=self._wait):
            return self._until_closed(label, self._sender(request).handle_request(self._outgoing(request)))

    def close(self) -> None:
        if self.inner:
            self.inner.close()
        self._end_transfers()


class AsyncGuardedTransport(_Guarded, _AsyncTransport):  # type: ignore[misc]
    """As `GuardedTransport`, for an `AsyncClient`."""

    _default = "AsyncHTTPTransport"

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        async with self.adapter.action(**(label := self._label(request)), wait=self._wait):
            return self._until_closed(label, await self._sender(request).handle_async_request(self._outgoing(request)))

    async def aclose(self) -> None:
        if self.inner:
            await self.inner.aclose()
        self._end_transfers()


class _Transfer:
    """A response that the server may still be working on. It outlives the response, to close it if that is dropped."""

    def __init__(self, transport: _Guarded, label: dict[str, Any], stream: Any) -> None:
        self.transport, self.stream, self.work = transport, stream, transport.adapter.work(**label)
        self._loop = None
        with suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()
        self.work.retain()
        _transfers.add(self)
        _collector.start()

    def end(self, *, completed: bool) -> None:
        with suppress(KeyError):
            _transfers.remove(self)
            if cause := self.work.interruption:
                # A response that is closed early looks just like one that was read to its end.
                self.transport.adapter.report(self.work.cut_short(cause))
            self.work.end(completed=completed)

    def abandon(self) -> None:
        if isinstance(self.transport, GuardedTransport):
            with suppress(Exception):
                self.stream.close()
        elif self._loop and not self._loop.is_closed():
            closing = asyncio.run_coroutine_threadsafe(self.stream.aclose(), self._loop)
            with suppress(Exception):
                closing.result(_LOOK_SECONDS)  # The program may be blocking its loop until the resume.
        self.end(completed=False)


class _Body(_Stream):  # type: ignore[misc]
    """A response's body, which ends its transfer when it is closed or dropped, or when a read fails."""

    def __init__(self, transfer: _Transfer) -> None:
        self._transfer = transfer

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._transfer.stream
        except Exception:
            self._transfer.end(completed=False)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._transfer.stream:
                yield chunk
        except (Exception, asyncio.CancelledError):
            self._transfer.end(completed=False)
            raise

    def close(self) -> None:
        try:
            self._transfer.stream.close()
        finally:
            self._transfer.end(completed=True)

    async def aclose(self) -> None:
        try:
            await self._transfer.stream.aclose()
        finally:
            self._transfer.end(completed=True)

    def __del__(self) -> None:
        # The garbage collector may run this on a thread that holds the lock of the pool or of the guard.
        if self._transfer in _transfers:
            _collector.dropped.put(self._transfer)


class _Collector:
    """Closes the responses that a program has dropped."""

    def __init__(self) -> None:
        self.dropped: SimpleQueue[_Transfer] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if not (self._thread and self._thread.is_alive()):  # It does not survive a fork.
            self._thread = threading.Thread(target=self._run, name="fleetcontrol-responses", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        looked_for: set[_Transfer] = set()
        rested_at = 0.0
        while True:
            try:
                self.dropped.get(timeout=_LOOK_SECONDS).abandon()
            except Empty:
                # A response is part of a cycle, and a program that sits out a halt sets off no collection.
                awaited = {transfer for transfer in _transfers.copy() if transfer.work.refusal}
                if awaited - looked_for or (awaited and time.monotonic() > rested_at):
                    began = time.thread_time()
                    gc.collect()
                    rested_at = time.monotonic() + min(20 * (time.thread_time() - began), _LONGEST_REST)
                looked_for = awaited


_transfers: set[_Transfer] = set()
_collector = _Collector()


def _guard_every_route(client_class: Any) -> None:
    """Make a client that is given a guarded transport guard its proxies and mounts too, which bypass the transport.

    httpx has no public way to reach the transports that it builds from its options and the proxy variables. If it
    renames these two attributes, making a guarded client fails, so no request goes out unguarded.
    """
    plain = client_class.__init__

    @wraps(plain)
    def init(client: Any, *args: Any, **options: Any) -> None:
        if not isinstance(guarded := options.get("transport"), _Guarded):
            return plain(client, *args, **options)  # type: ignore[no-any-return]
        plain(client, *args, **options | {"transport": guarded.inner})
        client._transport = guarded.around(client._transport)  # noqa: SLF001
        for pattern, mounted in (mounts := client._mounts).items():  # noqa: SLF001
            if mounted and not isinstance(mounted, _Guarded):
                mounts[pattern] = guarded.around(mounted)
        return None

    client_class.__init__ = init


for _library in _LIBRARIES:
    _guard_every_route(_library.Client)
    _guard_every_route(_library.AsyncClient)


def _library_of(request: object) -> Any:
    return next(each for each in _LIBRARIES if isinstance(request, each.Request))


def _gateway(typed: str) -> httpx.URL:
    url = httpx.URL(typed.strip())
    if url.scheme not in ("http", "https") or not url.host or url.query or url.userinfo:
        raise ValueError("gateway= must look like https://host[:port][/path], with no login or query.")
    return httpx.URL(str(url))  # Again, which drops the default port of a scheme typed in capitals.
