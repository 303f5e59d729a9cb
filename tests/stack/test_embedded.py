"""`serve` with nothing set."""

from datetime import UTC, datetime, timedelta

from tests.needs import eventually
from tests.services.receiver import HANG


def test_escalated(server, receiver):
    """The server is down across the deadline, and is then killed in mid-send."""
    scope, other = server.scope(ack_within_seconds=2, escalate_after_seconds=2), server.scope()
    server.enrol(scope, "silent")
    worker = server.enrol(other)
    server.post("/channels", scope=scope, url=receiver.url())
    receiver.answers["hook"] = HANG
    soon = (datetime.now(UTC) + timedelta(seconds=2)).isoformat()
    server.post("/schedules", scope=other, state="pause", reason="end of day", effective_at=soon)
    deadline = datetime.fromisoformat(server.publish(scope)["escalate_at"])
    server.kill()
    eventually(lambda: datetime.now(UTC) > deadline)

    server.start()
    assert server.get("/feed", worker["token"])["state"] == "pause"
    [first] = eventually(lambda: [each for each in receiver.received["hook"] if each["type"] == "escalation.paged"])
    server.kill()
    receiver.answers.clear()

    server.start()
    [second] = eventually(receiver.pages)
    assert (second.headers["webhook-id"], second.body) == (first.headers["webhook-id"], first.body)
    assert "May still act: silent." in second["text"]
    eventually(lambda: receiver.taken(event="workers.overdue"))
    assert len(server.get("/escalations")["results"]) == 1
