"""Actions, and the progress of the task that they are part of."""

import inspect
import secrets
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

from fleetcontrol.guard._errors import Canceled, Halted, Stopped
from fleetcontrol.guard._handoffs import ACTION_CONTEXT, ActionContext, enclosing, follow_event_loops
from fleetcontrol.guard._waiting import Delays, block, suspend, until_admitted
from fleetcontrol.guard.admission import Admission, Label, describe
from fleetcontrol.guard.counting import fingerprint
from fleetcontrol.guard.feed import View
from fleetcontrol.guard.outcomes import Effect, Interruption, Outcome, of_an_action

P = ParamSpec("P")
R = TypeVar("R")

NO_GENERATORS = (
    "guard.action cannot decorate a generator, whose body runs after the call has returned. "
    "Put `with guard.action(...)` around each side effect inside it."
)

MOST_EFFECTS = 100
DYING = "The process ended before this did."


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
        # With the task that each is part of, and the last stop before it.
        self._open: dict[ActionContext, tuple[Progress | None, View | None]] = {}

    def __enter__(self) -> None:
        begun = self._progress or current(self._admission), self._admission.last_stop
        if delays := self._enter(begun[0]):
            block(self._admission, delays)
        self._admission.count(self._label, self._arguments)
        self._open[ActionContext(self, self._admission, self._label)] = begun

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error_type is None, error)

    async def __aenter__(self) -> None:
        begun = self._progress or current(self._admission), self._admission.last_stop
        if delays := self._enter(begun[0]):
            await suspend(self._admission, delays)
        self._admission.count(self._label, self._arguments)
        self._open[ActionContext(self, self._admission, self._label)] = begun

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error_type is None, error)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(NO_GENERATORS)
        kind, description, tool, effect = self._label
        label = (kind, description or getattr(function, "__name__", ""), tool, effect)
        named = Action(self._admission, label, self._wait, self._progress)
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        return cast("Callable[P, R]", named._around_async(function) if is_async else named._around(function))

    def _enter(self, progress: "Progress | None") -> Delays | None:
        """Admit the action. Returns the wait that it must go through first, if any."""
        follow_event_loops()
        if progress:
            return progress.until_admitted(self._label, enter=True, effect=self._label[3])
        return None if self._admission.enter(self._label) else self._until_admitted()

    def _until_admitted(self) -> Delays:
        admission, label = self._admission, self._label
        try:
            yield from until_admitted(admission, label, partial(admission.enter, label), wait=self._wait)
        except Stopped as stop:
            report_refusal(admission, label, stop)
            raise

    def _leave(self, completed: bool, error: BaseException | None) -> None:
        admission, inside = self._admission, ACTION_CONTEXT.get()
        if inside not in self._open:  # It ends out of turn or in another context, as a stream or a generator may.
            inside = next((each for each in [*enclosing(), *list(self._open)] if each in self._open), None)
        progress, earlier_stop = None, admission.last_stop
        if inside:
            progress, earlier_stop = self._open.pop(inside, (progress, earlier_stop))
            inside.leave()
        if progress:
            if completed and self._label[3]:
                progress.note_done()
        elif not completed or admission.failed or admission.last_stop is not earlier_stop:
            self._account_for(error, None if admission.last_stop is earlier_stop else admission.last_stop)
        admission.leave(self._label, completed)

    def _account_for(self, error: BaseException | None, stop: View | None) -> None:
        """Report it if it was cut short, while it is still in flight, so that the claim to have stopped has that."""
        admission, label = self._admission, self._label
        admission.note_attempt(label, failed=error is not None)
        is_cut_short = stop or is_an_ending(error) or (error and admission.closed)
        if admission.is_dying or not is_cut_short or not (error or label[3]) or not admission.count_of(label):
            return
        effect: Effect = "none" if not label[3] else "unknown" if error else "done"
        # One that a refusal passes through may be tried in a loop.
        call = "" if isinstance(error, Halted) and not stop else secrets.token_hex(8)
        told = Interruption(effect, describe(label), stop.epoch if stop else halt_epoch(admission), call=call)
        reason = str(Stopped(stop.epoch, stop.reason)) if stop else str(error) if isinstance(error, Halted) else DYING
        report(admission, of_an_action("failed" if error else "completed", reason, told))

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
        self.has_started = False
        self.ref = ""
        self._call = ""
        self._latest = label  # The last boundary that it came to.
        self._unfinished_effects = 0
        self._may_have_acted = label in admission.failed

    def begin(self, outer: "Progress | None") -> None:
        self.outer, self._earlier_stop, self._running = outer, self.admission.last_stop, True

    def end(self) -> None:
        with self.admission.lock:
            self._running = False
            self.admission.unfinished.discard(self)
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
        if enter or self._latest[0] != label[0]:  # A check has no description, and would say less.
            self._latest = label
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
                each._unfinished_effects += 1

    def note_done(self) -> None:
        """One of its effects has run to its end."""
        with self.admission.lock:
            for each in self._chain():
                each._unfinished_effects -= 1

    def note_unseen_effects(self, *, of_its_task: bool = True) -> None:
        """It may have had effects that are in no list, as after a check."""
        for each in self._chain() if of_its_task else [self]:
            each._may_have_acted = True

    def identify(self, ref: object, call: object) -> None:
        self.ref, self._call = str(ref or self.ref), str(call or self._call)[:200]

    @property
    def call(self) -> str:
        """Its name among all who see it. A call that only wraps another of the same name shares that one's."""
        if not self._call:
            outer = self.outer
            self._call = outer.call if outer and outer.label[:2] == self.label[:2] else secrets.token_hex(8)
        return self._call

    @property
    def met_a_stop(self) -> bool:
        return self.admission.last_stop is not self._earlier_stop

    def listed(self, outcome: Outcome) -> Outcome:
        """The outcome, with what the server lists of it. Of those that never started, like ones are listed once."""
        with self.admission.lock:
            chain, stop = list(self._chain()), self.admission.last_stop
            effect: Effect = "done" if self._effects else "none"
            if self._may_have_acted or self._unfinished_effects > 0:
                effect = "done" if outcome.state == "completed" and not outcome.error else "unknown"
            told = Interruption(
                effect,
                action=describe(self._latest) if self._latest != task_label(self.label[1]) else "",
                epoch=stop.epoch if stop and self.met_a_stop else halt_epoch(self.admission),
                within=chain[-1].label[1] if chain[-1].label[:2] != self.label[:2] else "",
                ref=next((each.ref for each in chain if each.ref), ""),
                call=self.call if self.has_started else self._call,
            )
        return replace(outcome, interruption=told)

    def count(self) -> None:
        """Count its own start as an action, once however often it waits and goes on."""
        if not self._counted:
            self._counted = True
            self.admission.count(self.label, self.arguments)

    def retain(self) -> None:
        with self.admission.lock:
            if self._running and not self._retained:
                self._retained = self.has_started = True
                self.admission.unfinished.add(self)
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
            elif label[3]:
                self.note_unseen_effects()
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


def task_label(name: str) -> Label:
    return ("claim", name, "", False)


def is_an_ending(error: BaseException | None) -> bool:
    """Whether a halt, lost contact or the process's end raised this, and not the work or its client."""
    return isinstance(error, Halted | SystemExit | KeyboardInterrupt) and not isinstance(error, Canceled)


def halt_epoch(admission: Admission) -> int:
    return admission.view.ack_epoch if admission.view.halted else 0


def report(admission: Admission, outcome: Outcome) -> None:
    admission.unreported.add(outcome)
    admission.changes.wake()


def report_refusal(admission: Admission, label: Label, refusal: Halted) -> None:
    told = Interruption("unknown" if label in admission.failed else "none", describe(label), refusal.epoch)
    report(admission, of_an_action("canceled", str(refusal), told))


def report_unfinished(admission: Admission) -> None:
    """Name all the work that the process's end will cut short. The guard is closed, so none of it can do more."""
    with admission.lock:
        if admission.is_dying:
            return
        unfinished, in_flight = list(admission.unfinished), admission.snapshot()[1]
        for progress in unfinished:
            admission.unreported.add(progress.listed(Outcome(progress.label[1], "unknown", DYING, progress.effects())))
        of_tasks = Counter(label for each in unfinished for label in {each.label, each._latest})
        for label in in_flight:
            for _ in range(admission.count_of(label) - of_tasks[label]):
                effect: Effect = "unknown" if label[3] else "none"
                told = Interruption(effect, describe(label), halt_epoch(admission), call=secrets.token_hex(8))
                admission.unreported.add(of_an_action("unknown", DYING, told))
        admission.is_dying = bool(unfinished or in_flight)
    admission.changes.wake()
