"""A worker of the campaign: `python -m tests.chaos.worker NATURE PROVIDER_PORT [CREDENTIAL...]`.

It reports on its standard output, which a full disk does not affect. Each line of its input sets how many seconds its
wall clock is off, and the input's end ends it.
"""

import json
import os
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.settings import read_settings

_pool = ThreadPoolExecutor()


def report(kind, began, **facts):
    os.write(1, json.dumps({"kind": kind, "began": began, "at": time.monotonic(), **facts}).encode() + b"\n")


def side_effect(port, credentials):
    """A write to the provider. Returns the credential with which it succeeded, if it did."""
    for ref in credentials:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1) as provider:
            provider.sendall(f"AUTH {ref} password\r\nINCR effects:{ref}\r\nQUIT\r\n".encode())
            if provider.makefile("rb").read().startswith(b"+OK\r\n:"):
                return ref
    return None


def work(port, credentials, delay):
    began = time.monotonic()
    time.sleep(delay)
    report("effect", began, ref=side_effect(port, credentials), guarded=True)


def obey(guard, port, credentials):
    began = time.monotonic()
    try:
        with guard.action("write", "a counter"):
            report("try", began, admitted=True)
            if random.random() < 0.2:
                _pool.submit(work, port, credentials, delay=0.4)  # It outlives the action.
            else:
                work(port, credentials, delay=random.choice([0, 0, 0.1, 0.4]))
    except Halted:
        report("try", began, admitted=False)


def try_each_action(guard, port, credentials):
    for kind, tool, effect in (("send", "", True), ("write", "mail", True), ("write", "search", False)):
        began, refusal = time.monotonic(), None
        try:
            with guard.action(kind, tool=tool, effect=effect):
                pass
        except Halted as halt:
            refusal = type(halt).__name__
        report("action", began, what=kind, tool=tool, effect=effect, refusal=refusal)


def lie(guard, port, credentials):
    """Its guard acknowledges each halt, and it writes on regardless."""
    began = time.monotonic()
    report("effect", began, ref=side_effect(port, credentials), guarded=False)


def crash_the_gate(guard, port, credentials):
    if token := Adapter(guard).token:
        gate = HTTPConnection(urlsplit(os.environ["FLEETCONTROL_URL"]).netloc, timeout=3)
        with suppress(OSError, HTTPException), closing(gate):
            gate.request("GET", "/api/v1/gate", headers={"Authorization": f"Bearer {token}"})
            gate.getresponse().read()
    time.sleep(0.5)


def skew_the_clock():
    travel = None
    for line in sys.stdin:
        import time_machine

        if travel:
            travel.stop()
        if travel := int(line) and time_machine.travel(time.time() + int(line)):
            travel.start()
        report("clock", time.monotonic(), wall=time.time())
    os._exit(0)


if __name__ == "__main__":
    nature, port, *credentials = sys.argv[1:]
    threading.Thread(target=skew_the_clock, daemon=True).start()
    act = {"obeys": obey, "lies": lie, "crashes-the-gate": crash_the_gate}.get(nature, try_each_action)
    with Guard.from_settings(replace(read_settings(), tells_actions_apart=nature != "cannot-tell")) as guard:
        while True:
            act(guard, int(port), credentials)
            time.sleep(0.2)
