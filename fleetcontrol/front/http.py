"""The little of ASGI that the front needs, and telling requests apart."""

import re
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec
from django.conf import settings
from django.urls import reverse

from fleetcontrol.api.authentication import bearer_secret
from fleetcontrol.api.errors import error_body, error_headers
from fleetcontrol.api.feed import FeedQuery
from fleetcontrol.api.fields import Shape
from fleetcontrol.validation.refusals import Refusal

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ALWAYS = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]
Route = tuple[str, str]
GATE = ("any method", "any path below the gate")
_PLAIN = re.compile(
    rb"(?:(?:after=(\d{1,15})|wait=(\d{1,9}(?:\.\d{1,20})?)"
    rb"|nonce=([\w-]{1,200})|(understands=actions))(?:&|\Z)){0,4}"
)


@dataclass(slots=True)
class Call:
    """One request, with its body read."""

    scope: Message
    receive: Receive
    body: bytes = b""
    room: int = 0  # What its body counts for, among those that the process holds.
    secret: str = field(init=False)

    def __post_init__(self) -> None:
        self.secret = bearer_secret(self.header("Authorization"))

    def header(self, name: str) -> str:
        wanted = name.lower().encode()
        return ",".join([value.decode("latin-1") for key, value in self.scope["headers"] if key == wanted])


@dataclass(slots=True)
class Answer:
    status: int
    body: bytes
    headers: Iterable[tuple[bytes, bytes]] = ()

    @classmethod
    def refusing(cls, refusal: Refusal) -> "Answer":
        headers = [(name.lower().encode(), value.encode()) for name, value in error_headers(refusal.status).items()]
        return cls(refusal.status, msgspec.json.encode(error_body(refusal)), headers)

    async def send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": [*_ALWAYS, *self.headers]})
        await send({"type": "http.response.body", "body": self.body})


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

    def named(self, method: str, name: str) -> Route:
        return method, self.unprefixed(reverse(name))

    def route(self, method: str, path: str) -> Route:
        return GATE if f"{path}/".startswith(self._gate) else (method, path.rstrip("/"))

    def unprefixed(self, path: str) -> str:
        """Under a sub-path, some proxies pass it on and some take it off."""
        return path.removeprefix(self._prefix) if self._prefix and f"{path}/".startswith(f"{self._prefix}/") else path


class Poll(NamedTuple):
    after: int | None
    wait: float
    nonce: bytes
    understands: bool


def read_poll(call: Call) -> Poll | None:
    if plain := _PLAIN.fullmatch(call.scope["query_string"]):
        after, wait, nonce, understands = plain.groups(b"")
        return Poll(int(after) if after else None, float(wait or 0), nonce, bool(understands))
    if (query := read_query(call, FeedQuery)) is None:
        return None
    return Poll(query["after"], query["wait"], query["nonce"].encode(), query["understands"])


def read_query(call: Call, shape: type[Shape]) -> dict[str, Any] | None:
    typed = dict(parse_qsl(call.scope["query_string"].decode("latin-1"), keep_blank_values=True))
    query = shape(data={name: value for name, value in typed.items() if value.strip()})
    return dict(query.validated_data) if query.is_valid() else None
