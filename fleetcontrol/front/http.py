"""A request and its answer, and telling requests apart."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

import msgspec
from django.conf import settings
from django.urls import reverse

from fleetcontrol.api.authentication import bearer_secret
from fleetcontrol.api.errors import error_body, error_headers
from fleetcontrol.api.feed import FeedQuery
from fleetcontrol.api.fields import Shape
from fleetcontrol.validation.refusals import Refusal

if TYPE_CHECKING:
    from fleetcontrol.front.connections import Connection

JSON = b"content-type: application/json\r\ncache-control: no-store\r\n"
Route = tuple[str, str]
GATE = ("any method", "any path below the gate")
_PLAIN = re.compile(
    rb"(?:(?:after=(\d{1,15})|wait=(\d{1,9}(?:\.\d{1,20})?)"
    rb"|nonce=([\w-]{1,200})|(understands=actions))(?:&|\Z)){0,4}"
)


class Poll(NamedTuple):
    after: int | None
    wait: float
    nonce: bytes
    understands: bool


class Call:
    """One request. Its headers' names are in lower case, and it has a `poll` if it is a valid read of the feed."""

    __slots__ = ("body", "connection", "headers", "method", "path", "poll", "query", "route", "secret")

    def __init__(
        self, connection: "Connection", paths: "Paths", method: bytes, url: bytes, headers: list[tuple[bytes, bytes]]
    ) -> None:
        path, _, self.query = url.partition(b"?")
        self.connection, self.body = connection, b""
        self.method, self.path, self.route = paths.find(method, path)
        self.headers = dict(headers)
        if len(self.headers) < len(headers):
            for name in self.headers:
                self.headers[name] = (b"; " if name == b"cookie" else b",").join(v for n, v in headers if n == name)
        self.secret = bearer_secret(self.headers.get(b"authorization", b"").decode("latin-1"))
        self.poll = _read_poll(self) if self.route == paths.feed else None

    def header(self, name: str) -> str:
        return self.headers.get(name.lower().encode(), b"").decode("latin-1").strip()


@dataclass(slots=True)
class Answer:
    status: int
    body: bytes
    headers: bytes = JSON  # As lines, without the length.

    @classmethod
    def refusing(cls, refusal: Refusal) -> "Answer":
        headers = "".join(f"{name.lower()}: {value}\r\n" for name, value in error_headers(refusal.status).items())
        return cls(refusal.status, msgspec.json.encode(error_body(refusal)), JSON + headers.encode())


class Paths:
    def __init__(self) -> None:
        self._prefix = settings.FORCE_SCRIPT_NAME or ""
        self._gate = self.named("GET", "api:gate")[1] + "/"
        self.feed, self.acks = self.named("GET", "api:feed"), self.named("POST", "api:acks")
        self.gateway_feed = self.named("GET", "api:gateway-feed")
        self.gateway_acks = self.named("POST", "api:gateway-acks")
        self.usage = self.named("POST", "api:usage")
        self.activity = self.named("POST", "api:activity")
        self.enrol, self.sign_off = self.named("POST", "api:workers"), self.named("DELETE", "api:sign-off")
        self.find = lru_cache(32)(self._find)

    def named(self, method: str, name: str) -> Route:
        return method, self._unprefixed(reverse(name))

    def _find(self, sent_method: bytes, sent_path: bytes) -> tuple[str, str, Route]:
        sent_path = sent_path if sent_path.startswith(b"/") else urlsplit(sent_path).path
        method, path = sent_method.decode(), self._unprefixed(unquote_to_bytes(sent_path).decode(errors="replace"))
        return method, path, GATE if f"{path}/".startswith(self._gate) else (method, path.rstrip("/"))

    def _unprefixed(self, path: str) -> str:
        """Under a sub-path, some proxies pass it on and some take it off."""
        return path.removeprefix(self._prefix) if self._prefix and f"{path}/".startswith(f"{self._prefix}/") else path


def _read_poll(call: Call) -> Poll | None:
    if plain := _PLAIN.fullmatch(call.query):
        after, wait, nonce, understands = plain.groups(b"")
        return Poll(int(after) if after else None, float(wait or 0), nonce, bool(understands))
    if (query := read_query(call, FeedQuery)) is None:
        return None
    return Poll(query["after"], query["wait"], query["nonce"].encode(), query["understands"])


def read_query(call: Call, shape: type[Shape]) -> dict[str, Any] | None:
    typed = dict(parse_qsl(call.query.decode("latin-1"), keep_blank_values=True))
    query = shape(data={name: value for name, value in typed.items() if value.strip()})
    return dict(query.validated_data) if query.is_valid() else None
