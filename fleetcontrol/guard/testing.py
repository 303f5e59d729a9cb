"""A guard for your own tests."""

from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard._handoffs import follow_handoffs
from fleetcontrol.guard.admission import Admission, Label
from fleetcontrol.guard.feed import Answer, RecordState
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
        self._published = Answer("run", 0, lease_seconds=1, live=True)
        self.regain_contact()

    @property
    def actions(self) -> list[tuple[str, str]]:
        """The kind and description of each action that was admitted, in order."""
        return list(self._recording.admitted)

    @property
    def outcomes(self) -> list[Outcome]:
        """The outcomes that the worker would report, in order."""
        return list(self._recording.unreported.added)

    @property
    def believes_stopped(self) -> bool:
        """What the worker would tell the server: that it is halted, with nothing in flight."""
        view, in_flight = self._admission.snapshot()
        return view.state != "run" and not in_flight

    def pause(self, reason: str = "paused by a test") -> None:
        self._publish("pause", reason)

    def stop(self, reason: str = "stopped by a test") -> None:
        self._publish("stop", reason)

    def resume(self, reason: str = "resumed by a test") -> None:
        self._publish("run", reason)

    def lose_contact(self) -> None:
        """End the lease, until `regain_contact`, `pause`, `stop` or `resume`."""
        self._admission.lose_contact("a test cut the contact")

    def regain_contact(self) -> None:
        self._admission.receive(self._published, self._admission.begin_poll())

    def _publish(self, state: RecordState, reason: str) -> None:
        self._published = Answer(state, self._published.epoch + 1, reason, lease_seconds=1, live=True)
        self.regain_contact()


class _RecordingQueue(OutcomeQueue):
    def __init__(self) -> None:
        super().__init__()
        self.added: list[Outcome] = []

    def add(self, outcome: Outcome) -> None:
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

    def child_env(self, worker_id: str) -> dict[str, str]:
        # Blank, so that a child which a test really starts cannot join a fleet named in the environment.
        return child_environment(url="", token="", worker_id=worker_id, epoch=self._admission.view.epoch)

    def token(self) -> str:
        return ""

    def row(self) -> None:
        return None

    def close(self) -> None:
        self._admission.changes.announce()
