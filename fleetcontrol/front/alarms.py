"""Time limits for a whole fleet's requests, which a timer for each would make costly."""

import asyncio
from collections.abc import Callable
from math import ceil

TICK_SECONDS = 0.02
Action = Callable[[], object]


class Alarms:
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
