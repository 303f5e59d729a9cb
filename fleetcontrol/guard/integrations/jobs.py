"""A guard for cron jobs and serverless functions."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from fleetcontrol.guard.adapter import Adapter, ThreadlessGuard
from fleetcontrol.guard.settings import read_settings

__all__ = ["JobGuard"]


class JobGuard(ThreadlessGuard):
    """A `Guard` with no thread and no state folder. Make one for each run, and use it with `with`.

    Entering reads the feed, and raises a kind of `Halted` unless the fleet is running. Each action or check reads it
    again if the last reading is more than `max_age` seconds old. Leaving signs off.

    A pause of only some actions halts the whole job. Pass `all_effects_guarded=True` if each of its side effects is
    inside an action, and the rest goes on.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        worker_id: str | None = None,
        scope: str | None = None,
        labels: Mapping[str, str] | str | None = None,
        out_of_contact: str | None = None,
        max_age: float = 1,
        all_effects_guarded: bool = False,
    ) -> None:
        if not 0 <= max_age < math.inf:
            raise ValueError(f"max_age is a number of seconds, from 0 up, not {max_age!r}.")
        settings = read_settings(url, token, worker_id, "", scope, labels, out_of_contact)
        super().__init__(replace(settings, tells_actions_apart=all_effects_guarded), max_age=max_age)

    def __enter__(self) -> Self:
        if self.state != "run" and (refusal := Adapter(self).refusal):  # Asking for the state reads the feed.
            adapter = Adapter(self)
            adapter.report_skipped(adapter.row.worker_id if adapter.row else "this job", refusal)
            self.close()
            raise refusal
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()
