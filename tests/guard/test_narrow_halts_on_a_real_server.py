"""Real processes under the real server's narrow halts."""

import os
import subprocess
import sys
import tarfile
from contextlib import ExitStack

from tests.guard.programs import ROOT
from tests.needs import eventually

# The documented loop. Each refusal and each side effect is a line in the file named by OUT.
STEADY = """
with Guard() as guard, open(os.environ["OUT"], "a", buffering=1) as out:
    while True:
        try:
            with guard.action("send", "a reply"):
                print("sent", file=out)
        except Halted:
            print("refused", file=out)
            guard.wait_until_running()
        time.sleep(0.02)
"""
# Its guard only enrols, so nothing but `run` can stop it.
UNGUARDED = """
import sys, time
from fleetcontrol.guard import Guard
inner = Guard(worker_id="inner")
while True:
    with open(sys.argv[1], "a") as out:
        print("sent", file=out)
    time.sleep(0.02)
"""


def lines(path):
    return path.read_text().split() if path.exists() else []


def goes_on(path):
    before = lines(path).count("sent")
    eventually(lambda: lines(path).count("sent") > before + 10, timeout=60)


def test_of_two_versions_the_paused_one_ends_its_effects_and_the_other_has_no_gap(shared_server, spawn, tmp_path):
    server, scope, only = shared_server, shared_server.scope(), {"labels": {"version": "1.4.2"}}
    token, good, bad, late = server.join_token(scope), tmp_path / "good", tmp_path / "bad", tmp_path / "late"

    def start(out, version):
        source = f"os.environ['OUT'] = {str(out)!r}{STEADY}"
        return spawn(server.url, token, source, worker_id=out.name, labels=f"Version={version}", state_dir=f"{out}.d")

    start(good, "1.4.1")
    paused = start(bad, "1.4.2")
    goes_on(good), goes_on(bad)
    record = server.publish(scope, only=only)
    start(late, "1.4.2")
    eventually(lambda: server.verdicts(scope) == {"good": "running", "bad": "claimed", "late": "claimed"}, timeout=60)
    sent = lines(bad).count("sent")
    goes_on(good)
    assert (lines(bad).count("sent"), lines(late).count("sent")) == (sent, 0)

    # The fixed version takes up the same row and folder, with no new epoch to say that it may run.
    paused.kill()
    start(bad, "1.4.3")
    goes_on(bad)
    rows = server.reconciliation(scope)["results"]
    assert sorted((row["worker_id"], row["verdict"]) for row in rows)[:2] == [("bad", "running"), ("good", "running")]
    assert lines(bad).count("refused") == 1

    server.publish(scope, "run", only=only, seen_epoch=record["stop_epoch"])
    goes_on(late)
    assert "refused" not in lines(good)


def test_plain_workers_fail_safe(shared_server, spawn, tmp_path, monkeypatch):
    """The guard of release 0.1.0, a program under `run` with a guard inside it, and the gate."""
    server, scope, only = shared_server, shared_server.scope(), {"labels": {"team": "a"}, "tools": ["mail"]}
    with tarfile.open(ROOT / "tests/released-0.1.0-source.tar.xz") as source:
        source.extractall(tmp_path / "source", filter="data")
    token, old, ran = server.join_token(scope, labels={"team": "a"}), tmp_path / "old", tmp_path / "ran"
    gated = server.post("/workers", token, worker_id="gated")["token"]

    def start(release=ROOT):
        monkeypatch.setattr("tests.guard.programs.ROOT", release)
        program = f"os.environ['OUT'] = {str(old)!r}; say(sys.modules['fleetcontrol'])"
        return spawn(server.url, token, program + STEADY, worker_id="old", state_dir=tmp_path / "state")

    released = start(tmp_path / "source")
    assert str(tmp_path / "source") in released.read()
    settings = {"URL": server.url, "TOKEN": server.join_token(scope), "WORKER_ID": "run", "LABELS": "team=a"}
    env = os.environ | {f"FLEETCONTROL_{name}": value for name, value in settings.items()}
    with ExitStack() as running:
        command = [sys.executable, "-m", "fleetcontrol", "run", "--", sys.executable, "-c", UNGUARDED, ran]
        running.callback(running.enter_context(subprocess.Popen(command, env=env)).kill)
        goes_on(old), goes_on(ran)
        eventually(lambda: "inner" in server.verdicts(scope))
        assert server.call("GET", "/gate", gated).status_code == 200

        record = server.publish(scope, only=only)
        stopped = {"old": "claimed", "run": "claimed", "inner": "claimed", "gated": "waiting"}
        eventually(lambda: server.verdicts(scope) == stopped)
        before = lines(old).count("sent"), len(lines(ran))
        assert server.call("GET", "/gate", gated).status_code == 403
        assert server.get("/feed", gated)["state"] == "pause"
        eventually(lambda: "refused" in lines(old))
        assert server.verdicts(scope) == stopped
        assert (lines(old).count("sent"), len(lines(ran))) == before
        labels = {row["worker_id"]: row["labels"] for row in server.reconciliation(scope)["results"]}
        assert labels["inner"] == {"team": "a"}

        server.publish(scope, "run", only=only, seen_epoch=record["stop_epoch"])
        goes_on(old), goes_on(ran)
        eventually(lambda: server.call("GET", "/gate", gated).status_code == 200)

    # An upgrade in such a pause keeps its row, and holds that tool alone.
    server.publish(scope, only=only)
    eventually(lambda: server.verdicts(scope)["old"] == "claimed")
    released.kill()
    start()
    goes_on(old)
    assert [row["worker_id"] for row in server.reconciliation(scope)["results"]].count("old") == 1
