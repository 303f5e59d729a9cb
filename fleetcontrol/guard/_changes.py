"""Telling others that a guard has changed."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from fleetcontrol.guard._masking import mask_secrets


def _mask_failure(record: logging.LogRecord) -> bool:
    """The program's exceptions quote the URLs that it called. One that holds a secret is logged as masked text."""
    if record.exc_info:
        record.msg, record.args = mask_secrets(record.getMessage()), ()
        trace = logging.Formatter().formatException(record.exc_info)
        if (masked := mask_secrets(trace)) != trace:
            record.exc_info, record.exc_text = None, masked
    return True


log = logging.getLogger("fleetcontrol.guard")
log.addFilter(_mask_failure)

# A ring does not wake gevent if it comes from a thread that was started before the monkey patching.
LONGEST_WAIT = 1.0

State = Literal["run", "pause", "stop", "out_of_contact"]


class Status(NamedTuple):
    state: State
    epoch: int
    reason: str


class Bell:
    """Wakes one thread. Unlike an Event, it may be rung by a signal handler that interrupted that thread."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()  # Looked up now, since gevent replaces it.

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float | None) -> None:
        """It may return early, so look again afterwards."""
        with suppress(queue.Empty):
            self._rings.get(timeout=LONGEST_WAIT if seconds is None else min(max(seconds, 0), LONGEST_WAIT))


class Changes:
    """Wakers are told to look again, whatever happened. Listeners get each new state or epoch, in order."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status
        self._listeners: dict[object, Callable[[Status], None]] = {}
        self.reset()

    def reset(self) -> None:
        self._wakers: dict[object, Callable[[], None]] = {}
        self._announcing = threading.RLock()
        self._announced = self._status()

    @contextmanager
    def waking(self, waker: Callable[[], None]) -> Iterator[None]:
        wakers, key = self._wakers, object()
        wakers[key] = waker
        try:
            yield
        finally:
            del wakers[key]

    def wake(self) -> None:
        for waker in self._wakers.copy().values():
            waker()

    def listen(self, listener: Callable[[Status], None]) -> Callable[[], object]:
        """Returns the way to stop listening. A listener runs on a thread of the guard's, and must not block."""
        key = object()
        self._listeners[key] = listener
        return lambda: self._listeners.pop(key, None)

    def announce(self, *, again: bool = False) -> None:
        with self._announcing:
            status = self._status()
            if (status.state, status.epoch) == (self._announced.state, self._announced.epoch) and not again:
                return
            self._announced = status
            for listener in self._listeners.copy().values():
                try:
                    listener(status)
                except Exception:
                    log.exception("A listener of the guard failed.")
