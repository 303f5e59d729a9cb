"""A real server on a database that is thrown away, and processes that end with the command that started them."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import django
import httpx

from fleetcontrol.cli import Failure

HOST = "127.0.0.1"
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Processes:
    """Each is in a session of its own, so that Ctrl-C reaches only this process, which then ends them all."""

    def __init__(self) -> None:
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

    def start(self, command: list[str], env: Mapping[str, str], **streams: Any) -> subprocess.Popen[str]:
        process = subprocess.Popen(command, env=env, text=True, start_new_session=True, **streams)
        self._started.append(process)
        return process

    def start_own(
        self, arguments: list[str], settings: dict[str, str], stdout: int, stderr: int | None = None
    ) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "fleetcontrol.demo.child", *arguments]
        return self.start(command, os.environ | settings, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr)

    def start_server(self, port: int) -> subprocess.Popen[str]:
        return self.start_own(["serve", "--port", str(port)], {}, subprocess.DEVNULL)


def end_on_signals() -> None:
    for ending in _ENDINGS:
        signal.signal(ending, _interrupt_once)


def isolate(folder: str, url: str) -> None:
    """The shell may be set up for a real installation, which this must never touch."""
    for name in list(os.environ):
        if name.startswith("FLEETCONTROL_") or name in ("DATABASE_URL", "REDIS_URL"):
            del os.environ[name]
    os.environ |= {"FLEETCONTROL_DATA_DIR": folder, "FLEETCONTROL_SERVED_AT": url}
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetcontrol.settings"
    django.setup()


def wait_for(server: subprocess.Popen[str], condition: Callable[[], bool]) -> None:
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.25)
    raise Failure("The server ended.")


def free_port(wanted: int | None) -> int:
    for candidate in [wanted] if wanted is not None else [8000, 0]:
        with suppress(OSError), socket.create_server((HOST, candidate)) as probe:
            return int(probe.getsockname()[1])
    raise Failure(f"Cannot listen on port {wanted}. Try another --port.")


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C must not cut the cleaning up short."""
    for ending in _ENDINGS:
        signal.signal(ending, signal.SIG_IGN)
    raise KeyboardInterrupt
