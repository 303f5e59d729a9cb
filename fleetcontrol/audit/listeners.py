"""Waking listeners after commits: this process's own at once, and on PostgreSQL those of the others too.

That is only for speed. Every process also finds what the others have committed by reading the chain.
"""

import time
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager

from django.db import connection

_CHANNEL = "fleetcontrol"
_listeners: dict[Callable[[], object], Set[str]] = {}


@contextmanager
def listening(listener: Callable[[], object], *, ignoring: Set[str] = frozenset()) -> Iterator[None]:
    """Call `listener`, on the committing thread, after new entries with any other action. It must not block."""
    _listeners[listener] = ignoring
    try:
        yield
    finally:
        del _listeners[listener]


def wake_listeners(actions: Set[str]) -> None:
    for listener, ignored in _listeners.copy().items():
        if not actions <= ignored:
            listener()


def notify_other_processes() -> None:
    """Inside a write. They are told when it commits."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"NOTIFY {_CHANNEL}")


def wait_for_other_processes(seconds: float) -> bool:
    """From a thread that does nothing else. Returns early, and True, once one notifies, which on SQLite none can."""
    if connection.vendor != "postgresql":
        time.sleep(seconds)
        return False
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.execute(f"LISTEN {_CHANNEL}")
        return bool(list(connection.connection.notifies(timeout=seconds, stop_after=1)))
