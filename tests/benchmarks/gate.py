"""The gate's requests per second, and those of a bare handler, by wrk."""

import re
import socket
import subprocess
import sys
from pathlib import Path
from statistics import median

from tests.benchmarks.figures import Figure, default_server, progress
from tests.needs import program
from tests.services.service import Service

SECONDS = 3


class Bare(Service):
    def command(self):
        return ["env", f"--chdir={Path(__file__).parents[2]}", sys.executable, "-m", "tests.benchmarks.bare", self.port]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def gate(options):
    with default_server() as server, Bare() as bare:
        token, rounds = server.enrol(server.scope())["token"], []
        for number in range(1, options.rounds + 1):
            rounds.append([_rate(each.port, token) for each in (server, bare)])
            progress("round {}: the gate {:,.0f} a second, a bare handler {:,.0f}".format(number, *rounds[-1]))
    ours, most = map(median, zip(*rounds, strict=True))
    value = f"{ours / most:.2f} ({ours:,.0f} and {most:,.0f} a second)"
    yield Figure("the gate's rate, over a bare handler's", value, "at least 0.5", ours >= most / 2)


def _rate(port, token):
    load = ["--threads=1", "--connections=64", f"--duration={SECONDS}s", f"--header=Fleetcontrol-Token: {token}"]
    command = [program("wrk"), *load, f"http://127.0.0.1:{port}/api/v1/gate"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec: +([\d.]+)", report)[1])
