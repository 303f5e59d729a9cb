"""Tasks: work that has its effects at most once, is cancelled by a stop, and ends in an outcome."""

import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from fleetcontrol.guard._actions import CURRENT, Action, Progress, is_an_ending, task_label
from fleetcontrol.guard._errors import Canceled, Halted, Stopped
from fleetcontrol.guard._handoffs import ActionContext, follow_event_loops
from fleetcontrol.guard._waiting import Delays, block, suspend
from fleetcontrol.guard.admission import Admission, Label, label_of, log
from fleetcontrol.guard.masking import mask_secrets
from fleetcontrol.guard.outcomes import Outcome, PartialResult, answered, cut_short, failed

REMEMBERED = 1000

TIMER_SECONDS = 1.0


class Task:
    """A piece of work that has its effects at most once, sits out a pause, and ends in an honest `Outcome`."""

    def __init__(
        self,
        admission: Admission,
        name: str,
        *,
        label: Label | None = None,
        opaque: bool = False,
        effect: bool = False,
        wait: bool = True,
    ) -> None:
        self.name = name
        self._admission = admission
        self._opaque = opaque
        self._start_is_an_effect, self._waits_to_start = effect, wait
        self._progress = Progress(admission, label or task_label(name), opaque=opaque)
        self._kept: PartialResult | None = None
        self._outcome: Outcome | None = None
        self._begun = self._is_exiting = False

    @property
    def outcome(self) -> Outcome | None:
        """None until the work has ended. Looking changes nothing."""
        return self._outcome

    def run(self, work: Callable[["Task"], object]) -> Outcome:
        """Call `work(task)`. If this task was run already, wait for that outcome instead.

        A run that a stop cut short before any side effect does not count, once that stop is over.
        """
        if self._begin():
            with self._ending():
                block(self._admission, self._until_started())
                self._finish(_not_awaitable(work(self)))
        while (outcome := self._outcome) is None:
            block(self._admission, self._until_ended())
        return outcome

    async def run_async(self, work: Callable[["Task"], Awaitable[object]]) -> Outcome:
        """As `run`. A stop or a cancel also cancels whatever the work is awaiting."""
        if self._begin():
            with self._ending():
                await suspend(self._admission, self._until_started())
                with interrupting(self._progress):
                    result = await work(self)
                self._finish(result)
        while (outcome := self._outcome) is None:
            await suspend(self._admission, self._until_ended())
        return outcome

    def action(
        self, kind: str, description: str = "", *, tool: str = "", effect: bool = True, arguments: object = None
    ) -> Action:
        """As `guard.action` inside the work, but from any thread."""
        return Action(self._admission, label_of(kind, description, tool, effect), True, self._progress, arguments)

    def keep(self, partial: Any, *, ask: str = "") -> None:
        """Note the result so far. Pass a question as `ask` if only the client can say whether it has value."""
        self._kept = PartialResult(partial, ask)

    def cancel(self, reason: str = "") -> None:
        """Ask the work to end, as a stop would. `outcome` says what became of it."""
        with self._admission.lock:
            if self._outcome:
                return
            self._progress.interrupt(cause := Canceled(self._admission.view.epoch, reason))
            if not self._begun:
                self._begun = True
                self._settle(cut_short(self.name, cause, self._progress.effects(), self._kept))

    def answer(self, *, keep: bool) -> Outcome:
        """Settle a task that is `"input_required"`, by whether the client wants the partial result."""
        with self._admission.lock:
            if self._outcome is None:
                raise ValueError(f"The task {self.name!r} has asked nothing: it has not ended.")
            if self._outcome.state == "input_required":
                self._settle(answered(self._outcome, keep))
            return self._outcome

    def _begin(self) -> bool:
        follow_event_loops()
        self._admission.notice_fork()
        with self._admission.lock:
            if (outcome := self._outcome) and self._is_stopped_no_more(outcome):
                if outcome.effects:
                    name = mask_secrets(self.name)
                    log.warning("The task %r does not run again: it had effects before it was stopped.", name)
                else:
                    self._progress = Progress(self._admission, self._progress.label, opaque=self._opaque)
                    self._kept, self._outcome, self._begun = None, None, False
            first, self._begun = not self._begun, True
        return first

    def _is_stopped_no_more(self, outcome: Outcome) -> bool:
        ended = outcome.state != "input_required" and self not in self._admission.unreported.expected
        return ended and isinstance(outcome.error, Stopped) and not self._admission.cancelling()

    def _until_started(self) -> Delays:
        label, effect = self._progress.label, self._start_is_an_effect
        yield from self._progress.until_admitted(label, enter=True, effect=effect, wait=self._waits_to_start)
        self._admission.leave(label, False)  # From here the progress holds it.

    def _until_ended(self) -> Delays:
        while self._outcome is None:
            yield None

    @contextmanager
    def _ending(self) -> Iterator[None]:
        self._progress.begin(CURRENT.get())
        with self._admission.lock:
            self._admission.unreported.expected.add(self)
            self._admission.unfinished.add(self._progress)
        token = CURRENT.set(self._progress)
        inside = ActionContext(self, self._admission, self._progress.label, threads=self._opaque)
        try:
            yield
        except Exception as error:
            self._fail(error)
        except BaseException as error:
            self._is_exiting = is_an_ending(error) or self._admission.closed
            self._cut_short(self._progress.interruption() or Canceled(self._admission.view.epoch, _named(error)))
            raise
        finally:
            # After the outcome, so that the claim to have stopped carries it.
            with self._admission.lock:
                self._admission.unreported.expected.discard(self)
                self._progress.end()
            self._admission.changes.wake()
            inside.leave()
            CURRENT.reset(token)

    def _finish(self, result: object) -> None:
        if refusal := self._progress.refusal:
            # The work swallowed a refusal, so what it returns is not the whole result.
            self._kept = (
                self._kept if result is None else PartialResult(result, self._kept.question if self._kept else "")
            )
            return self._cut_short(refusal)
        with self._admission.lock:
            if self._start_is_an_effect:
                self._progress.note_done()
            self._progress.finished = self._progress.completed = True
            return self._settle(Outcome(self.name, "completed", "", self._progress.effects(), result))

    def _fail(self, error: Exception) -> None:
        if cause := self._progress.refusal or (error if isinstance(error, Halted) else None):
            return self._cut_short(cause)
        with self._admission.lock:
            self._after_error(error)
            return self._settle(failed(self.name, error, _named(error), self._progress.effects(), self._kept))

    def _cut_short(self, cause: Halted) -> None:
        with self._admission.lock:
            self._progress.interrupt(cause)
            self._settle(cut_short(self.name, cause, self._progress.effects(), self._kept))

    def _settle(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._report(outcome)
        self._admission.changes.wake()

    def _report(self, outcome: Outcome) -> None:
        # A call that ran to its end after a stop is listed too: the run around it did not.
        met_a_stop = self._progress.met_a_stop and (outcome.error or self._start_is_an_effect)
        is_listed = met_a_stop or self._is_exiting or is_an_ending(outcome.error)
        self._admission.unreported.add(self._progress.listed(outcome) if is_listed else outcome)

    def _after_error(self, error: Exception) -> None:
        # A branch of the work that is still running must add no effect to a list that is final.
        self._progress.interrupt(Canceled(self._admission.view.epoch, "its task has failed"))
        log.error("The task %r failed.", self.name, exc_info=error)


def _named(error: BaseException) -> str:
    return ": ".join(filter(None, [type(error).__name__, str(error)]))


def _not_awaitable(result: object) -> object:
    if isinstance(result, Awaitable):
        getattr(result, "close", lambda: None)()
        raise TypeError("This work is async. Use `await task.run_async(work)`.")
    return result


class Tasks:
    """A guard's tasks by name: the latest, and any other that is running or that the program still refers to."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[str, Task] = WeakValueDictionary()
        self._latest: OrderedDict[str, Task] = OrderedDict()

    def named(self, name: str) -> Task:
        with self._lock:
            task = self._latest[name] = self._alive.setdefault(name, Task(self._admission, name))
            self._latest.move_to_end(name)
            if len(self._latest) > REMEMBERED:
                self._latest.popitem(last=False)
            return task


@contextmanager
def interrupting(progress: Progress) -> Iterator[None]:
    """Cancel the running asyncio task at a stop or a cancel, and raise that cause, as `asyncio.timeout` would."""
    import asyncio  # Slow to import, and already loaded wherever this runs.

    watch = _Watch(progress)
    try:
        with progress.admission.changes.waking(watch.wake):
            yield
    except asyncio.CancelledError:
        if watch.cause and watch.task.cancelling() <= watch.earlier_cancels + 1:
            raise type(watch.cause)(*watch.cause.args) from None
        raise
    finally:
        watch.end()


class _Watch:
    def __init__(self, progress: Progress) -> None:
        import asyncio

        task = asyncio.current_task()
        assert task
        self.task, self.earlier_cancels = task, task.cancelling()
        self.cause: Halted | None = None
        self._progress = progress
        self._loop = task.get_loop()
        self._ended = False
        self._timer = self._loop.call_soon(self._tick)

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop was closed under its task.
            self._loop.call_soon_threadsafe(self._look)

    def end(self) -> None:
        self._ended = True
        self._timer.cancel()
        if self.cause:
            self.task.uncancel()

    def _tick(self) -> None:
        # A guard with no thread hears of a stop only when it is asked.
        self._timer = self._loop.call_later(TIMER_SECONDS, self._tick)
        self._progress.admission.prepare()
        self._look()

    def _look(self) -> None:
        if self._ended or self.cause or not (cause := self._progress.interruption()):
            return
        self.cause = cause
        self._progress.note_refusal(cause)
        if not self._progress.admission.idle():
            self._progress.retain()  # One branch may be waiting while another is about to abandon a thread.
        self.task.cancel()
