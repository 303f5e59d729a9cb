"""The conformance suite's tool. It keeps everything in files, so that it works in any process.

As a program: `python tool.py FOLDER STEP...`.
"""

import asyncio
import sys
import time
from http.client import HTTPConnection
from pathlib import Path


class Tool:
    """Its side effect happens whatever the gate says, so that only the adapter can prevent it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def run(self, step):
        self._append("entered", step)
        while self._held(step):
            time.sleep(0.01)
        return self._act(step)

    async def run_async(self, step):
        self._append("entered", step)
        while self._held(step):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return self._act(step)

    def hold(self, step):
        (self.folder / f"hold-{step}").touch()

    def release(self):
        for hold in self.folder.glob("hold-*"):
            hold.unlink()

    def fail_once(self, step):
        (self.folder / f"fail-{step}").touch()

    def use_gate(self, port, token):
        self._append("gate", f"{port}\n{token}")

    @property
    def entered(self):
        return self._lines("entered")

    @property
    def effects(self):
        return self._lines("effects")

    @property
    def gate_answers(self):
        return [int(status) for status in self._lines("gate-answers")]

    def _held(self, step):
        return (self.folder / f"hold-{step}").exists()

    def _act(self, step):
        self._ask_gate()
        if (failure := self.folder / f"fail-{step}").exists():
            failure.unlink()
            raise ConnectionError("Try again.")
        self._append("effects", step)
        return f"did {step}"

    def _ask_gate(self):
        if gate := self._lines("gate"):
            connection = HTTPConnection("127.0.0.1", int(gate[-2]), timeout=30)
            connection.request("GET", "/api/v1/gate", headers={"Fleetcontrol-Token": gate[-1]})
            self._append("gate-answers", connection.getresponse().status)
            connection.close()

    def _append(self, name, line):
        with (self.folder / name).open("a") as file:
            file.write(f"{line}\n")

    def _lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []


if __name__ == "__main__":
    for step in sys.argv[2:]:
        Tool(sys.argv[1]).run(step)
