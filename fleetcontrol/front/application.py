"""What one server process answers: the front, with Django behind it."""

import asyncio
import signal
import socket
from contextlib import suppress

from django.conf import settings
from django.db import Error

from fleetcontrol.front.batches import DatabaseThread
from fleetcontrol.front.callers import Callers
from fleetcontrol.front.connections import Connections, Handler
from fleetcontrol.front.http import GATE, Answer, Call, Paths, Route
from fleetcontrol.front.limits import BYTES_PER_CALL, REFUSING_SECONDS, Allowance
from fleetcontrol.front.pools import Pool, pools_by_route
from fleetcontrol.front.routes import Routes
from fleetcontrol.front.scheduling import Scheduler
from fleetcontrol.tasks.background import keeping_deadlines
from fleetcontrol.validation.refusals import Flooding, Refusal
from fleetcontrol.verdicts.observers import note_backlog

ENDING_SECONDS = 2
_BACKLOG_SECONDS = 1.0


class Application:
    def __init__(self) -> None:
        self.paths = paths = Paths()
        callers = Callers()
        self._scheduler, self._allowance = Scheduler(), Allowance(paths, callers)
        self._routes = routes = Routes(self._scheduler)
        self._crowded = {paths.acks, paths.enrol, paths.sign_off, paths.usage}
        self._fast: dict[Route, Handler] = {}
        if settings.FRONT:
            self._fast = {
                paths.feed: routes.feed,
                paths.gateway_feed: routes.gateway_feed,
                paths.acks: routes.acks,
                paths.usage: routes.usage,
                paths.enrol: routes.enrol,
                paths.sign_off: routes.sign_off,
                GATE: routes.gate,
            }
        self._pools, self._people = pools_by_route(paths, callers), Pool(callers, threads=8, gives_way=True)

    async def __call__(self, call: Call) -> Answer | None:
        route, held = call.route, False
        if route in self._crowded and (turn := self._scheduler.arrive()):
            await turn
        try:
            held = self._allowance.admit(call)
            if len(call.body) > BYTES_PER_CALL and route == self.paths.acks:
                await self._allowance.admit_long_ack(call)
            if (fast := self._fast.get(route)) and (answer := await fast(call)):
                return answer
            return await self._pools.get(route, self._people)(call)
        except Refusal as refusal:
            if isinstance(refusal, Flooding):
                await asyncio.sleep(REFUSING_SECONDS)
            return Answer.refusing(refusal)
        finally:
            if held:
                self._allowance.end_poll(call)

    async def serve(self, listener: socket.socket) -> None:
        """Until SIGTERM."""
        loop, connections, ending = asyncio.get_running_loop(), Connections(self, self.paths), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, ending.set)
        loops = [connections.keep_times, self._note_backlogs, *(self._routes.loops if settings.FRONT else ())]
        with keeping_deadlines():
            # A loop that fails ends the process, and `serve` starts another.
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(each()) for each in loops]
                await connections.listen(listener)
                await ending.wait()
                await connections.close(ENDING_SECONDS)
                for task in tasks:
                    task.cancel()

    async def _note_backlogs(self) -> None:
        """Reports that wait here may contradict any claim, so every process's board must know of them."""
        thread = DatabaseThread("note_backlog")
        with thread:
            while True:
                await asyncio.sleep(_BACKLOG_SECONDS / 2)
                if secrets := self._pools[self.paths.activity].unanswered_for(_BACKLOG_SECONDS):
                    with suppress(Error):
                        await thread.run(note_backlog, secrets)
