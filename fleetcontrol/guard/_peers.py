"""Epochs that peers pass on. They are hearsay: one can prompt a look at the feed, and is never stored or sent."""

import threading
import time
from collections import deque
from collections.abc import Callable
from math import inf

LONGEST_WAIT = 2.0
SHORTEST_ROUND = 0.2


class Peers:
    """`reread` reads the feed once, and says whether it could."""

    def __init__(self, known: Callable[[], int], reread: Callable[[], bool]) -> None:
        self._known = known
        self._reread = reread
        self._lock = threading.Lock()
        self._read_at = -inf
        self._answered = False
        # A peer in another scope is ahead for good. Not just the highest, which a single peer could set out of reach.
        self._looked_into: deque[object] = deque(maxlen=64)

    def catch_up(self, epoch: object) -> None:
        heard_at = time.monotonic()
        if not self._is_news(epoch) or not self._lock.acquire(timeout=LONGEST_WAIT):
            return
        try:
            if self._read_at < heard_at:
                time.sleep(max(self._read_at + SHORTEST_ROUND - time.monotonic(), 0))
                self._read_at = time.monotonic()
                self._answered = self._reread()
            if self._answered:
                self._looked_into.append(epoch)
        finally:
            self._lock.release()

    async def catch_up_async(self, epoch: object) -> None:
        import asyncio

        if self._is_news(epoch):
            await asyncio.wait(
                [asyncio.get_running_loop().run_in_executor(None, self.catch_up, epoch)], timeout=LONGEST_WAIT
            )

    def _is_news(self, epoch: object) -> bool:
        # Protocol Buffers turn integers into floats.
        return isinstance(epoch, int | float) and epoch > self._known() and epoch not in self._looked_into
