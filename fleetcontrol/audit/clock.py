"""The installation's time. It is the server's, except that it never runs backwards.

Whether an action came after a claim, and whether a deadline has passed, are decided by comparing stored times. So when
the server's clock is set back, this time goes on from where it was, a little slowly, until that clock has caught up.
Times that people or other systems give or check (schedules, expiries, signatures) go by the server's clock itself.
"""

import logging
import threading
import time
from datetime import UTC, datetime, timedelta

from django.utils import timezone

logger = logging.getLogger(__name__)

_CATCHING_UP_RATE = 0.9
_WORTH_A_WARNING = timedelta(seconds=5)


class _Clock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest, self._read_at = datetime.min.replace(tzinfo=UTC), time.monotonic()
        self._is_far_ahead = False
        # What the server's clock read when it was last found to have fallen behind.
        self.behind_since = self._latest
        self._was_behind = False

    def read(self, stored: datetime | None = None) -> tuple[datetime, timedelta]:
        with self._lock:
            wall, read_at = timezone.now(), time.monotonic()
            if wall < self._latest:
                self._latest += timedelta(seconds=(read_at - self._read_at) * _CATCHING_UP_RATE)
            self._latest, self._read_at = max(self._latest, wall, stored or wall), read_at
            if self._latest > wall and not self._was_behind:
                self.behind_since = wall
            self._was_behind = self._latest > wall
            latest, was_far_ahead = self._latest, self._is_far_ahead
            self._is_far_ahead = is_far_ahead = latest - wall > _WORTH_A_WARNING
        if is_far_ahead and not was_far_ahead:
            logger.warning("This server's clock is %s behind the installation's time, which goes on.", latest - wall)
        return latest, latest - wall


_clock = _Clock()


def now() -> datetime:
    return _clock.read()[0]


def lead_at(moment: datetime, *, within: timedelta) -> timedelta:
    """What to add to a time that the server's clock has shown since it was set back. For any other time, nothing."""
    latest, lead = _clock.read()
    return lead if lead and _clock.behind_since - within <= moment <= latest - lead + within else timedelta()


def catch_up(stored: datetime | None) -> None:
    """Move the clock up to a time that is in the database, from an earlier run or from another server."""
    _clock.read(stored)
