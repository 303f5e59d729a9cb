"""What goes first in a server process: a decision, then the workers' hearing and answering of it, then the rest.

Its threads share one interpreter, so each that is busy slows every other.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection

PATIENCE_SECONDS = 1.0
_STEP_SECONDS = 0.01
_decisions: list[object] = []
_spreading_until = 0.0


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


@contextmanager
def giving_way() -> Iterator[None]:
    """Have this thread wait for those before each read, for a second in all. It never waits inside a write."""
    patience = PATIENCE_SECONDS

    def after_the_urgent(execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
        nonlocal patience
        if not connection.in_atomic_block and sql.startswith(("SELECT", "WITH")):
            patience -= give_way(patience)
        return execute(sql, *rest)

    with connection.execute_wrapper(after_the_urgent):
        yield


def give_way(at_most: float = PATIENCE_SECONDS) -> float:
    """Wait while something more urgent is under way, and return for how long that was."""
    started = now = time.monotonic()
    while (_decisions or now < _spreading_until) and now < started + at_most:
        time.sleep(_STEP_SECONDS)
        now = time.monotonic()
    return now - started
