"""Waking this process's listeners after its own commits. Other processes find those by reading the chain."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager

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
