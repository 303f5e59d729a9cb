"""One call of a tool or a model, as an adapter runs it."""

from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from fleetcontrol.guard._errors import Halted
from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard._kinds import known_kind
from fleetcontrol.guard._outcome import Outcome
from fleetcontrol.guard._task import Task

R = TypeVar("R")


class Call(Task):
    """A task that is one action from start to end, because the guard cannot see into it.

    Its outcome is reported only if a halt or a cancel met it: the rest would be an acknowledgement for every call.
    Without `wait` it is refused in a pause, and reports nothing, since it never was this worker's.
    """

    def __init__(self, guard: Guard, kind: str, name: str, *, effect: bool = True, wait: bool = True) -> None:
        super().__init__(guard._admission, name, (known_kind(kind), name), opaque=True)
        self._start_is_an_effect, self._waits_to_start = effect, wait
        self.started = False

    def result(self, work: Callable[[], R]) -> R:
        """What the work returns or raises, or the `Halted` that cut it short."""
        return cast("R", _unwrapped(self.run(lambda _: self._start(work))))

    async def result_async(self, work: Callable[[], Awaitable[R]]) -> R:
        return cast("R", _unwrapped(await self.run_async(lambda _: self._start(work))))

    def interruption(self) -> Halted | None:
        return self._progress.interruption()

    def _start(self, work: Callable[[], R]) -> R:
        self.started = True
        return work()

    def _report(self, outcome: Outcome) -> None:
        met = isinstance(outcome.error, Halted) or self._admission.view.state != "run"
        if met and (self.started or self._waits_to_start):
            super()._report(outcome)

    def _after_error(self, error: Exception) -> None:
        """The caller gets the error itself, and frameworks raise some only to steer."""
        self._progress.finished = True


def _unwrapped(outcome: Outcome) -> object:
    if outcome.error:
        raise outcome.error
    return outcome.result
