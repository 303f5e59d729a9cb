"""Real processes end in every way, and what the server lists is compared with what really happened."""

import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count

import psutil
import pytest

from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.integrations.jobs import JobGuard
from tests.needs import eventually

PARENT = """
CHILD = '''
import subprocess, sys, time
from fleetcontrol.guard import Guard
Guard().wait_until_running()
print(subprocess.Popen(["sleep", "100"]).pid if sys.argv[1] == "leaves one" else 0, flush=True)
time.sleep(100)
'''
guard = Guard()
for name in "reaped", "leaves one":
    child = subprocess.Popen([sys.executable, "-c", CHILD, name], env=guard.child_env(name), stdout=subprocess.PIPE)
    left = int(child.stdout.readline())
    child.kill()
    child.wait()
if not (forked := os.fork()):
    attempt(guard)
    os.kill(os.getpid(), signal.SIGKILL)
os.waitpid(forked, 0)
subprocess.run(["false"], env=(env := guard.child_env("never started")))
say(guard.child_ended(env, "Exit status 1."), left)
sys.stdin.read()
"""


@pytest.fixture
def scope(shared_server):
    return shared_server.scope()


def rows(server, scope):
    return sorted((each["worker_id"], each["verdict"]) for each in server.reconciliation(scope)["results"])


def test_only_the_workers_that_nobody_saw_end_are_unaccounted_for(shared_server, scope, spawn):
    def start(name, *source):
        return spawn(shared_server.url, token, *source, worker_id=name)

    token = shared_server.join_token(scope)
    parent = start("parent", PARENT)
    first = {name: start(name) for name in ("crashes", "is cut off", "is redeployed", "dies unseen")}
    assert {program.ask() for program in first.values()} == {"acted"}
    for name, number in ("crashes", 9), ("dies unseen", 9), ("is redeployed", 15), ("is cut off", signal.SIGSTOP):
        first[name].process.send_signal(number)
        number == signal.SIGSTOP or first[name].process.wait()
    assert {program.ask() for program in [start(name) for name in ("crashes", "is cut off")]} == {"acted"}
    heard, orphan = parent.read().split()
    shared_server.publish(scope)
    expected = [
        ("crashes", "claimed"),
        ("dies unseen", "waiting"),
        ("is cut off", "claimed"),
        ("is cut off", "waiting"),
        ("leaves one", "waiting"),
        ("parent", "claimed"),
    ]
    try:
        # A child that is seen to end only after the pause stays on the roster until the resume.
        eventually(lambda: [each for each in rows(shared_server, scope) if each[1] != "ended"] == expected)
    finally:
        psutil.Process(int(orphan)).kill()
    eventually(lambda: ("leaves one", "ended") in rows(shared_server, scope))
    listed = {each["worker_id"] for each in shared_server.get("/interruptions", scope=scope)["results"]}
    assert (heard, listed) == ("True", {"crashes", "reaped", "leaves one", "parent"})


def test_a_worker_that_a_witness_was_wrong_about_is_back_at_once(shared_server, scope):
    with Guard(shared_server.url, shared_server.join_token(scope), worker_id="alive") as guard:
        guard.wait_until_running()
        path, observer = (
            f"/workers/{Adapter(guard).row.id}",
            shared_server.post("/tokens", kind="observer", scope=scope),
        )
        shared_server.post(f"{path}/ended", observer["token"], reason="a mistake")
        shared_server.publish(scope)
        eventually(lambda: shared_server.get(path)["verdict"] == "claimed")
        assert shared_server.get(path)["witness_wrong_at"]


def test_run_is_witness_of_the_program_that_a_stop_ends_and_skipped_runs_are_listed(shared_server, scope, monkeypatch):
    for name, value in {"URL": shared_server.url, "TOKEN": shared_server.join_token(scope), "WORKER_ID": "job"}.items():
        monkeypatch.setenv(f"FLEETCONTROL_{name}", value)
    run = [sys.executable, "-m", "fleetcontrol", "run", "--no-wait", "--"]
    with subprocess.Popen([*run, "sh", "-c", "echo; sleep 100"], stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        shared_server.publish(scope, "stop")
    assert rows(shared_server, scope) == [("job", "ended")]
    assert subprocess.run([*run, "true"]).returncode == 75
    with pytest.raises(Halted), JobGuard(worker_id="nightly"):
        pass
    listed = [(each["action"], each["effect"]) for each in shared_server.get("/interruptions", scope=scope)["results"]]
    assert listed == [("write: sh", "unknown"), ("claim: a run of nightly", "none"), ("claim: a run of true", "none")]


class Busy:
    """Does pieces of work in each way that there is, and logs each side effect under the name of its piece."""

    def __init__(self, guard, log):
        self.guard, self.log, self.numbers = guard, log, count()
        self.closing, self.stopped = threading.Event(), threading.Event()
        guard.on_stop(self.stopped.set)

    def work(self, seed):
        chance = random.Random(seed)
        while not self.closing.is_set():
            self.guard.wait_until_running(0.05)
            with suppress(Halted, ConnectionError):
                chance.choice([self.action, self.task, self.checks, self.call])(f"piece {next(self.numbers)}.", chance)

    def effect(self, name, chance):
        """A stop may cut it off before it has happened, or after."""
        for step in "before", "after":
            if self.stopped.wait(chance.uniform(0, 0.03)) and chance.random() < 0.4:
                raise ConnectionError
            if step == "before":
                with self.log.open("a") as log:
                    log.write(f"{name}\n")

    def action(self, name, chance):
        time.sleep(chance.uniform(0, 0.03))
        with self.guard.action("send", name):
            self.effect(name, chance)

    def task(self, name, chance):
        self.guard.task(name).run(lambda _: [self.action(name, chance) for _ in range(2)])

    def checks(self, name, chance):
        self.guard.task(name).run(lambda _: [(self.guard.check("send"), self.effect(name, chance)) for _ in range(2)])

    def call(self, name, chance):
        Adapter(self.guard).tool(name).result(lambda: self.effect(name, chance))


def test_no_interruption_is_listed_as_not_having_happened_when_it_did(shared_server, scope, tmp_path):
    with Guard(shared_server.url, shared_server.join_token(scope)) as guard:
        busy = Busy(guard, tmp_path / "effects")
        threads = [threading.Thread(target=busy.work, args=[seed]) for seed in range(24)]
        guard.wait_until_running()
        for thread in threads:
            thread.start()
        for _ in range(3):
            time.sleep(0.15)
            shared_server.publish(scope, "stop")
            eventually(lambda: set(shared_server.verdicts(scope).values()) == {"claimed"})
            busy.stopped.clear()
            shared_server.resume(scope)
            guard.wait_until_running()
        busy.closing.set()
        for thread in threads:
            thread.join()
    happened, listed = set(busy.log.read_text().splitlines()), {"none": set(), "done": set(), "unknown": set()}
    for each in shared_server.get("/interruptions", scope=scope, limit=1000)["results"]:
        listed[each["effect"]].add(each["task"] or each["action"].partition(": ")[2])
    assert all(listed.values())
    assert not listed["none"] & happened
    assert listed["done"] <= happened
