"""httpx transports that put each request through a guard."""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

import httpx

from fleetcontrol.guard._action import Action
from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard._kinds import known_kind

__all__ = ["AsyncGuardedTransport", "GuardedTransport"]

_HEADER = "Fleetcontrol-Token"
_FIRST_HOP = "fleetcontrol_first_hop"
_Inner = TypeVar("_Inner", httpx.BaseTransport, httpx.AsyncBaseTransport)


class _Guarded(Generic[_Inner]):
    _default: Callable[[], _Inner]

    def __init__(
        self,
        guard: Guard,
        *,
        gateway: str | None = None,
        kind: str = "send",
        wait: bool = False,
        transport: _Inner | None = None,
    ) -> None:
        self._guard, self._kind, self._wait = guard, known_kind(kind), wait
        self._gateway = None if gateway is None else _gateway(gateway)
        self._inner: _Inner = transport or type(self)._default()

    def _action(self, request: httpx.Request) -> Action:
        # The board shows this, and paths and queries can hold secrets.
        return self._guard.action(self._kind, f"{request.method} {request.url.netloc.decode()}", wait=self._wait)

    def _outgoing(self, request: httpx.Request) -> httpx.Request:
        """A copy, because httpx builds a redirect from the headers and the extensions of the original."""
        first_hop = request.extensions.setdefault(_FIRST_HOP, weakref.ref(request))() is request
        headers = request.headers.copy()
        headers.pop(_HEADER, None)
        if first_hop and self._is_for_gateway(request.url) and (token := self._guard._token()):
            headers[_HEADER] = token
        extensions = request.extensions
        return httpx.Request(request.method, request.url, headers=headers, stream=request.stream, extensions=extensions)

    def _is_for_gateway(self, url: httpx.URL) -> bool:
        if (gateway := self._gateway) is None:
            return False
        same_origin = (url.scheme, url.host, url.port) == (gateway.scheme, gateway.host, gateway.port)
        return same_origin and f"{url.path}/".startswith(f"{gateway.path.rstrip('/')}/")


class GuardedTransport(_Guarded[httpx.BaseTransport], httpx.BaseTransport):
    """Makes each request an action of `kind`, in flight until its response is closed.

    A request to `gateway`, or below its path, carries the worker's token, unless it follows a redirect. `wait` is as
    for `guard.action`. Pass your own `transport` for TLS, proxy and pool settings.
    """

    _default = httpx.HTTPTransport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        (action := self._action(request)).__enter__()
        with _InFlight(action) as in_flight:
            return in_flight.until_closed(self._inner.handle_request(self._outgoing(request)))

    def close(self) -> None:
        self._inner.close()


class AsyncGuardedTransport(_Guarded[httpx.AsyncBaseTransport], httpx.AsyncBaseTransport):
    """As `GuardedTransport`, for `httpx.AsyncClient`."""

    _default = httpx.AsyncHTTPTransport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await (action := self._action(request)).__aenter__()
        with _InFlight(action) as in_flight:
            return in_flight.until_closed(await self._inner.handle_async_request(self._outgoing(request)))

    async def aclose(self) -> None:
        await self._inner.aclose()


class _InFlight(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A response's body, which ends the action when it is closed, or when the request or a read fails."""

    def __init__(self, action: Action) -> None:
        self._open = [action]

    def until_closed(self, response: httpx.Response) -> httpx.Response:
        if response.is_closed:  # It came whole, from a mock or a cache.
            self._end(None)
        else:
            self._body, response.stream = response.stream, self
        return response

    def __enter__(self) -> "_InFlight":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and error_type is not GeneratorExit:
            self._end(error_type)

    def __iter__(self) -> Iterator[bytes]:
        assert isinstance(self._body, httpx.SyncByteStream)
        with self:
            yield from self._body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        assert isinstance(self._body, httpx.AsyncByteStream)
        with self:
            async for chunk in self._body:
                yield chunk

    def close(self) -> None:
        assert isinstance(self._body, httpx.SyncByteStream)
        with self:
            self._body.close()
        self._end(None)

    async def aclose(self) -> None:
        assert isinstance(self._body, httpx.AsyncByteStream)
        with self:
            await self._body.aclose()
        self._end(None)

    def _end(self, error_type: type[BaseException] | None) -> None:
        if self._open:
            self._open.pop().__exit__(error_type, None, None)


def _gateway(typed: str) -> httpx.URL:
    url = httpx.URL(typed.strip())
    if url.scheme not in ("http", "https") or not url.host or url.query or url.userinfo:
        raise ValueError("gateway= must look like https://host[:port][/path], with no login or query.")
    return httpx.URL(str(url))  # Again, which drops the default port of a scheme typed in capitals.
