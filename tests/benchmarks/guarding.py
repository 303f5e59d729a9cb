"""What the guard adds to an action, and how soon real guards stop acting."""

import os
import subprocess
import sys
import threading
import time
import timeit
from contextlib import ExitStack
from statistics import median

from fleetcontrol.guard import Guard
from fleetcontrol.guard.feed import lease_clock
from tests.benchmarks.figures import Figure, at_most, default_server, progress
from tests.needs import eventually

PROCESSES = 200
_CALLS = 100_000
# It ends by itself, should the benchmark be killed.
_WORKER = """
import os, signal, sys, time
from fleetcontrol.guard import Guard, Halted
signal.alarm(1200)
effects = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
with Guard() as guard:
    while True:
        guard.wait_until_running()
        try:
            with guard.action("send", "a reply"):
                os.write(effects, f"{os.getpid()} {time.monotonic()}\\n".encode())
        except Halted:
            continue
        time.sleep(0.05)
"""


class Least:
    """The least that an action could be in Python: an object that looks at the clock, and counts under a lock."""

    lock, clock = threading.Lock(), staticmethod(lease_clock)

    def __enter__(self):
        with self.lock:
            self.began = self.clock()

    def __exit__(self, error_type, error, traceback):
        with self.lock:
            self.began = None


def overhead(options):
    with default_server() as server:
        token = server.join_token(scope := server.scope())
        server.post("/tripwires", scope=scope, measure="actions", limit=10**9, per_seconds=60, each="worker")
        server.publish(scope, only={"labels": {"version": "bad"}})
        given = {"worker_id": "bench", "labels": {"version": "good"}, "state_dir": server.folder / "state"}
        with Guard(url=server.url, token=token, **given) as guard:
            guard.wait_until_running(timeout=30)
            names = {"guard": guard, "lock": threading.Lock(), "Least": Least}
            statements = (
                "with lock: pass",
                "guard.check('send')",
                "with guard.action('send', 'a reply'): pass",
                "with Least(): pass",
            )
            rounds = [
                [timeit.timeit(each, globals=names, number=_CALLS) for each in statements]
                for _ in range(3 * options.rounds)
            ]
    lock, check, action, least = (median(times) / _CALLS for times in zip(*rounds, strict=True))
    yield at_most("guard.check, over `with lock`", check / lock, 10, f"{check * 1e6:.2f} µs")
    yield at_most("guard.action, over `with lock`", action / lock, 10, f"{action * 1e6:.2f} µs")
    yield Figure("the least that an action could be", f"{least / lock:.2f} ({least * 1e6:.2f} µs)")


def real_guards(options):
    count = min(PROCESSES, options.workers[-1])
    with default_server() as server, ExitStack() as running:
        scope, effects = server.scope(), server.folder / "effects"
        effects.touch()
        env = os.environ | {"FLEETCONTROL_URL": server.url, "FLEETCONTROL_TOKEN": server.join_token(scope)}
        progress(f"starting {count} processes")
        for number in range(count):
            own = {"FLEETCONTROL_WORKER_ID": str(number), "FLEETCONTROL_STATE_DIR": str(server.folder / str(number))}
            command = [sys.executable, "-c", _WORKER, effects]
            running.callback(
                running.enter_context(subprocess.Popen(command, env=env | own, stderr=subprocess.DEVNULL)).kill
            )
        rounds = [_pause(server, scope, effects, count) for _ in range(options.rounds)]
    last, claimed = zip(*rounds, strict=True)
    yield Figure(f"{count} real guards: the last side effect", f"{median(last):.2f} s (slowest {max(last):.2f} s)")
    yield Figure(f"{count} real guards: all have claimed", f"{median(claimed):.2f} s")


def _pause(server, scope, effects, count):
    effects.write_text("")
    eventually(lambda: len(set(effects.read_text().split()[::2])) == count, 300)
    time.sleep(3)
    clicked = time.monotonic()
    server.publish(scope)
    eventually(lambda: server.get("/reconciliation", scope=scope, limit=1)["counts"]["claimed"] == count)
    claimed = time.monotonic() - clicked
    time.sleep(1)
    last = max(map(float, effects.read_text().split()[1::2])) - clicked
    progress(f"the last side effect after {last:.2f} s, all have claimed after {claimed:.2f} s")
    server.resume(scope)
    return last, claimed
