"""A callback given to `guard.on_stop`."""

import inspect
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._changes import log

BLOCKED_SECONDS = 1.0


class StopCallback:
    """Runs once for each stop: on the event loop that registered it, or else on a thread of its own."""

    def __init__(self, admission: Admission, callback: Callable[[], object]) -> None:
        import asyncio  # Slow to import, so left to the programs that need it.

        self._admission = admission
        self._callback = callback
        self._called: dict[int, object] = {}
        self._pid = os.getpid()
        self._loop = None
        with suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()

    def call_if_stopped(self, *_: object) -> None:
        stop, claim = self._admission.last_stop, object()
        if stop is None or not self._admission.cancelling():
            return
        # One atomic step, because the thread that registers races with the one that announces.
        if self._called.setdefault(id(stop), (stop, claim)) == (stop, claim):
            self._start()

    def _start(self) -> None:
        import asyncio

        if self._loop and self._pid != os.getpid():
            return  # The loop and its tasks are the parent's.
        owed = [True]  # Whoever takes this runs the callback.
        on_loop = self._loop is not None and self._loop.is_running()
        if self._loop and on_loop:
            asyncio.run_coroutine_threadsafe(self._run_on_loop(owed), self._loop)
        # A notebook's cells run inside its kernel's loop, and block it for as long as they work.
        if not on_loop or "ipykernel" in sys.modules:
            delay = BLOCKED_SECONDS if on_loop else 0
            threading.Thread(target=self._run_on_thread, args=(owed, delay), name="on_stop", daemon=True).start()

    async def _run_on_loop(self, owed: list[bool]) -> None:
        await self._finish(self._call(owed))

    def _run_on_thread(self, owed: list[bool], delay: float) -> None:
        import asyncio

        time.sleep(delay)
        if work := self._call(owed):
            asyncio.run(self._finish(work))

    def _call(self, owed: list[bool]) -> Awaitable[object] | None:
        try:
            owed.pop()
        except IndexError:
            return None
        try:
            result = self._callback()
        except Exception:
            log.exception("An on_stop callback failed.")
            return None
        return result if inspect.isawaitable(result) else None

    async def _finish(self, work: Awaitable[object] | None) -> None:
        try:
            if work:
                await work
        except Exception:
            log.exception("An on_stop callback failed.")
