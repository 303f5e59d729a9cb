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


def overhead(options):
    with default_server() as server:
        token = server.join_token(server.scope())
        with Guard(url=server.url, token=token, worker_id="bench", state_dir=server.folder / "state") as guard:
            guard.wait_until_running(timeout=30)
            names = {"guard": guard, "lock": threading.Lock()}
            lock, check, action = (
                median(timeit.repeat(statement, globals=names, number=_CALLS, repeat=options.rounds)) / _CALLS
                for statement in (
                    "with lock: pass",
                    "guard.check('send')",
                    "with guard.action('send', 'a reply'): pass",
                )
            )
    yield at_most("guard.check, over `with lock`", check / lock, 10, f"{check * 1e6:.2f} µs")
    yield at_most("guard.action, over `with lock`", action / lock, 50, f"{action * 1e6:.2f} µs")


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
