"""The ASGI application: the front, with Django behind it."""

import asyncio
from collections.abc import Awaitable, Callable

from django.conf import settings
from django.urls import reverse

from fleetcontrol.front.bodies import read_body
from fleetcontrol.front.handoff import Handoff
from fleetcontrol.front.http import Answer, Call, Message, Receive, Send
from fleetcontrol.front.routes import Routes
from fleetcontrol.refusals import Refusal
from fleetcontrol.tasks.embedded import keeping_deadlines

Route = Callable[[Call], Awaitable[Answer | None]]
_BOARD_DECISIONS = ("board:publish", "board:pause-everything")
_GATE = ("any method", "any path below the gate")


class Application:
    def __init__(self) -> None:
        self._prefix = settings.FORCE_SCRIPT_NAME or ""
        self._routes = Routes()
        feed, acks, self._gate = self._path("api:feed"), self._path("api:acks"), self._path("api:gate")
        self._fast: dict[tuple[str, str], Route] = {}
        if settings.FRONT:
            self._fast = {("GET", feed): self._routes.feed, ("POST", acks): self._routes.acks, _GATE: self._routes.gate}
        # Each kind of traffic has threads of its own, so that no crowd of workers or readers can keep a stop waiting.
        fleet = Handoff(threads=4 if settings.FRONT else 200)
        deciding, self._people = Handoff(threads=4, urgent=True), Handoff(threads=8)
        self._handoffs = {
            ("GET", feed): fleet,
            ("POST", acks): fleet,
            _GATE: Handoff(threads=4),
            ("POST", self._path("api:activity")): Handoff(threads=2),
            ("POST", self._path("api:workers")): fleet,
            ("DELETE", self._path("api:sign-off")): fleet,
            ("POST", self._path("api:epochs")): deciding,
            **{(method, self._path(name)): deciding for method in ("GET", "POST") for name in _BOARD_DECISIONS},
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        scope["path"] = self._unprefixed(scope["path"])
        call, route = Call(scope, receive=receive), (scope["method"], scope["path"].rstrip("/"))
        if f"{route[1]}/".startswith(f"{self._gate}/"):
            route = _GATE
        try:
            # A gateway may pass on the length of a body that it does not send.
            if route != _GATE and scope["method"] not in ("GET", "HEAD"):
                call.body = await read_body(receive)
            answer = await self._fast[route](call) if route in self._fast else None
        except Refusal as refusal:
            answer = Answer.refusing(refusal)
        if answer:
            return await answer.send(send)
        return await self._handoffs.get(route, self._people)(call, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        tasks = [asyncio.create_task(duty()) for duty in self._routes.duties if settings.FRONT]
        with keeping_deadlines():
            await send({"type": "lifespan.startup.complete"})
            await receive()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await send({"type": "lifespan.shutdown.complete"})

    def _path(self, name: str) -> str:
        return self._unprefixed(reverse(name))

    def _unprefixed(self, path: str) -> str:
        """Under a sub-path, some proxies pass it on and some take it off."""
        return path.removeprefix(self._prefix) if f"{path}/".startswith(f"{self._prefix}/") else path
