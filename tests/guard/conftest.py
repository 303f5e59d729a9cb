import os
import signal

import pytest

from fleetcontrol.guard import Guard
from fleetcontrol.guard.feed import lease_clock
from tests.guard.programs import OBEDIENT, Program
from tests.guard.scripted_server import JOIN_TOKEN, ScriptedServer
from tests.needs import eventually


@pytest.fixture(autouse=True)
def clean_process(monkeypatch):
    for name in ("URL", "TOKEN", "WORKER_ID", "STATE_DIR", "SCOPE", "PARENT_EPOCH", "LABELS", "OUT_OF_CONTACT"):
        if f"FLEETCONTROL_{name}" in os.environ:
            monkeypatch.delenv(f"FLEETCONTROL_{name}")
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def feed():
    server = ScriptedServer()
    yield server
    server.close()


@pytest.fixture
def connect(feed):
    """Start a guard of the scripted server, and by default wait for its first answer."""
    guards = []

    def connect(heard=True, **settings):
        guards.append(guard := Guard(**{"url": feed.url, "token": JOIN_TOKEN, "worker_id": "w", **settings}))
        if heard:
            eventually(lambda: guard.state != "out_of_contact")
        return guard

    yield connect
    for guard in guards:
        guard.close()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("fleetcontrol.guard.admission.FIRST_ANSWER_SECONDS", 0.01)


@pytest.fixture
def clock(monkeypatch):
    """The clock of the lease, which stands still until a test moves `now`."""

    class Clock:
        now = float(int(lease_clock()))

    monkeypatch.setattr("fleetcontrol.guard._guard.lease_clock", lambda: Clock.now)
    return Clock


@pytest.fixture
def spawn(tmp_path):
    programs = []

    def spawn(url, token, source=OBEDIENT, **settings):
        env = {
            f"FLEETCONTROL_{name.upper()}": value for name, value in {"url": url, "token": token, **settings}.items()
        }
        programs.append(Program(tmp_path / f"worker{len(programs)}.py", source, env))
        return programs[-1]

    yield spawn
    for program in programs:
        program.kill()
