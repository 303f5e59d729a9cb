"""Letting a crowd of requests go on a few at a time.

The event loop runs what is ready in order. Were ten thousand requests ready, a stop would wait behind them all, and do
so again at each of its steps.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from fleetcontrol.api.long_reads import decisions_under_way

AT_ONCE = 100
# A decision takes far less, and no stream of them may starve the workers.
_GIVE_WAY_SECONDS = 0.2
_GIVING_WAY_EVERY = 0.5

Settlement = tuple[asyncio.Future[Any], object]


class Turns:
    """News of a record goes out first, then requests are taken in, then those that are done are answered."""

    def __init__(self) -> None:
        self._news: deque[Settlement] = deque()
        self._arrivals: deque[Settlement] = deque()
        self._answers: deque[Settlement] = deque()
        self._room, self._running, self._gave_way_at = AT_ONCE, False, float("-inf")

    def tell(self, waiting: Iterable[asyncio.Future[bool]]) -> None:
        self._news.extend((future, True) for future in waiting)
        self._start()

    def answer(self, results: Iterable[Settlement]) -> None:
        self._answers.extend(results)
        self._start()

    def arrive(self) -> asyncio.Future[None] | None:
        """What a new request must wait for, if there is a crowd."""
        self._start()
        if self._room > 0:
            self._room -= 1
            return None
        self._arrivals.append((future := asyncio.get_running_loop().create_future(), None))
        return future

    def _start(self) -> None:
        if not self._running:
            self._running = True
            asyncio.get_running_loop().call_soon(self._turn)

    def _turn(self) -> None:
        loop, queues = asyncio.get_running_loop(), (self._news, self._arrivals, self._answers)
        if any(queues) and self._gives_way():
            loop.call_later(0.005, self._turn)
            return
        self._room = AT_ONCE
        for queue in queues:
            while queue and self._room:
                settle(*queue.popleft())
                self._room -= 1
        if self._room < AT_ONCE:
            loop.call_soon(self._turn)
        else:
            self._running = False

    def _gives_way(self) -> bool:
        if not decisions_under_way():
            return False
        if (now := time.monotonic()) > self._gave_way_at + _GIVING_WAY_EVERY:
            self._gave_way_at = now
        return now < self._gave_way_at + _GIVE_WAY_SECONDS


def settle(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)
