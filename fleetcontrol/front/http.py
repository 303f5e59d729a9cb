"""The little of ASGI that the front needs."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fleetcontrol.api.authentication import bearer_secret
from fleetcontrol.api.errors import error_body, error_headers
from fleetcontrol.refusals import Refusal

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ALWAYS = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]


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
