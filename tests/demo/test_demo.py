import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil

from tests.needs import eventually, free_port, has_ended


@contextmanager
def demo(tmp_path):
    """The demo, in a shell that is set up for a real installation. Afterwards none of its processes may be left."""
    output, port = tmp_path / "output", free_port()
    env = os.environ | {"TMPDIR": str(tmp_path), "DATABASE_URL": "postgresql://127.0.0.1:1/real"}
    with output.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "fleetcontrol", "demo", "--port", str(port)],
            env=env,
            stdin=subprocess.PIPE,
            stdout=log,
        )
    try:
        process.said = output.read_text
        eventually(lambda: len(set(re.findall(r"(\S+) +did:", process.said()))) == 12, timeout=120)
        family = psutil.Process(process.pid).children(recursive=True)
        yield process
        process.wait(30)
        eventually(lambda: has_ended(*family))
    finally:
        process.kill()
        process.stdin.close()


def test_pausing_the_demo_shows_each_kind_of_worker_and_ctrl_c_leaves_nothing(tmp_path):
    with demo(tmp_path) as process, httpx.Client(trust_env=False, timeout=30) as http:
        url, token = re.search(r"URL=(\S+) FLEETCONTROL_TOKEN=(\S+)", process.said()).groups()
        http.headers["Authorization"] = f"Bearer {token}"
        assert (
            "Pause everything"
            in http.get(re.search(r"http\S+/welcome/\S+", process.said())[0], follow_redirects=True).text
        )
        seen = {}

        def verdicts():
            rows = http.get(f"{url}/api/v1/reconciliation?scope=acme").json()["results"]
            for row in rows:
                seen.setdefault(row["worker_id"], set()).add(row["verdict"])
            return {row["worker_id"]: row["verdict"] for row in rows if row["verdict"] != "claimed"}

        http.post(
            f"{url}/api/v1/epochs", json={"scope": "acme", "state": "pause", "reason": "a test"}
        ).raise_for_status()
        eventually(lambda: verdicts() == {"replier-2": "fenced", "chatbot": "held"}, timeout=90)
        assert ("draining" in seen["report-writer"], "overdue" in seen["crawler-laptop"]) == (True, True)
        assert not re.search(r"crawler-laptop +did", process.said())
        answered = process.said().count("did: answer")
        contradicted = [
            e
            for e in http.get(f"{url}/api/v1/audit?limit=1000").json()["results"]
            if e["action"] == "worker.contradicted"
        ]
        assert [entry["details"]["worker_id"] for entry in contradicted] == ["replier-2"]

        http.post(f"{url}/api/v1/epochs", json={"scope": "acme", "state": "run", "reason": "over", "seen_epoch": 1})
        eventually(lambda: re.search(r"crawler-laptop +did", process.said()))
        eventually(lambda: process.said().count("did: answer") > answered)
        assert "refused at the gateway" not in process.said()

        os.write(process.stdin.fileno(), b"\n")
        eventually(lambda: re.search(r"looper +holding", process.said()))
        assert process.said().count("did: search for the same words") > 20
        [trip] = http.get(f"{url}/api/v1/epochs?after=2").json()["results"]
        assert (trip["only"], "The tool is search." in trip["reason"]) == ({"workers": ["looper"]}, True)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, [each.name for each in tmp_path.iterdir()]) == (0, ["output"])


def test_killing_the_demo_leaves_no_process_either(tmp_path):
    with demo(tmp_path) as process:
        process.kill()
    assert process.returncode == -signal.SIGKILL
