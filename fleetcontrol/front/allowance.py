"""How much one worker may ask of a server process, whether the front or DRF then answers."""

import time

from fleetcontrol.refusals import Flooding

CALLS_PER_SECOND = 50
CALLS_AT_ONCE = 500
BYTES_PER_CALL = 2048
HELD_POLLS = 32
# A worker that asks again at once would otherwise take all the server's time with being refused.
REFUSING_SECONDS = 0.25
_TIDY_SECONDS = 5


class Rate:
    """By token, so that nobody can use up another's."""

    def __init__(self) -> None:
        self._rested_at: dict[int, float] = {}
        self._tidy_at = 0.0

    def spend(self, secret: str, size: int) -> None:
        """A large body counts as many calls, but against later ones: it is never refused for its own size."""
        now, key = time.monotonic(), hash(secret)
        rested_at = max(self._rested_at.get(key, now), now)
        if rested_at - now >= CALLS_AT_ONCE / CALLS_PER_SECOND:
            raise Flooding(f"A worker may make {CALLS_PER_SECOND} such calls a second. Wait, and try again.")
        self._rested_at[key] = rested_at + (1 + size // BYTES_PER_CALL) / CALLS_PER_SECOND
        if now > self._tidy_at:
            self._rested_at = {key: at for key, at in self._rested_at.items() if at > now}
            self._tidy_at = now + _TIDY_SECONDS


class HeldPolls:
    """One whose caller has gone counts until its time is up, so there is room for many more than a guard needs."""

    def __init__(self) -> None:
        self._open: dict[str, int] = {}

    def begin(self, secret: str) -> None:
        if (count := self._open.get(secret, 0)) >= HELD_POLLS:
            raise Flooding(f"A worker may have {HELD_POLLS} polls waiting. One is enough.")
        self._open[secret] = count + 1

    def end(self, secret: str) -> None:
        if count := self._open.pop(secret) - 1:
            self._open[secret] = count
