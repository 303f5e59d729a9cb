"""A callback given to `guard.on_stop`."""

import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._changes import log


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
        if self._loop and self._loop.is_running():
            asyncio.run_coroutine_threadsafe(self._run_on_loop(), self._loop)
        else:
            threading.Thread(target=self._run_on_thread, name="on_stop", daemon=True).start()

    async def _run_on_loop(self) -> None:
        await self._finish(self._call())

    def _run_on_thread(self) -> None:
        import asyncio

        if work := self._call():
            asyncio.run(self._finish(work))

    def _call(self) -> Awaitable[object] | None:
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
