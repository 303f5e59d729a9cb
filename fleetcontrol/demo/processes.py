"""The demo's processes, and what its workers last said."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Self

from fleetcontrol.demo.cast import Part


class Processes:
    """Each is in a session of its own, so that Ctrl-C reaches only the demo, which then ends them all."""

    def __init__(self, on_line: Callable[[Part, str], None]) -> None:
        self._on_line = on_line
        self._started: list[subprocess.Popen[str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Nothing here is worth a graceful end: the database is about to be deleted.
        for process in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._started:
            process.wait()

    def start_server(self, port: int) -> subprocess.Popen[str]:
        return self._start(["serve", "--port", str(port)], {}, subprocess.DEVNULL)

    def start_worker(self, part: Part, url: str, token: str) -> None:
        settings = {"FLEETCONTROL_URL": url, "FLEETCONTROL_TOKEN": token, "FLEETCONTROL_WORKER_ID": part.worker_id}
        output = self._start(["worker", part.worker_id], settings, subprocess.PIPE).stdout
        threading.Thread(target=self._relay, args=(part, output), daemon=True).start()

    def _start(self, arguments: list[str], settings: dict[str, str], stdout: int) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [sys.executable, "-m", "fleetcontrol.demo.child", *arguments],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=stdout,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def _relay(self, part: Part, output: IO[str]) -> None:
        for line in output:
            self._on_line(part, line.strip())
