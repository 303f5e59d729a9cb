"""Letting a crowd of requests go on a few at a time, so that a stop never waits behind ten thousand others.

The event loop runs what is ready in order. Were ten thousand requests ready, a stop would wait behind them all, and do
so again at each of its steps.
"""

import asyncio
import gc
import time
from collections import deque
from collections.abc import Callable, Iterable
from math import ceil
from typing import Any

from fleetcontrol.api.long_reads import decisions_under_way

TICK_SECONDS = 0.02
Action = Callable[[], object]
AT_ONCE = 100
_RUSH_SECONDS = 5
# The server library's threads need the interpreter to hand requests over.
_BREATH_SECONDS = 0.001
_POURING_IN = 10
_TAKING_IN_SECONDS = 0.05
# A decision takes far less, and no stream of them may starve the workers.
_GIVE_WAY_SECONDS = 0.2
_GIVING_WAY_EVERY = 0.5

Settlement = tuple[asyncio.Future[Any], object]


class Timers:
    """Limits that end within one tick share a timer, and so end up to a tick late."""

    def __init__(self) -> None:
        self._ticks: dict[int, set[Action]] = {}

    def call(self, action: Action, *, after: float) -> set[Action]:
        """Returns the set that holds the action until it is called. Take it out to call it off."""
        loop = asyncio.get_running_loop()
        tick = ceil((loop.time() + after) / TICK_SECONDS)
        if (due := self._ticks.get(tick)) is None:
            due = self._ticks[tick] = set()
            loop.call_at(tick * TICK_SECONDS, self._ring, tick)
        due.add(action)
        return due

    def _ring(self, tick: int) -> None:
        due = self._ticks.pop(tick)
        while due:
            due.pop()()


class Scheduler:
    """News of a record waits for nothing. Then come decisions, then new requests, then answers to those done."""

    def __init__(self) -> None:
        self._news: deque[Settlement] = deque()
        self._arrivals: deque[Settlement] = deque()
        self._answers: deque[Settlement] = deque()
        self._room, self._running, self._arrived = AT_ONCE, False, 0
        self._gave_way_at = self._turned_at = float("-inf")

    def tell(self, waiting: Iterable[asyncio.Future[bool]]) -> None:
        self._news.extend((future, True) for future in waiting)
        if len(self._news) > AT_ONCE and gc.isenabled():
            # Each search for garbage among so many live requests stops everything, and finds next to none.
            gc.disable()
            asyncio.get_running_loop().call_later(_RUSH_SECONDS, gc.enable)
        self._start()

    def answer(self, results: Iterable[Settlement]) -> None:
        self._answers.extend(results)
        self._start()

    def arrive(self) -> asyncio.Future[None] | None:
        """What a new request must wait for, if there is a crowd."""
        self._start()
        self._arrived += 1
        if self._room > 0:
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
        loop, arrived, self._arrived = asyncio.get_running_loop(), self._arrived, 0
        if not (self._news or self._arrivals or self._answers):
            self._room, self._running = AT_ONCE, False
            return
        self._room = 0
        if self._news or not (self.gives_way() or self._takes_in(arrived)):
            self._turned_at = time.monotonic()
            room = AT_ONCE - _release(self._news, AT_ONCE)
            room -= _release(self._arrivals, room * 9 // 10 if self._answers else room)
            self._room = room - _release(self._answers, room)
            if self._news or self._room:
                loop.call_soon(self._turn)
                return
        loop.call_later(_BREATH_SECONDS, self._turn)

    def _takes_in(self, arrived: int) -> bool:
        """Requests that the server has yet to hand over stand in a queue of its own, where a stop cannot pass them."""
        return arrived >= _POURING_IN and time.monotonic() < self._turned_at + _TAKING_IN_SECONDS

    def gives_way(self) -> bool:
        """Whether the crowd's work should wait, to leave the interpreter to a decision."""
        if not decisions_under_way():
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
