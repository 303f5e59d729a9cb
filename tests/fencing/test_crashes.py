from contextlib import suppress

import httpx
import pytest

from tests.installation import Installation
from tests.needs import eventually
from tests.services.stand_in import Receiver


class Fatal(Receiver):
    """Carries out the first fence and the first lift, and kills the server before it can hear so."""

    def __init__(self):
        super().__init__()
        self.enabled, self.killed_at = {"mailer": True}, []

    def answer(self, request):
        answer, step = super().answer(request), self.events[-1]["type"]
        if step in ("fence.apply", "fence.lift") and step not in self.killed_at:
            self.server.kill()
            self.killed_at.append(step)
        return answer


@pytest.mark.database
def test_a_server_killed_between_applying_and_recording_a_fence_or_a_lift_still_ends_right(tmp_path):
    def steps():
        entries = server.get("/audit", scope=scope)["results"]
        return [each["action"] for each in entries if each["details"].get("ref") and each["action"].startswith("fence")]

    def crash_after(step, decide):
        with suppress(httpx.TransportError):
            decide()
        eventually(lambda: step in backend.killed_at)

    with Fatal() as backend:
        env = {"FLEETCONTROL_BACKEND_MAIL": f"webhook+http://:{backend.secret}@{backend.host}/"}
        with Installation(tmp_path, env=env) as server:
            backend.server, scope = server, server.scope()
            server.post("/credentials", backend="mail", ref="mailer", worker=server.enrol(scope)["id"])

            crash_after("fence.apply", lambda: server.publish(scope, "stop"))
            assert backend.enabled == {"mailer": False}
            server.start()
            eventually(lambda: server.verdicts(scope) == {"worker": "fenced"})

            crash_after("fence.lift", lambda: server.resume(scope))
            server.start()
            eventually(lambda: server.get("/credentials")["results"][0]["step"] == "open")
            assert (backend.enabled, server.verdicts(scope)) == ({"mailer": True}, {"worker": "running"})
            assert steps() == ["fence.applied", "fence.read_back", "fence.lifted"]
