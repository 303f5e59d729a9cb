"""The ASGI application: the front, with Django behind it."""

import asyncio
from collections.abc import Awaitable, Callable

from django.conf import settings
from django.urls import reverse

from fleetcontrol.front.alarms import Alarms
from fleetcontrol.front.allowance import HeldPolls, Rate
from fleetcontrol.front.bodies import Bodies
from fleetcontrol.front.handoff import Handoff
from fleetcontrol.front.http import Answer, Call, Message, Receive, Send
from fleetcontrol.front.polls import read_poll
from fleetcontrol.front.routes import Routes
from fleetcontrol.front.turns import Turns
from fleetcontrol.refusals import Refusal
from fleetcontrol.scopes.secrets import prefix_of
from fleetcontrol.tasks.embedded import keeping_deadlines

Route = Callable[[Call], Awaitable[Answer | None]]
_BOARD_DECISIONS = ("board:publish", "board:pause-everything")
_GATE = ("any method", "any path below the gate")
_WORKER = prefix_of("worker")
# More would wait for longer than a guard does, and be served when it had already asked again.
_ENROLMENTS_WAITING = 1000


class Application:
    def __init__(self) -> None:
        self._prefix = settings.FORCE_SCRIPT_NAME or ""
        self._turns, self._bodies = Turns(), Bodies(Alarms())
        self._routes = Routes(self._turns)
        self._gate = self._path("api:gate") + "/"
        self._feed, acks = ("GET", self._path("api:feed")), ("POST", self._path("api:acks"))
        self._enrol = ("POST", self._path("api:workers"))
        self._crowded = {self._feed, acks, self._enrol}
        self._fast: dict[tuple[str, str], Route] = {}
        if settings.FRONT:
            routes = self._routes
            self._fast = {self._feed: routes.feed, acks: routes.acks, self._enrol: routes.enrol, _GATE: routes.gate}
        # A worker that floods any other route can still hear a stop.
        self._polling, self._calling, self._held = Rate(), Rate(), HeldPolls()
        # Each kind of traffic has threads of its own, so that no crowd of workers or readers can keep a stop waiting.
        fleet = Handoff(threads=4 if settings.FRONT else 200)
        deciding, self._people = Handoff(threads=4, urgent=True), Handoff(threads=8)
        # Each has more threads than its slow work may hold: see `logins.lanes`.
        logins, sso = Handoff(threads=10), Handoff(threads=6)
        self._handoffs = {
            self._feed: fleet,
            acks: fleet,
            **{("POST", self._path(name)): logins for name in ("account_login", "mfa_authenticate")},
            **{("GET", self._path(name)): sso for name in ("sso", "sso-return")},
            _GATE: Handoff(threads=4),
            ("POST", self._path("api:activity")): Handoff(threads=2),
            self._enrol: Handoff(threads=2, waiting=_ENROLMENTS_WAITING),
            ("DELETE", self._path("api:sign-off")): fleet,
            ("POST", self._path("api:epochs")): deciding,
            **{(method, self._path(name)): deciding for method in ("GET", "POST") for name in _BOARD_DECISIONS},
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        scope["path"] = self._unprefixed(scope["path"])
        call, route = Call(scope, receive=receive), (scope["method"], scope["path"].rstrip("/"))
        if f"{route[1]}/".startswith(self._gate):
            route = _GATE
        if route in self._crowded and (turn := self._turns.arrive()):
            await turn
        held = False
        try:
            # A gateway may pass on the length of a body that it does not send.
            if route != _GATE and scope["method"] not in ("GET", "HEAD"):
                await self._bodies.read(call, receive)
            if call.secret.startswith(_WORKER) and route not in (_GATE, self._enrol):
                held = self._admit(call, route)
            if route in self._fast and (answer := await self._fast[route](call)):
                return await answer.send(send)
            return await self._handoffs.get(route, self._people)(call, send)
        except Refusal as refusal:
            return await Answer.refusing(refusal).send(send)
        finally:
            if call.room:
                self._bodies.release(call)
            if held:
                self._held.end(call.secret)

    def _admit(self, call: Call, route: tuple[str, str]) -> bool:
        """Refuse a worker that floods. True for a poll that may be held."""
        (self._polling if route == self._feed else self._calling).spend(call.secret, len(call.body))
        if route != self._feed or not ((poll := read_poll(call)) and poll.wait):
            return False
        self._held.begin(call.secret)
        return True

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
