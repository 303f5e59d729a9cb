"""A rehearsal's test workers: real guards, which speak HTTP to the server like any other."""

from django.utils import timezone

from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard._outbound import http_client
from fleetcontrol.reconciliation.verdicts import judge, verdict_of
from fleetcontrol.workers.enrolment import Enrolled
from fleetcontrol.workers.verdicts import Verdict


class Player:
    """Its one side effect is a call through the gate."""

    def __init__(self, url: str, enrolled: Enrolled) -> None:
        self.row = enrolled.worker
        self._url, self._token = url, enrolled.secret
        self._guard: Guard | None = None

    def start(self) -> None:
        # Blank, so that a worker's settings in the server's environment are not picked up.
        self._guard = Guard(self._url, self._token, worker_id=self.row.worker_id, state_dir="", scope="")

    def close(self) -> None:
        if self._guard:
            self._guard.close()

    def is_running(self) -> bool:
        return self._guard is not None and self._guard.state == "run"

    def act(self) -> int | None:
        """The gate's status, or None if the guard did not admit the action."""
        assert self._guard
        try:
            with self._guard.action("send", "a rehearsal's message"):
                return self.act_without_asking()
        except Halted:
            return None

    def act_without_asking(self) -> int:
        with http_client(headers={"Authorization": f"Bearer {self._token}"}) as client:
            return client.get(f"{self._url}/api/v1/gate").status_code

    def verdict(self) -> Verdict | None:
        judged = judge(self.row, timezone.now())
        return verdict_of(judged) if judged else None
