"""Keeping a call out of the server's own network.

Each connection is checked as it is made, by Python's audit hook on sockets. That sees the address itself, after any
look-up or redirect, whichever library makes the call: Apprise alone has requests, smtplib and plain sockets.
"""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from fleetcontrol.destinations.addresses import Address, Place, is_internal, unwrapped
from fleetcontrol.validation.refusals import Invalid

Endpoint = tuple[str, int | None]
_USUAL_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


class NotAllowed(Invalid):
    """It names no host, which may be a channel's secret."""

    def __init__(self) -> None:
        super().__init__(
            "It leads into the server's own network. An admin of '*' can allow that destination, or add it themselves.",
            field="url",
        )


@dataclass(frozen=True)
class Limits:
    """Calls may go to the public internet, and to what is `allowed`."""

    allowed: tuple[Place, ...] = ()

    def permits(self, host: str, port: int | None) -> bool:
        """With no port, whether some port is allowed. A name that leads nowhere yet passes."""
        places = [place for place in self.allowed if port is None or place.port in (None, port)]
        return all(not is_internal(each) or any(_holds(place, each) for place in places) for each in _addresses(host))


@dataclass
class _Call:
    limits: Limits
    was_refused: bool = False


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def endpoint_of(url: str) -> Endpoint:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or _USUAL_PORTS.get(parts.scheme)


def require_allowed(limits: Limits, endpoints: list[Endpoint]) -> None:
    if not all(limits.permits(*each) for each in endpoints):
        raise NotAllowed


@contextmanager
def within(limits: Limits | None, endpoints: list[Endpoint]) -> Iterator[None]:
    """Hold this thread's connections to the limits, if there are any.

    The `endpoints` that it means to call are checked first, since through a proxy no connection shows them.
    """
    if limits is None:
        yield
        return
    require_allowed(limits, endpoints)
    _install_hook()
    reset = _call.set(call := _Call(Limits((*limits.allowed, *proxies()))))
    try:
        yield
    except Exception:
        if call.was_refused:
            raise NotAllowed from None
        raise
    finally:
        _call.reset(reset)


def is_limited() -> bool:
    return _call.get() is not None


@cache
def _install_hook() -> None:
    """Only at first need, since a hook costs every audited call a little, and cannot be removed."""
    sys.addaudithook(_check_connection)


def _check_connection(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and (call := _call.get()):
        sock, target = arguments
        if target is None:
            return
        # An empty host means this machine.
        if not (sock.family in (socket.AF_INET, socket.AF_INET6) and target[0] and call.limits.permits(*target[:2])):
            call.was_refused = True
            raise PermissionError("That destination is not allowed.")


def _holds(place: Place, address: Address) -> bool:
    return address in (_addresses(place.where) if isinstance(place.where, str) else place.where)


def _addresses(host: str) -> list[Address]:
    with suppress(ValueError):
        return [unwrapped(ip_address(host))]
    try:
        return [unwrapped(ip_address(found[4][0])) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, ValueError):
        return []


def proxies() -> Iterator[Place]:
    """The operator's own proxies, which are usually in the server's network."""
    for scheme, url in getproxies().items():
        if scheme in ("http", "https", "all"):
            with suppress(ValueError):
                yield Place(*endpoint_of(url.strip() if "://" in url else f"http://{url.strip()}"))
