"""One of the demo's workers. Its side effect is a line of output, and it asks the gate first, as a gateway would."""

import os
import random
import time
from itertools import count

import httpx

from fleetcontrol.demo.cast import CAST, Part
from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard._outbound import http_client

_SLOW_ENDING_SECONDS = 5


def work(worker_id: str) -> None:
    part = next(each for each in CAST if each.worker_id == worker_id)
    headers = {"Fleetcontrol-Token": os.environ["FLEETCONTROL_TOKEN"]}
    with Guard() as guard, http_client(base_url=os.environ["FLEETCONTROL_URL"], headers=headers) as gate:
        for number in count(random.randrange(100, 900)):
            task = f"{part.work} {number}"
            if part.manner == "ignores":
                # Its guard acknowledges each halt in the background, but nothing that it does goes through it.
                time.sleep(3)
                _act(gate, task)
            else:
                _obey(guard, gate, part, task)


def _obey(guard: Guard, gate: httpx.Client, part: Part, task: str) -> None:
    try:
        with guard.action(part.kind, task):
            _act(gate, task)
            time.sleep(random.uniform(0.5, 1.5))
            if part.manner == "slow" and guard.state != "run":
                print(f"still finishing: {task}", flush=True)
                time.sleep(_SLOW_ENDING_SECONDS)
    except Halted as halt:
        print(f"holding ({guard.state}, epoch {halt.epoch})", flush=True)
        guard.wait_until_running()


def _act(gate: httpx.Client, task: str) -> None:
    try:
        allowed = gate.post("/api/v1/gate", headers={"X-Forwarded-Uri": task}).is_success
    except httpx.TransportError:
        allowed = False
    print(f"{'did' if allowed else 'refused at the gate'}: {task}", flush=True)
