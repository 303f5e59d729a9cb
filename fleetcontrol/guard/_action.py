"""What `guard.action` returns."""

import inspect
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

from fleetcontrol.guard._admission import Admission, Label
from fleetcontrol.guard._current import current
from fleetcontrol.guard._handoffs import INSIDE, Inside, enclosing, follow_event_loops
from fleetcontrol.guard._progress import Progress
from fleetcontrol.guard._waiting import Sleeps, block, suspend, until_admitted

P = ParamSpec("P")
R = TypeVar("R")

NO_GENERATORS = (
    "guard.action cannot decorate a generator, whose body runs after the call has returned. "
    "Put `with guard.action(...)` around each side effect inside it."
)


class Action:
    """A context manager and decorator. Threads and tasks can share one."""

    __slots__ = ("_admission", "_effect", "_label", "_open", "_progress", "_wait")

    def __init__(
        self, admission: Admission, label: Label, wait: bool, progress: Progress | None = None, effect: bool = True
    ) -> None:
        self._admission = admission
        self._label = label
        self._wait = wait
        self._progress = progress
        self._effect = effect
        self._open: dict[Inside, None] = {}

    def __enter__(self) -> None:
        if sleeps := self._enter():
            block(self._admission, sleeps)
        self._open[Inside(self, self._admission, self._label)] = None

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._leave(error_type is None)

    async def __aenter__(self) -> None:
        if sleeps := self._enter():
            await suspend(self._admission, sleeps)
        self._open[Inside(self, self._admission, self._label)] = None

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self._leave(error_type is None)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(NO_GENERATORS)
        kind, description = self._label
        label = (kind, description or getattr(function, "__name__", ""))
        named = Action(self._admission, label, self._wait, self._progress, self._effect)
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        return cast("Callable[P, R]", named._around_async(function) if is_async else named._around(function))

    def _enter(self) -> Sleeps | None:
        """Nothing if it was admitted at once."""
        follow_event_loops()
        if progress := self._progress or current(self._admission):
            return progress.until_admitted(self._label, enter=True, effect=self._effect)
        if self._admission.enter(self._label):
            return None
        return until_admitted(self._admission, partial(self._admission.enter, self._label), wait=self._wait)

    def _leave(self, completed: bool) -> None:
        inside = INSIDE.get()
        if inside not in self._open:  # It ends out of turn or in another context, as a stream or a generator may.
            inside = next((each for each in [*enclosing(), *list(self._open)] if each in self._open), None)
        if inside:
            self._open.pop(inside, None)
            inside.leave()
        self._admission.leave(self._label, completed)

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = function(*args, **kwargs)
                if inspect.isgenerator(result) or inspect.isasyncgen(result):
                    raise TypeError(NO_GENERATORS)
            # A plain wrapper around an async function has done none of the work yet.
            return self._finish(result) if inspect.iscoroutine(result) else result

        return guarded

    def _around_async(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        async def guarded(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await function(*args, **kwargs)

        return guarded

    async def _finish(self, work: Coroutine[Any, Any, R]) -> R:
        try:
            async with self:
                return await work
        finally:
            work.close()
