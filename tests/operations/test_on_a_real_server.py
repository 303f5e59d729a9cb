"""Restarts and a restore in mid-incident, with real guards, while someone watches the reconciliation."""

import signal
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from fleetcontrol.operations.after_restore import STAND_IN
from tests.guard.conftest import spawn  # noqa: F401
from tests.needs import eventually

# It says each change of its guard's state, so that even a moment out of contact shows.
WATCHFUL = """
with Guard() as guard:
    attempt(guard)
    states = []
    def watch():
        while True:
            if states[-1:] != [state := guard.state]:
                states.append(state)
            time.sleep(0.02)
    threading.Thread(target=watch, daemon=True).start()
    for _ in sys.stdin:
        say(*states)
"""


@contextmanager
def watching(server, scope):
    """Every answer that the server gives for the scope."""
    answers, done = [], threading.Event()

    def watch():
        while not done.wait(0.2):
            with suppress(httpx.TransportError):
                if (answer := server.call("GET", "/reconciliation", params={"scope": scope})).is_success:
                    answers.append(answer.json() | {"at": time.monotonic()})

    (thread := threading.Thread(target=watch)).start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


def start(server, answers):
    began = time.monotonic()
    server.start()
    eventually(lambda: answers and answers[-1]["at"] > began)


@pytest.mark.timeout(600)  # It starts the server three more times.
def test_restarts_and_a_restore_show_no_all_clear_and_resume_nobody(server, spawn, tmp_path):  # noqa: F811
    halted, running = server.scope(), server.scope(lease_seconds=300)
    tokens = {scope: server.join_token(scope) for scope in (halted, running)}
    obeys = spawn(server.url, tokens[halted], worker_id="obeys")
    works = spawn(server.url, tokens[running], WATCHFUL, worker_id="works")
    eventually(lambda: obeys.ask() == "acted" and works.ask().endswith("run"))
    states = works.ask()
    backed_up = server.command("backup", f" {tmp_path}/ ")
    assert backed_up.returncode == 0, backed_up.stderr

    server.post("/workers", tokens[halted], worker_id="silent")
    lost = server.publish(halted, "stop")["stop_epoch"]
    eventually(lambda: server.verdicts(halted) == {"obeys": "claimed", "silent": "waiting"})
    with watching(server, halted) as answers:
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)
        start(server, answers)
        server.kill()
        start(server, answers)
        # A roll call shows that the running worker is back in touch.
        called = server.publish(running, "run")["stop_epoch"]
        eventually(lambda: (server.reconciliation(running)["results"][0]["ack"] or {}).get("enforced_epoch") == called)
        assert {(a["state"], a["expected"], a["unaccounted"]) for a in answers} == {("stop", 2, 1)}
        assert (obeys.ask(), works.ask()) == ("Stopped", states)

        server.kill()
        restored = server.command("restore", backed_up.stdout.strip(), "--replace")
        assert f"Published the stop of '{halted}' again." in restored.stdout, restored.stderr
        start(server, answers)
        eventually(lambda: server.verdicts(halted) == {"obeys": "claimed", STAND_IN: "waiting"})
        assert all(each["state"] == "stop" and each["unaccounted"] for each in answers)
    assert answers[-1]["stop_epoch"] > lost
    eventually(lambda: works.ask() == f"{states} pause")
    server.resume("*")
    eventually(lambda: works.ask() == f"{states} pause run")
    assert obeys.ask() == "Stopped"
