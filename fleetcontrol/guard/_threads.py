"""Threads that outlive the coroutine which awaited them.

Cancelling `asyncio.to_thread` and its like ends the wait and not the work, and neither asyncio nor AnyIO says when the
work ends. Their pools' frames do, without anything being patched.
"""

import sys
import threading
import time
from contextvars import Context
from types import FrameType

from fleetcontrol.guard._current import CURRENT
from fleetcontrol.guard._progress import Progress

LOOK_SECONDS = 0.05


class Threads:
    """Made as a task's async work starts."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._earlier = [job for job, _ in _jobs()]

    def keep_in_flight(self, *, interrupted: bool) -> None:
        """Call it as the work ends. A job with no context may be anyone's, and counts if the work was interrupted."""
        left = [job for job, context in _jobs() if (self._owns(context) if context is not None else interrupted)]
        if left := [job for job in left if job not in self._earlier]:
            self._progress.admission.hold(self._progress.label)
            threading.Thread(target=self._outlast, args=(left,), name="fleetcontrol-draining", daemon=True).start()

    def _owns(self, context: Context) -> bool:
        progress = context.get(CURRENT)
        while progress and progress is not self._progress:
            progress = progress.outer
        return progress is not None

    def _outlast(self, left: list[object]) -> None:
        while any(job in left for job, _ in _jobs()):
            time.sleep(LOOK_SECONDS)
        self._progress.admission.leave(self._progress.label, False)


def _jobs() -> list[tuple[object, Context | None]]:
    """What each pool thread is running, and in which context."""
    return [job for frame in sys._current_frames().values() if (job := _job(frame))]


def _job(frame: FrameType | None) -> tuple[object, Context | None] | None:
    while frame:
        if frame.f_code.co_qualname == "_WorkItem.run" and (item := frame.f_locals.get("self")):
            call = item.task[0] if hasattr(item, "task") else item.fn  # Python 3.14 renamed it.
            context = getattr(getattr(call, "func", call), "__self__", None)
            return item, context if isinstance(context, Context) else None
        if frame.f_code.co_qualname == "WorkerThread.run":
            names = frame.f_locals
            future, context = names.get("future"), names.get("context")
            return (future, context) if future is not None and isinstance(context, Context) else None
        frame = frame.f_back
    return None
