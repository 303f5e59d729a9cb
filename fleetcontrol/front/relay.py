"""Passing Django's answer on, so that a reader who leaves or stalls in mid-download does not keep its thread."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fleetcontrol.front.http import Call, Message, Send

STALL_SECONDS = 60


class Relay:
    """A `send` that never fails or waits for good. The thread behind it would then wait for good too."""

    def __init__(self, call: Call, send: Send) -> None:
        self.ended = False
        self._call, self._send, self._messages = call, send, 0
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, message: Message) -> None:
        self._messages += 1
        # An ordinary answer is a start, a body and an end.
        if self._messages == 4:
            self._watcher = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(STALL_SECONDS):
                if not self.ended:
                    await self._send(message)
        except Exception:
            self.ended = True

    def close(self) -> None:
        self.ended = True
        if self._watcher:
            self._watcher.cancel()

    async def _watch(self) -> None:
        await until_it_leaves(self._call)
        self.ended = True


async def until_it_leaves(call: Call) -> None:
    while (await call.receive())["type"] != "http.disconnect":
        pass


def while_read(application: Any, environ: dict[str, Any], start_response: Any) -> Iterator[bytes]:
    with closing(application(environ, start_response)) as response:
        for chunk in response:
            if environ["asgi.scope"]["relay"].ended:
                return
            yield chunk
