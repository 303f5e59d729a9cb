"""What one task has done so far, and whether it may do more."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from fleetcontrol.guard._admission import Admission, Label
from fleetcontrol.guard._errors import Halted, Stopped
from fleetcontrol.guard._stop_log import describe
from fleetcontrol.guard._waiting import Sleeps, until_admitted

MOST_EFFECTS = 100


class Progress:
    """A task is in flight from its start to its end, except while it waits at a boundary.

    An `opaque` one may have effects anywhere, so it is in flight even then.
    """

    def __init__(self, admission: Admission, label: Label, *, opaque: bool) -> None:
        self.admission = admission
        self.label = label
        self.outer: Progress | None = None
        self.finished = False  # It ended by itself, and not by a stop or a cancel.
        self.completed = False
        self.refusal: Halted | None = None  # What cut it short, even if the work swallowed that.
        self._opaque = opaque
        self._interruption: Halted | None = None
        self._earlier_stop = admission.last_stop
        self._effects: Counter[str] = Counter()
        self._held = self._running = False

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
        """A stop counts even if a resume has followed it."""
        if (stop := self.admission.last_stop) and stop is not self._earlier_stop:
            self._interruption = self._interruption or Stopped(stop.epoch, stop.reason)
        return next((each._interruption for each in self._chain() if each._interruption), None)

    def effects(self) -> tuple[str, ...]:
        with self.admission.lock:
            return tuple(text if times == 1 else f"{text} ({times} times)" for text, times in self._effects.items())

    def until_admitted(self, label: Label, *, enter: bool, effect: bool, wait: bool = True) -> Sleeps:
        """A boundary. With `enter`, the caller must leave `label` afterwards."""
        try:
            for seconds in until_admitted(self.admission, partial(self._attempt, label, enter, effect), wait=wait):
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

    def hold(self) -> None:
        with self.admission.lock:
            if self._running and not self._held:
                self._held = True
                self.admission.hold(self.label)

    def _attempt(self, label: Label, enter: bool, effect: bool) -> bool:
        # One step, so that no effect starts between a cancel and the listing of effects.
        with self.admission.lock:
            if cause := self.interruption():
                raise type(cause)(*cause.args)
            if not (self.admission.enter(label) if enter else self.admission.admits(label[0])):
                return False
            for each in self._chain():
                each.hold()
            if effect:
                self.note_effect(describe(label))
            return True

    def park(self) -> None:
        with self.admission.lock:
            for each in self._chain():
                if not each._opaque:
                    each.release()

    def release(self) -> None:
        with self.admission.lock:
            if self._held:
                self._held = False
                self.admission.leave(self.label, self.completed)

    def _chain(self) -> Iterator["Progress"]:
        each: Progress | None = self
        while each:
            if each.admission is self.admission and (each is self or not each.finished):
                yield each
            each = each.outer
