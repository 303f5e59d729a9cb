"""Tells this process at once of its own commits. Other processes find them by reading the chain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: set[Callable[[], object]] = set()


@contextmanager
def listening(listener: Callable[[], object]) -> Iterator[None]:
    """Call `listener`, on the committing thread, after each new entry. It must not block."""
    _listeners.add(listener)
    try:
        yield
    finally:
        _listeners.discard(listener)


def wake_listeners() -> None:
    for listener in tuple(_listeners):
        listener()
