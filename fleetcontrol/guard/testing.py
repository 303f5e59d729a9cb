"""A guard for your own tests."""

from collections.abc import Iterable
from dataclasses import replace

from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard._handoffs import follow_handoffs
from fleetcontrol.guard.admission import Admission, Label, known_kind
from fleetcontrol.guard.feed import Answer, Pause, RecordState
from fleetcontrol.guard.narrowing import Actions
from fleetcontrol.guard.outcomes import Outcome, OutcomeQueue
from fleetcontrol.guard.settings import child_environment

__all__ = ["FakeGuard"]


class FakeGuard(Guard):
    """A `Guard` with you in place of the server. It admits and refuses by the real code, and starts out running.

    It reads no settings, opens no connection and changes no other guard. Its lease lasts until `lose_contact`.
    """

    def __init__(self) -> None:
        follow_handoffs()
        self._admission = self._recording = _RecordingAdmission()
        self._link = _NoServer(self._admission)
        self._alarms: list[str] = []
        self._published = Answer("run", 0, lease_seconds=1, live=True)
        self.regain_contact()

    @property
    def actions(self) -> list[tuple[str, str]]:
        """The kind and description of each action that was admitted, in order."""
        return [label[:2] for label in self._recording.admitted]

    @property
    def outcomes(self) -> list[Outcome]:
        """The outcomes that the worker would report, in order."""
        return list(self._recording.unreported.added)

    @property
    def alarms(self) -> list[str]:
        """The reason of each alarm that was raised. Each is a plain pause, which `resume` ends."""
        return list(self._alarms)

    def raise_alarm(self, reason: str) -> None:
        self._alarms.append(reason)
        if self._published.state == "run":
            self.pause(f"this worker raised an alarm: {reason}")

    @property
    def believes_stopped(self) -> bool:
        """What the worker would tell the server: that it is halted, with nothing in flight that the halt names."""
        return self._admission.claim()[1]

    def pause(
        self,
        reason: str = "paused by a test",
        *,
        kinds: Iterable[str] = (),
        tools: Iterable[str] = (),
        side_effects: bool = False,
    ) -> None:
        """Pause every action, or only those that fit all of `kinds`, `tools` and `side_effects`."""
        self._publish("pause", reason, _actions(kinds, tools, side_effects))

    def stop(self, reason: str = "stopped by a test") -> None:
        self._publish("stop", reason, Actions())

    def resume(
        self,
        reason: str = "resumed by a test",
        *,
        kinds: Iterable[str] = (),
        tools: Iterable[str] = (),
        side_effects: bool = False,
    ) -> None:
        """End the halt that was given the same arguments. A narrow pause outlasts a plain resume, as on a server."""
        self._publish("run", reason, _actions(kinds, tools, side_effects))

    def lose_contact(self) -> None:
        """End the lease, until `regain_contact`, `pause`, `stop` or `resume`."""
        self._admission.lose_contact("a test cut the contact")

    def regain_contact(self) -> None:
        self._admission.receive(self._published, self._admission.begin_poll())

    def _publish(self, state: RecordState, reason: str, actions: Actions) -> None:
        answer = replace(self._published, epoch=self._published.epoch + 1)
        if actions.are_all:
            self._published = replace(answer, state=state, reason=reason)
        else:
            others = [pause for pause in answer.pauses if pause.actions != actions]
            new = [Pause(answer.epoch, actions, reason)] if state == "pause" else []
            self._published = replace(answer, pauses=(*others, *new))
        self.regain_contact()


def _actions(kinds: Iterable[str], tools: Iterable[str], side_effects: bool) -> Actions:
    kinds, tools = ([each] if isinstance(each, str) else each for each in (kinds, tools))
    return Actions.of({"kinds": map(known_kind, kinds), "tools": map(str.strip, tools), "side_effects": side_effects})


class _RecordingQueue(OutcomeQueue):
    def __init__(self) -> None:
        super().__init__()
        self.added: list[Outcome] = []

    def add(self, outcome: Outcome) -> None:
        if outcome.task:
            self.added.append(outcome)


class _RecordingAdmission(Admission):
    unreported: _RecordingQueue

    def __init__(self) -> None:
        super().__init__(clock=lambda: 0)
        self.unreported = _RecordingQueue()
        self.admitted: list[Label] = []

    def enter(self, label: Label) -> bool:
        if admitted := super().enter(label):
            self.admitted.append(label)
        return admitted


class _NoServer:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    def child_env(self, worker_id: str, labels: dict[str, str]) -> dict[str, str]:
        # Blank, so that a child which a test really starts cannot join a fleet named in the environment.
        return child_environment(url="", token="", worker_id=worker_id, epoch=self._admission.view.epoch, labels=labels)

    def child_ended(self, token: str, reason: str) -> bool:
        return True

    def token(self) -> str:
        return ""

    def row(self) -> None:
        return None

    def close(self) -> None:
        self._admission.changes.announce()
