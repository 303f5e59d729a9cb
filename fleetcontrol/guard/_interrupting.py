"""Cancelling a task's async work when a stop or a cancel arrives."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fleetcontrol.guard._errors import Halted
from fleetcontrol.guard._progress import Progress

TIMER_SECONDS = 1.0


@contextmanager
def interrupting(progress: Progress) -> Iterator[None]:
    """Like `asyncio.timeout`, it cancels the running task, and raises the cause in place of that cancellation."""
    watch = _Watch(progress)
    try:
        with progress.admission.changes.waking(watch.wake):
            yield
    except asyncio.CancelledError:
        if watch.cause and watch.task.cancelling() <= watch.earlier_cancels + 1:
            raise type(watch.cause)(*watch.cause.args) from None
        raise
    finally:
        watch.end()


class _Watch:
    def __init__(self, progress: Progress) -> None:
        task = asyncio.current_task()
        assert task
        self.task, self.earlier_cancels = task, task.cancelling()
        self.cause: Halted | None = None
        self._progress = progress
        self._loop = task.get_loop()
        self._ended = False
        self._timer = self._loop.call_soon(self._tick)

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop was closed under its task.
            self._loop.call_soon_threadsafe(self._look)

    def end(self) -> None:
        self._ended = True
        self._timer.cancel()
        if self.cause:
            self.task.uncancel()

    def _tick(self) -> None:
        # A guard with no thread hears of a stop only when it is asked.
        self._timer = self._loop.call_later(TIMER_SECONDS, self._tick)
        self._progress.admission.prepare()
        self._look()

    def _look(self) -> None:
        if self._ended or self.cause or not (cause := self._progress.interruption()):
            return
        self.cause = cause
        self._progress.note_refusal(cause)
        if not self._progress.admission.idle():
            self._progress.hold()  # One branch may be waiting while another is about to abandon a thread.
        self.task.cancel()
