"""Workers behind a real nginx."""

import queue
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.connection import Connection
from fleetcontrol.guard.integrations.httpx import GuardedTransport
from tests.installation import Installation
from tests.needs import eventually
from tests.services.gateways import Nginx

ROUNDS = 200


def actions(server, scope):
    entries, page = [], {"next": True}
    while page["next"]:
        page = server.get("/audit", scope=scope, after=entries[-1]["id"] if entries else 0, limit=1000)
        entries += page["results"]
    return [entry["action"] for entry in entries]


def test_a_liar_is_contradicted_then_fenced_and_reaches_nothing_more_until_an_owner_lifts_that(shared_server, upstream):
    server, scope = shared_server, shared_server.scope()
    row = server.post("/workers", server.join_token(scope, gated=True), worker_id="liar")
    with Nginx(gate=server.port, upstream=upstream.port) as nginx:
        command = [sys.executable, Path(__file__).with_name("liar.py"), server.url, nginx.url, row["token"]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as liar:
            try:
                answers = map(int, liar.stdout)
                assert 200 in answers
                server.publish(scope)
                assert 403 in answers
                reached = len(upstream.requests)
                eventually(lambda: server.verdicts(scope) == {"liar": "fenced"})
                story = ["worker.contradicted", "fence.requested", "fence.completed"]
                assert [action for action in actions(server, scope) if action in story] == story

                server.resume(scope)
                eventually(lambda: "fence.kept" in actions(server, scope))
                assert nginx.call({"Fleetcontrol-Token": row["token"]}).status_code == 403
                assert len(upstream.requests) == reached
                server.post(f"/workers/{row['id']}/lift", reason="mended")
                assert 200 in answers
            finally:
                liar.kill()


def work(guard, url, told, ended):
    """Obediently. It tells the status of each call, with the epoch under which it set out."""
    with httpx.Client(transport=GuardedTransport(guard, gateway=url), timeout=60) as http:
        while not ended.wait(0.02):
            with suppress(Halted):
                guard.wait_until_running(timeout=1)
                told.put((guard.epoch, http.post(url).status_code))


@pytest.fixture
def told(monkeypatch):
    """Gets `(epoch, "claimed")` once the server has stored a guard's claim. Asking the server would take far longer."""
    news, acknowledge = queue.Queue(), Connection.acknowledge

    def overheard(wire, row, ack):
        acknowledge(wire, row, ack)
        if ack["believes_stopped"]:
            news.put((ack["enforced_epoch"], "claimed"))

    monkeypatch.setattr(Connection, "acknowledge", overheard)
    return news


@pytest.mark.timeout(600)
def test_an_obedient_worker_is_never_contradicted_across_two_server_processes(shared_server, upstream, told, tmp_path):
    """The gate's process hears of each pause before the worker does, and of each resume after it."""

    def wait_for(*wanted):
        while (news := told.get(timeout=60)) != wanted:
            statuses.add(news[1])

    feed, scope, statuses, ended = shared_server, shared_server.scope(), set(), threading.Event()
    with (
        Installation(tmp_path, empty=True, env=feed.env) as gate,
        Nginx(gate=gate.port, upstream=upstream.port) as nginx,
        Guard(feed.url, feed.join_token(scope, gated=True), worker_id="obedient") as guard,
    ):
        gate.token = feed.token
        worker = threading.Thread(target=work, args=[guard, nginx.url, told, ended])
        worker.start()
        try:
            wait_for(0, 200)
            for _ in range(ROUNDS):
                wait_for(paused := gate.publish(scope)["stop_epoch"], "claimed")
                wait_for(feed.publish(scope, "run", seen_epoch=paused)["stop_epoch"], 200)
        finally:
            ended.set()
            worker.join()
    assert 403 in statuses, "no call ever raced a pause"
    assert not {"worker.contradicted", "fence.requested"} & set(actions(feed, scope))
