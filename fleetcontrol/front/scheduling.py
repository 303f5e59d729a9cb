"""Letting a crowd of requests go on a few at a time, so that a stop never waits behind ten thousand others.

The event loop runs what is ready in order. Were ten thousand requests ready, a stop would wait behind them all, and do
so again at each of its steps.
"""

import asyncio
import gc
import time
from collections import deque
from collections.abc import Iterable
from math import ceil
from typing import Any, TypeVar

from fleetcontrol.audit.precedence import decisions_under_way, loop_is_behind, note_spreading

T = TypeVar("T")
TICK_SECONDS = 0.05
AT_ONCE = 100
_RUSH_SECONDS = 5
_LOOK_SECONDS = 0.001
# Workers that have been this quiet since a record are taken to have answered it. Storing a batch takes less.
_LULL_SECONDS = 0.1
# A decision takes far less, and no stream of them may starve the workers.
_GIVE_WAY_SECONDS = 0.2
_GIVING_WAY_EVERY = 0.5

Settlement = tuple[asyncio.Future[Any], object]


class Waiting(dict[asyncio.Future[bool], T]):
    """Futures, each with what it waits for. One that is still here when its time is up is settled with False."""

    def __init__(self) -> None:
        # Those that end within one tick share a timer, and so end up to a tick late.
        self._ticks: dict[int, list[asyncio.Future[bool]]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def add(self, what: T, seconds: float) -> asyncio.Future[bool]:
        loop = self._loop = self._loop or asyncio.get_running_loop()
        future, tick = loop.create_future(), ceil((loop.time() + seconds) / TICK_SECONDS)
        if (due := self._ticks.get(tick)) is None:
            due = self._ticks[tick] = []
            loop.call_at(tick * TICK_SECONDS, self._ring, tick)
        due.append(future)
        self[future] = what
        return future

    def _ring(self, tick: int) -> None:
        for future in self._ticks.pop(tick):
            if self.pop(future, None) is not None:
                settle(future, False)


class Scheduler:
    """News of a record waits for nothing. Then come decisions, then new requests, then answers to those done."""

    def __init__(self) -> None:
        self._news: deque[Settlement] = deque()
        self._arrivals: deque[Settlement] = deque()
        self._answers: deque[Settlement] = deque()
        self._room, self._running = AT_ONCE, False
        self._gave_way_at = self._told_at = float("-inf")

    def tell(self, waiting: Iterable[asyncio.Future[bool]]) -> None:
        self._news.extend((future, True) for future in waiting)
        if len(self._news) > AT_ONCE and gc.isenabled():
            # Each search for garbage among so many live requests stops everything, and finds next to none.
            gc.disable()
            asyncio.get_running_loop().call_later(_RUSH_SECONDS, gc.enable)
        self._told_at = time.monotonic() if self._news else self._told_at
        self._start()

    def answer(self, results: Iterable[Settlement]) -> None:
        self._answers.extend(results)
        self._start()

    def arrive(self) -> asyncio.Future[None] | None:
        """What a new request must wait for, if there is a crowd."""
        self._start()
        if self._room > 0 and not self._news:
            self._room -= 1
            return None
        self._arrivals.append((future := asyncio.get_running_loop().create_future(), None))
        return future

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arrivals)

    def _start(self) -> None:
        if not self._running:
            self._running = True
            asyncio.get_running_loop().call_soon(self._turn)

    def _turn(self) -> None:
        if time.monotonic() < self._told_at + _RUSH_SECONDS:
            note_spreading(_LULL_SECONDS)
        if not (self._news or self._arrivals or self._answers):
            self._room, self._running = AT_ONCE, False
        elif self._news or not self.gives_way():
            room = AT_ONCE - _release(self._news, AT_ONCE)
            room -= _release(self._arrivals, room * 9 // 10 if self._answers else room)
            self._room = room - _release(self._answers, room)
            asyncio.get_running_loop().call_soon(self._turn)
        else:
            self._room = 0
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._turn)

    def gives_way(self) -> bool:
        """Whether the crowd's work should wait, to leave the interpreter to a decision or to finding one."""
        if not (decisions_under_way() or loop_is_behind()):
            return False
        if (now := time.monotonic()) > self._gave_way_at + _GIVING_WAY_EVERY:
            self._gave_way_at = now
        return now < self._gave_way_at + _GIVE_WAY_SECONDS


def _release(queue: deque[Settlement], at_most: int) -> int:
    for _ in range(count := min(len(queue), at_most)):
        settle(*queue.popleft())
    return count


def settle(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)
