"""The interface through which an adapter puts a runtime through a guard. Ours use nothing else of the guard's."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Self, TypeVar, cast

from fleetcontrol.guard._actions import CURRENT, Action, Progress, is_an_ending, report, report_refusal
from fleetcontrol.guard._errors import Halted, Stopped
from fleetcontrol.guard._guard import Guard, ThreadlessGuard
from fleetcontrol.guard._handoffs import enclosing
from fleetcontrol.guard._tasks import Task
from fleetcontrol.guard._waiting import block, noted, suspend
from fleetcontrol.guard.admission import Label, describe, halts, known_kind, label_of
from fleetcontrol.guard.counting import fingerprint
from fleetcontrol.guard.feed import Row
from fleetcontrol.guard.narrowing import ANY_TOOL, ANYTHING
from fleetcontrol.guard.outcomes import Outcome, OutcomeState, cut_short

__all__ = [
    "ANYTHING",
    "ANY_TOOL",
    "Adapter",
    "AdapterTask",
    "Call",
    "Halt",
    "OutcomeState",
    "ThreadlessGuard",
    "Work",
    "fingerprint",
    "known_kind",
]

R = TypeVar("R")


class Halt(NamedTuple):
    """The pause or stop in force, and the epoch that the worker acknowledges for it."""

    state: Literal["pause", "stop"]
    epoch: int


class Adapter:
    """A runtime's access to a guard. Every tool has side effects unless it is named in `read_only`.

    `tool` is the name of the tool that some work calls, `""` if it calls none, or `ANY_TOOL`. Left out, it is
    `ANYTHING`: the adapter cannot tell what the work does, so a pause of any kind or any tool holds it.
    """

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        self.guard = guard
        self._admission = guard._admission
        self._read_only = frozenset([read_only] if isinstance(read_only, str) else read_only)

    # Admitting.

    def call(
        self,
        kind: str,
        name: str,
        *,
        tool: str = ANYTHING,
        effect: bool | None = None,
        wait: bool = True,
        report: bool = True,
    ) -> "Call":
        """A call that the adapter can wrap. Without `wait`, a pause refuses it; without `report`, it has no outcome."""
        return Call(self.guard, self._label(kind, name, tool, effect), wait=wait, report=report)

    def work(self, kind: str, name: str, *, tool: str = ANYTHING, effect: bool | None = None) -> "Work":
        """Work whose start and end the adapter learns of separately. It is not in flight yet."""
        progress = Progress(self._admission, label := self._label(kind, name, tool, effect), opaque=False)
        progress.begin(CURRENT.get())
        return Work(progress, effect=label[3])

    def action(
        self, kind: str, name: str, *, tool: str = ANYTHING, effect: bool | None = None, wait: bool = False
    ) -> Action:
        """As `guard.action`."""
        return Action(self._admission, self._label(kind, name, tool, effect), wait)

    def tool(self, name: str, *, wait: bool = True, arguments: object = None) -> "Call":
        """A `call` of a tool. Only a hash of its `arguments` is kept, to tell repeats by."""
        call = self.call("write", name, tool=name or ANY_TOOL, wait=wait)
        call._progress.arguments = fingerprint(arguments)
        return call

    def tool_work(self, name: str, *, arguments: object = None) -> "Work":
        """The `work` of a tool."""
        work = self.work("write", name, tool=name or ANY_TOOL)
        work._progress.arguments = fingerprint(arguments)
        return work

    def model(self, *, hosted_tools: bool) -> "Call":
        """A `call` of a model, which has a side effect only if its provider may run tools for it."""
        return Call(self.guard, _model_call(hosted_tools), wait=True, report=True)

    def streamed_model(self, *, hosted_tools: bool) -> Action:
        """As `model`, but an action to put around the reading of a stream."""
        return Action(self._admission, _model_call(hosted_tools), True)

    def wait(self, kind: str, *, tool: str = ANYTHING, effect: bool | None = None) -> None:
        """As `guard.check`, but it sits out a pause or lost contact."""
        if delays := self.guard._check(self._label(kind, "", tool, effect), wait=True):
            block(self._admission, delays)

    async def wait_async(self, kind: str, *, tool: str = ANYTHING, effect: bool | None = None) -> None:
        """As `wait`."""
        if delays := self.guard._check(self._label(kind, "", tool, effect), wait=True):
            await suspend(self._admission, delays)

    def admits(self, kind: str, *, tool: str = ANYTHING, effect: bool | None = None) -> bool:
        """Whether such an action could start now. It never waits, and counts nothing as in flight."""
        return self._admission.admits(self._label(kind, "", tool, effect))

    def note_tools(self, names: Iterable[object]) -> None:
        """Tell the server of tools that this worker has, so that an owner can pause one before its first call."""
        self._admission.note_tools(name.strip() for name in names if isinstance(name, str))

    def _label(self, kind: str, name: str, tool: str, effect: bool | None) -> Label:
        return label_of(kind, name, tool, tool not in self._read_only if effect is None else effect)

    # Reading the guard. None of these waits.

    @property
    def refusal(self) -> Halted | None:
        """What an action that may be `ANYTHING` would be refused with now."""
        return self._admission.refusal()

    def refusal_of(self, kind: str, *, tool: str = ANYTHING, effect: bool | None = None) -> Halted | None:
        """What such an action would be refused with now."""
        return self._admission.refusal(self._label(kind, "", tool, effect))

    @property
    def inside(self) -> tuple[str, bool]:
        """The `tool` and `effect` of the action that the calling code is part of. In none, it may be anything."""
        inside = next((each for each in enclosing() if each.admission is self._admission), None)
        return inside.label[2:] if inside and inside.open and inside.threads else (ANYTHING, True)

    @property
    def connecting(self) -> bool:
        """Whether an action would still wait for the server's first answer, instead of raising `refusal`."""
        return self._admission.wait_before_refusing() > 0

    @property
    def halt(self) -> Halt | None:
        """The halt that the guard last read, even if it names only some actions. Lost contact is none."""
        view = self._admission.view
        return Halt("stop" if view.state == "stop" else "pause", view.ack_epoch) if view.halted else None

    @property
    def scope_is_paused(self) -> bool:
        """Whether the halt is a pause of every worker and action in the scope, and so binds this worker's peers."""
        view = self._admission.view
        return view.state == "pause" and view.scope_state in {None, "pause"}

    @property
    def last_stop(self) -> Stopped | None:
        """The latest stop that this process has met, even if a resume has followed it."""
        stop = self._admission.last_stop
        return Stopped(stop.epoch, stop.reason) if stop else None

    @property
    def lease_left(self) -> float:
        """The seconds until the guard is out of contact, unless it hears from the server."""
        return max(self._admission.lease_ends - self._admission.clock(), 0)

    @property
    def row(self) -> Row | None:
        """The worker's `worker_id`, `scope` and `token`, while it is on the roster."""
        return self.guard._link.row()

    @property
    def token(self) -> str:
        """The token that the gate last knew this worker by, or nothing before it has enrolled."""
        return self.guard._link.token()

    # Following changes.

    def on_change(self, callback: Callable[[], None]) -> AbstractContextManager[None]:
        """Within the block, call `callback()` whenever the guard may have changed: on any thread, so keep it quick."""
        return self._admission.changes.waking(callback)

    async def sleep(self, delays: Iterable[float | None]) -> None:
        """Sleep for each of `delays`, or until the guard may have changed. No change between two of them is missed."""
        await suspend(self._admission, iter(delays))

    def wake(self) -> None:
        """End each `sleep` under way, after a change of the adapter's own."""
        self._admission.changes.wake()

    def catch_up(self, epoch: object) -> None:
        """Read the feed again if `epoch`, which a peer sent and may be anything, is news to this worker."""
        self._admission.peers.catch_up(epoch)

    async def catch_up_async(self, epoch: object) -> None:
        """As `catch_up`."""
        await self._admission.peers.catch_up_async(epoch)

    def report(self, outcome: Outcome) -> None:
        """Send an outcome to the server. Report it before its work ends, so that the claim to have stopped has it."""
        report(self._admission, outcome)

    def report_skipped(self, name: str, refusal: Halted) -> None:
        """Have a whole run listed as skipped, if a halt is what refused it."""
        if self.halt:
            report_refusal(self._admission, ("claim", f"a run of {name}", "", False), refusal)

    def saw_end(self, reason: str) -> None:
        """The program that this worker stands for has ended, with all that it started. `close` then says so."""
        self._admission.end_seen = reason


class _Identified:
    _progress: Progress

    def identify(self, *, ref: object = "", call: object = "", resumed: bool = False) -> Self:
        """Say what to list it by, should it be cut short.

        `ref` is the runtime's own id for the run. `call` is the `call_id` of another who sees the same call. With
        `resumed`, it goes on from an earlier part, which may have had effects.
        """
        self._progress.identify(ref, call)
        if resumed:
            self._progress.note_unseen_effects()
        return self

    @property
    def call_id(self) -> str:
        """To pass on with the call, so that a proxy or a server which sees it too does not list it again."""
        return self._progress.call

    def report_refusal(self, refusal: Halted) -> None:
        """Have it listed if a stop has kept it from starting, and nothing will try it again."""
        if isinstance(refusal, Stopped):
            refused = cut_short(self._progress.label[1], refusal, (), None)
            report(self._progress.admission, self._progress.listed(refused))


class Work(_Identified):
    """Work that is in flight from `start` or `retain` until `release` or `end`, on any thread.

    It is part of the task in which it was made, if any.
    """

    def __init__(self, progress: Progress, *, effect: bool) -> None:
        self.name = progress.label[1]
        self._progress, self._admission = progress, progress.admission
        self._effect, self._ended = effect, False

    def start(self) -> None:
        """Admit it and count it as in flight, in one step, or else raise a kind of `Halted` at once."""
        while not self._try_to_start():
            if refusal := self.interruption or self.refusal:
                self.note_refusal(refusal)
                raise noted(self._admission, type(refusal)(*refusal.args))

    async def start_when_running(self) -> None:
        """As `start`, but it sits out a pause or lost contact."""
        progress = self._unended()
        await suspend(self._admission, progress.until_admitted(progress.label, enter=False, effect=self._effect))

    def retain(self) -> None:
        """Count it as in flight whatever the state: an action has admitted it, or it goes on after a `release`."""
        if self._effect and not self.effects:
            self._progress.note_unseen_effects(of_its_task=False)
        self._progress.retain()

    def release(self, *, with_task: bool = False) -> None:
        """Stop counting it while it cannot act. Pass `with_task` if its task does nothing but wait for it."""
        if with_task:
            self._progress.park()
        else:
            self._progress.release()

    def end(self, *, completed: bool = False) -> None:
        """Stop counting it for good. If `completed`, it is the worker's last completed action."""
        if completed and self._effect and self.effects and not self._ended:
            self._progress.note_done()
        self._ended, self._progress.completed = True, completed
        self._progress.end()

    @property
    def refusal(self) -> Halted | None:
        """What it would be refused with, were it to start now."""
        return self._admission.refusal(self._progress.label)

    @property
    def halted(self) -> bool:
        """Whether a halt that names it is in force. Lost contact is none."""
        return halts(self._admission.view, self._progress.label)

    @property
    def interruption(self) -> Halted | None:
        """The stop, or the cancel of its task, that has met it. A resume does not undo that."""
        return self._progress.interruption()

    @property
    def effects(self) -> tuple[str, ...]:
        """The side effects that it has had, or may have."""
        return self._progress.effects()

    def outcome(self, state: OutcomeState, reason: str = "") -> Outcome:
        """Its outcome, if it ended by itself or nobody knows how."""
        outcome = Outcome(self.name, state, reason, self.effects)
        return self.listed(outcome) if self._progress.met_a_stop or state == "unknown" else outcome

    def cut_short(self, cause: Halted) -> Outcome:
        """Its outcome, if `cause` kept it from finishing."""
        outcome = cut_short(self.name, cause, self.effects, None)
        return self.listed(outcome) if self._progress.met_a_stop or is_an_ending(cause) else outcome

    def listed(self, outcome: Outcome) -> Outcome:
        """An outcome of it that the server is to list among the interruptions."""
        return self._progress.listed(outcome)

    def note_refusal(self, refusal: Halted) -> None:
        """Tell its task that it is being given this refusal, so that the task is not called complete."""
        self._progress.note_refusal(refusal)

    def _try_to_start(self) -> bool:
        with self._admission.lock:
            label = self._unended().label
            if self.interruption or not self._admission.enter(label):
                return False
            self._progress.retain()
            self._admission.leave(label, False)
            self._progress.count()
            if self._effect and not self.effects:  # Starting again after a `release` is no second effect.
                self._progress.note_effect(describe(label))
            return True

    def _unended(self) -> Progress:
        if self._ended:
            raise ValueError(f"The work {self.name!r} has ended, and cannot start again. Make a new one.")
        return self._progress


class AdapterTask(Task, _Identified):
    """A `Task` to subclass, for a runtime that has tasks of its own.

    An `opaque` one may have side effects outside any action, so it is in flight even while it waits. With `effect`,
    starting is a side effect. Without `wait`, a pause refuses its start. `earlier_effects` are from an earlier run.
    Every narrow pause names an opaque one, unless `tool` and `effect` say what it does.
    """

    def __init__(
        self,
        guard: Guard,
        name: str,
        *,
        kind: str = "claim",
        tool: str | None = None,
        opaque: bool = True,
        effect: bool = True,
        wait: bool = True,
        earlier_effects: Iterable[str] = (),
    ) -> None:
        label = label_of(kind, name, *((ANYTHING, True) if opaque and tool is None else (tool, effect)))
        super().__init__(guard._admission, name, label=label, opaque=opaque, effect=effect, wait=wait)
        for each in earlier_effects:
            self._progress.note_effect(each)

    @property
    def effects(self) -> tuple[str, ...]:
        """The side effects so far."""
        return self._progress.effects()

    @property
    def refusal(self) -> Halted | None:
        """What has cut the work short, even if the work swallowed it."""
        return self._progress.refusal

    @property
    def has_partial_result(self) -> bool:
        """Whether `keep` was called."""
        return self._kept is not None

    def restore(self, outcome: Outcome) -> None:
        """Take the outcome that an earlier run had, perhaps in another process, so that `answer` can settle it."""
        self._begun, self._outcome = True, outcome

    def adjust(self, outcome: Outcome) -> Outcome:
        """Override it to change an outcome before it is stored."""
        return outcome

    def should_report(self, outcome: Outcome) -> bool:
        """Override it to keep an outcome from the server."""
        return True

    def _settle(self, outcome: Outcome) -> None:
        super()._settle(self.adjust(outcome))

    def _report(self, outcome: Outcome) -> None:
        if self.should_report(outcome):
            super()._report(outcome)


class Call(AdapterTask):
    """One call of a tool or a model, which is in flight from start to end because the guard cannot see into it."""

    def __init__(self, guard: Guard, label: Label, *, wait: bool, report: bool) -> None:
        kind, name, tool, effect = label
        super().__init__(guard, name, kind=kind, tool=tool, effect=effect, wait=wait)
        self._reports = report
        self.started = False

    def result(self, function: Callable[[], R]) -> R:
        """Admit and call `function()`. Returns or raises what it does, or raises the `Halted` that cut it short."""
        return cast("R", _unwrapped(self.run(lambda _: self._start(function))))

    async def result_async(self, function: Callable[[], Awaitable[R]]) -> R:
        """As `result`. A stop also cancels the call."""
        return cast("R", _unwrapped(await self.run_async(lambda _: self._start(function))))

    def detach(self) -> Work:
        """During the call: work in flight that goes on after it, with its effects and any stop that has met it."""
        progress = Progress(self._admission, self._progress.label, opaque=False)
        progress.begin(None)
        progress.identify(self._progress.ref, self.call_id)
        progress.retain()
        for effect in self.effects:
            progress.note_effect(effect)
        if cause := self._progress.interruption():
            progress.interrupt(cause)
        return Work(progress, effect=False)

    def should_report(self, outcome: Outcome) -> bool:
        """Only a call that a halt or a cancel met is reported, or each call would cost an acknowledgement."""
        met = isinstance(outcome.error, Halted) or halts(self._admission.view, self._progress.label)
        met = met or self._progress.met_a_stop
        # One that was refused without waiting never was this worker's.
        return self._reports and met and (self.started or self._waits_to_start)

    def _start(self, function: Callable[[], R]) -> R:
        self.started = True
        if self._admission.failed:
            self._admission.note_attempt(self._progress.label, failed=False)
        return function()

    def _after_error(self, error: Exception) -> None:
        # Not logged: the caller gets the error itself, and frameworks raise some only to steer.
        self._progress.finished = True
        self._admission.note_attempt(self._progress.label, failed=True)


def _model_call(hosted_tools: bool) -> Label:
    return ("spend", "model call", ANY_TOOL if hosted_tools else "", hosted_tools)


def _unwrapped(outcome: Outcome) -> object:
    if outcome.error:
        raise outcome.error
    return outcome.result
