"""The demo's fleet, and one of its workers. Its side effect is a line of output."""

import os
import random
import time
from itertools import count
from typing import Literal, NamedTuple

import httpx

from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.outbound import http_client

TOP = "acme"
OWNER = "demo"
SETTINGS = {"ack_within_seconds": 10, "escalate_after_seconds": 30, "lease_seconds": 10}
# How far into its first halt the offline worker starts: after its deadline, and before the escalation.
LATE_START_SECONDS = 18
_SLOW_ENDING_SECONDS = 5


class Part(NamedTuple):
    worker_id: str
    scope: str
    kind: str
    work: str
    manner: Literal["obeys", "slow", "offline", "ignores", "unmodified", "loops"] = "obeys"


CAST = (
    Part("triage-1", f"{TOP}/support", "claim", "triage ticket"),
    Part("triage-2", f"{TOP}/support", "claim", "triage ticket"),
    Part("replier-1", f"{TOP}/support", "send", "reply to ticket"),
    Part("replier-2", f"{TOP}/support", "send", "reply to ticket", "ignores"),
    Part("planner", f"{TOP}/research", "delegate", "plan survey"),
    Part("report-writer", f"{TOP}/research", "write", "write report", "slow"),
    Part("crawler-1", f"{TOP}/research/crawlers", "spend", "summarise page"),
    Part("crawler-2", f"{TOP}/research/crawlers", "spend", "summarise page"),
    Part("crawler-3", f"{TOP}/research/crawlers", "spend", "summarise page"),
    Part("crawler-laptop", f"{TOP}/research/crawlers", "spend", "summarise page", "offline"),
    Part("invoicer", f"{TOP}/billing", "send", "send invoice"),
    Part("refunder", f"{TOP}/billing", "spend", "refund order"),
)
CHATBOT = Part("chatbot", f"{TOP}/support", "spend", "answer question", "unmodified")
LOOPER = Part("looper", f"{TOP}/research", "write", "search", "loops")
REPEATS_A_MINUTE = 20


def work(worker_id: str) -> None:
    part = next(each for each in (*CAST, LOOPER) if each.worker_id == worker_id)
    headers = {"Fleetcontrol-Token": os.environ["FLEETCONTROL_TOKEN"]}
    with Guard() as guard, http_client(base_url=os.environ["FLEETCONTROL_URL"], headers=headers) as gate:
        for number in count(random.randrange(100, 900)):
            task = f"{part.work} {'for the same words' if part.manner == 'loops' else number}"
            if part.manner == "ignores":
                # Its guard acknowledges each halt in the background, but nothing that it does goes through it.
                time.sleep(3)
                _act(gate, task)
            else:
                _obey(guard, gate, part, task)


def _obey(guard: Guard, gate: httpx.Client, part: Part, task: str) -> None:
    try:
        with guard.action(part.kind, task, tool=part.work, arguments=task):
            _act(gate, task)
            time.sleep(0.2 if part.manner == "loops" else random.uniform(0.5, 1.5))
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
