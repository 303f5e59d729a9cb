"""Tells this process at once of its own commits. Other processes find them by reading the chain."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager

# What a fleet adds by the thousand. None of it changes a feed, or what a worker that is already known may do.
ROUTINE = frozenset({"ack.stored", "verdicts.logged", "worker.enrolled"})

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
