"""What goes first in a server process: a decision, then the workers' hearing and answering of it, then the rest.

Its threads share one interpreter, so each that is busy slows every other. That slows the event loop most, which lets go
of the interpreter at each request. So the rest also waits while the loop is behind: a stop may be among what it has
yet to read.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

from django.db import connection

PATIENCE_SECONDS = 1.0
_STEP_SECONDS = 0.01
_BEHIND_SECONDS = 0.02
_decisions: list[object] = []
_spreading_until = 0.0
_loop_behind_at = inf


@contextmanager
def deciding() -> Iterator[None]:
    _decisions.append(None)
    try:
        yield
    finally:
        _decisions.pop()


def decisions_under_way() -> bool:
    return bool(_decisions)


def note_spreading(seconds: float) -> None:
    """Workers are hearing or answering a record, and will be for about so long."""
    global _spreading_until
    _spreading_until = time.monotonic() + seconds


def note_reading(*, has_caught_up: bool) -> None:
    """The event loop has begun to read what has arrived, or has read all of it."""
    global _loop_behind_at
    _loop_behind_at = inf if has_caught_up else time.monotonic() + _BEHIND_SECONDS


def loop_is_behind() -> bool:
    return time.monotonic() > _loop_behind_at


@contextmanager
def giving_way(*, to_workers: float = PATIENCE_SECONDS) -> Iterator[None]:
    """Have this thread wait before each read, for a second in all, and never inside a write.

    It waits for a record to spread only in its first `to_workers` seconds.
    """
    patience, heeds_workers_until = PATIENCE_SECONDS, time.monotonic() + to_workers

    def after_the_urgent(execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
        nonlocal patience
        if not connection.in_atomic_block and sql.startswith(("SELECT", "WITH")):
            patience -= give_way(patience, heeds_workers_until)
        return execute(sql, *rest)

    with connection.execute_wrapper(after_the_urgent):
        yield


def give_way(at_most: float = PATIENCE_SECONDS, heeds_workers_until: float = inf) -> float:
    """Wait while something more urgent is under way, and return for how long that was."""
    started = now = time.monotonic()
    while now < started + at_most and (
        _decisions or loop_is_behind() or now < min(_spreading_until, heeds_workers_until)
    ):
        time.sleep(_STEP_SECONDS)
        now = time.monotonic()
    return now - started
