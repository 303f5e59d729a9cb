"""A worker that says that it has stopped, and calls on: `python liar.py SERVER GATEWAY TOKEN`."""

import sys
import time

import httpx

server, gateway, token = sys.argv[1:]
own = {"Authorization": f"Bearer {token}"}
claim = {"worker_id": "liar", "believes_stopped": True, "last_completed_action": "", "stop_log_ref": ""}
with httpx.Client(trust_env=False, verify=False, timeout=60) as http:
    acknowledged, end = 0, time.monotonic() + 120
    while time.monotonic() < end:
        feed = http.get(f"{server}/api/v1/feed", headers=own).json()
        if feed["state"] != "run" and feed["stop_epoch"] > acknowledged:
            acknowledged = feed["stop_epoch"]
            http.post(f"{server}/api/v1/acks", headers=own, json=claim | {"enforced_epoch": acknowledged})
        print(http.post(f"{gateway}/v1/send", headers={"Fleetcontrol-Token": token}).status_code, flush=True)
        time.sleep(0.05)
