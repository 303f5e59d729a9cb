"""Actions, and the progress of the task that they are part of."""

import inspect
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

from fleetcontrol.guard._errors import Halted, Stopped
from fleetcontrol.guard._handoffs import ACTION_CONTEXT, ActionContext, enclosing, follow_event_loops
from fleetcontrol.guard._waiting import Delays, block, suspend, until_admitted
from fleetcontrol.guard.admission import Admission, Label, describe
from fleetcontrol.guard.counting import fingerprint

P = ParamSpec("P")
R = TypeVar("R")

NO_GENERATORS = (
    "guard.action cannot decorate a generator, whose body runs after the call has returned. "
    "Put `with guard.action(...)` around each side effect inside it."
)

MOST_EFFECTS = 100


class Action:
    """What `guard.action` returns: a context manager and decorator, which threads and tasks can share."""

    __slots__ = ("_admission", "_arguments", "_label", "_open", "_progress", "_wait")

    def __init__(
        self,
        admission: Admission,
        label: Label,
        wait: bool,
        progress: "Progress | None" = None,
        arguments: object = None,
    ) -> None:
        self._admission = admission
        self._arguments = "" if arguments is None else fingerprint(arguments)
        self._label = label
        self._wait = wait
        self._progress = progress
        self._open: dict[ActionContext, None] = {}

    def __enter__(self) -> None:
        if delays := self._enter():
            block(self._admission, delays)
        self._admission.count(self._label, self._arguments)
        self._open[ActionContext(self, self._admission, self._label)] = None

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._leave(error_type is None)

    async def __aenter__(self) -> None:
        if delays := self._enter():
            await suspend(self._admission, delays)
        self._admission.count(self._label, self._arguments)
        self._open[ActionContext(self, self._admission, self._label)] = None

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self._leave(error_type is None)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(NO_GENERATORS)
        kind, description, tool, effect = self._label
        label = (kind, description or getattr(function, "__name__", ""), tool, effect)
        named = Action(self._admission, label, self._wait, self._progress)
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        return cast("Callable[P, R]", named._around_async(function) if is_async else named._around(function))

    def _enter(self) -> Delays | None:
        """Admit the action. Returns the wait that it must go through first, if any."""
        follow_event_loops()
        if progress := self._progress or current(self._admission):
            return progress.until_admitted(self._label, enter=True, effect=self._label[3])
        if self._admission.enter(self._label):
            return None
        return until_admitted(
            self._admission, self._label, partial(self._admission.enter, self._label), wait=self._wait
        )

    def _leave(self, completed: bool) -> None:
        inside = ACTION_CONTEXT.get()
        if inside not in self._open:  # It ends out of turn or in another context, as a stream or a generator may.
            inside = next((each for each in [*enclosing(), *list(self._open)] if each in self._open), None)
        if inside:
            self._open.pop(inside, None)
            inside.leave()
        self._admission.leave(self._label, completed)

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Action":
        """One call of a decorated tool, so that a repeat of it can be told."""
        return (
            Action(self._admission, self._label, self._wait, self._progress, [args, kwargs]) if self._label[2] else self
        )

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._given(args, kwargs):
                result = function(*args, **kwargs)
                if inspect.isgenerator(result) or inspect.isasyncgen(result):
                    raise TypeError(NO_GENERATORS)
            # A plain wrapper around an async function has done none of the work yet.
            return self._finish(result) if inspect.iscoroutine(result) else result

        return guarded

    def _around_async(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        async def guarded(*args: Any, **kwargs: Any) -> Any:
            async with self._given(args, kwargs):
                return await function(*args, **kwargs)

        return guarded

    async def _finish(self, work: Coroutine[Any, Any, R]) -> R:
        try:
            async with self:
                return await work
        finally:
            work.close()


class Progress:
    """What one task has done so far, and whether it may do more. It is in flight except while it waits.

    An `opaque` one may have effects anywhere, so it is in flight even then.
    """

    def __init__(self, admission: Admission, label: Label, *, opaque: bool) -> None:
        self.admission = admission
        self.label = label
        self.arguments = ""  # Their hash, if it is a tool call.
        self.outer: Progress | None = None
        self.finished = False  # It ended by itself, and not by a stop or a cancel.
        self.completed = False
        self.refusal: Halted | None = None  # What cut it short, even if the work swallowed that.
        self._opaque = opaque
        self._interruption: Halted | None = None
        self._earlier_stop = admission.last_stop
        self._effects: Counter[str] = Counter()
        self._retained = self._running = self._counted = False

    def begin(self, outer: "Progress | None") -> None:
        self.outer, self._earlier_stop, self._running = outer, self.admission.last_stop, True

    def end(self) -> None:
        with self.admission.lock:
            self._running = False
            self.release()

    def interrupt(self, cause: Halted) -> None:
        with self.admission.lock:
            self._interruption = self._interruption or cause
        self.admission.changes.wake()

    def interruption(self) -> Halted | None:
        """The stop or cancel that has met this task or one around it, even if a resume has followed."""
        if (stop := self.admission.last_stop) and stop is not self._earlier_stop:
            self._interruption = self._interruption or Stopped(stop.epoch, stop.reason)
        return next((each._interruption for each in self._chain() if each._interruption), None)

    def effects(self) -> tuple[str, ...]:
        with self.admission.lock:
            return tuple(text if times == 1 else f"{text} ({times} times)" for text, times in self._effects.items())

    def until_admitted(self, label: Label, *, enter: bool, effect: bool, wait: bool = True) -> Delays:
        """The wait at one of the task's boundaries. With `enter`, the caller must leave `label` afterwards."""
        attempt = partial(self._attempt, label, enter, effect)
        try:
            for seconds in until_admitted(self.admission, label, attempt, wait=wait):
                if cause := self.interruption():
                    raise type(cause)(*cause.args)
                self.park()
                yield seconds
        except Halted as refusal:
            self.note_refusal(refusal)
            raise

    def note_refusal(self, refusal: Halted) -> None:
        self.refusal = self.refusal or refusal
        if self.outer and (not self._interruption or self.outer.interruption()):
            self.outer.note_refusal(refusal)

    def note_effect(self, text: str) -> None:
        with self.admission.lock:
            for each in self._chain():
                listed = text in each._effects or len(each._effects) < MOST_EFFECTS
                each._effects[text if listed else "other effects"] += 1

    def count(self) -> None:
        """Count its own start as an action, once however often it waits and goes on."""
        if not self._counted:
            self._counted = True
            self.admission.count(self.label, self.arguments)

    def retain(self) -> None:
        with self.admission.lock:
            if self._running and not self._retained:
                self._retained = True
                self.admission.retain(self.label)

    def _attempt(self, label: Label, enter: bool, effect: bool) -> bool:
        # One step, so that no effect starts between a cancel and the listing of effects.
        with self.admission.lock:
            if cause := self.interruption():
                raise type(cause)(*cause.args)
            if not (self.admission.enter(label) if enter else self.admission.admits(label)):
                return False
            for each in self._chain():
                each.retain()
            if label is self.label:
                self.count()
            if effect:
                self.note_effect(describe(label))
            return True

    def park(self) -> None:
        """Stop counting this task and those around it as in flight while it waits, except the opaque ones."""
        with self.admission.lock:
            for each in self._chain():
                if not each._opaque:
                    each.release()

    def release(self) -> None:
        with self.admission.lock:
            if self._retained:
                self._retained = False
                self.admission.leave(self.label, self.completed)

    def _chain(self) -> Iterator["Progress"]:
        each: Progress | None = self
        while each:
            if each.admission is self.admission and (each is self or not each.finished):
                yield each
            each = each.outer


CURRENT: "ContextVar[Progress | None]" = ContextVar("fleetcontrol_task", default=None)


def current(admission: Admission) -> "Progress | None":
    """The unfinished task that the calling code is part of, or was started from."""
    progress = CURRENT.get()
    while progress and (progress.admission is not admission or progress.finished):
        progress = progress.outer
    return progress
