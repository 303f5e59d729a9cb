"""A guard for cron jobs and serverless functions."""

import math
from typing import Self

from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard._links import ThreadlessAdmission, ThreadlessLink
from fleetcontrol.guard.feed import lease_clock
from fleetcontrol.guard.settings import read_settings

__all__ = ["JobGuard"]


class JobGuard(Guard):
    """A `Guard` with no thread and no state folder. Make one for each run, and use it with `with`.

    Entering reads the feed, and raises a kind of `Halted` unless the fleet is running. Each action or check reads it
    again if the last reading is more than `max_age` seconds old. Leaving signs off.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        worker_id: str | None = None,
        scope: str | None = None,
        max_age: float = 1,
    ) -> None:
        if not 0 <= max_age < math.inf:
            raise ValueError(f"max_age is a number of seconds, from 0 up, not {max_age!r}.")
        self._admission = admission = ThreadlessAdmission(lease_clock, max_age)
        self._link = ThreadlessLink(read_settings(url, token, worker_id, "", scope), admission)

    def __enter__(self) -> Self:
        self._admission.prepare()
        if refusal := self._admission.refusal():
            self.close()
            raise refusal
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def close_async(self) -> None:
        self.close()
