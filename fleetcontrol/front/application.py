"""The ASGI application: the front, with Django behind it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from django.conf import settings
from django.db import Error

from fleetcontrol.front.batches import DatabaseThread
from fleetcontrol.front.callers import Callers
from fleetcontrol.front.http import GATE, Answer, Call, Message, Paths, Receive, Route, Send
from fleetcontrol.front.limits import BYTES_PER_CALL, REFUSING_SECONDS, Allowance, Bodies
from fleetcontrol.front.pools import Pool, pools_by_route
from fleetcontrol.front.routes import Routes
from fleetcontrol.front.scheduling import Scheduler, Timers
from fleetcontrol.tasks.background import keeping_deadlines
from fleetcontrol.validation.refusals import Flooding, Refusal
from fleetcontrol.verdicts.observers import note_backlog

_BACKLOG_SECONDS = 1.0


class Application:
    def __init__(self) -> None:
        self._paths = paths = Paths()
        callers = Callers()
        self._scheduler, self._bodies, self._allowance = Scheduler(), Bodies(Timers()), Allowance(paths, callers)
        self._routes = routes = Routes(self._scheduler)
        self._crowded = {paths.acks, paths.enrol, paths.usage}
        self._fast: dict[Route, Callable[[Call], Awaitable[Answer | None]]] = {}
        if settings.FRONT:
            self._fast = {
                paths.feed: routes.feed,
                paths.gateway_feed: routes.gateway_feed,
                paths.acks: routes.acks,
                paths.usage: routes.usage,
                paths.enrol: routes.enrol,
                GATE: routes.gate,
            }
        self._pools, self._people = pools_by_route(paths, callers), Pool(callers, threads=8)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        scope["path"] = self._paths.unprefixed(scope["path"])
        route = self._paths.route(scope["method"], scope["path"])
        if route in self._crowded and (turn := self._scheduler.arrive()):
            await turn
        call, held = Call(scope, receive), False
        try:
            # A proxy may pass on the length of a body that it does not send.
            if route is not GATE and scope["method"] not in ("GET", "HEAD"):
                await self._bodies.read(call, receive)
            held = self._allowance.admit(call, route)
            if route == self._paths.acks and len(call.body) > BYTES_PER_CALL:
                await self._allowance.admit_long_ack(call)
            if (fast := self._fast.get(route)) and (answer := await fast(call)):
                return await answer.send(send)
            return await self._pools.get(route, self._people)(call, send)
        except Refusal as refusal:
            if isinstance(refusal, Flooding):
                await asyncio.sleep(REFUSING_SECONDS)
            return await Answer.refusing(refusal).send(send)
        finally:
            if call.room:
                self._bodies.release(call)
            if held:
                self._allowance.end_poll(call)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        tasks = [asyncio.create_task(loop()) for loop in self._routes.loops if settings.FRONT]
        tasks.append(asyncio.create_task(self._note_backlogs()))
        with keeping_deadlines():
            await send({"type": "lifespan.startup.complete"})
            await receive()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await send({"type": "lifespan.shutdown.complete"})

    async def _note_backlogs(self) -> None:
        """Reports that wait here may contradict any claim, so every process's board must know of them."""
        thread = DatabaseThread("note_backlog")
        with thread:
            while True:
                await asyncio.sleep(_BACKLOG_SECONDS / 2)
                if secrets := self._pools[self._paths.activity].unanswered_for(_BACKLOG_SECONDS):
                    with suppress(Error):
                        await thread.run(note_backlog, secrets)
