"""Bounds on the slow work that a visitor can ask of one process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fleetcontrol.logins.guesses import Throttled

_EACH = 2


class Lane:
    """It holds `room` threads at most, of which `at_once` work. No one visitor can have more than two."""

    def __init__(self, *, room: int, at_once: int) -> None:
        self._room, self._working = room, threading.Semaphore(at_once)
        self._lock = threading.Lock()
        self._inside: list[str] = []

    @contextmanager
    def turn(self, visitor: str) -> Iterator[None]:
        with self._lock:
            if len(self._inside) >= self._room or self._inside.count(visitor) >= _EACH:
                raise Throttled("The server is busy with other logins. Try again in a moment.", seconds=1)
            self._inside.append(visitor)
        try:
            with self._working:
                yield
        finally:
            with self._lock:
                self._inside.remove(visitor)
