"""The connection from a call of the hook to the run's worker, which the first call starts."""

import fcntl
import hashlib
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path
from typing import Any

import psutil

from fleetcontrol.guard.settings import read_settings


class WorkerClient:
    def __init__(self) -> None:
        if not (pid := os.environ.get("CLAUDE_PID", "")).isdecimal():
            raise ValueError("CLAUDE_PID is not set. Run this as a hook of a recent Claude Code")
        self._claude = psutil.Process(int(pid))
        # Containers may share a temporary folder, and their process ids repeat.
        fleet = repr([socket.gethostname(), astuple(read_settings(state_dir=""))])
        self._address = f"claude-{pid}-{hashlib.sha256(fleet.encode()).hexdigest()[:16]}"
        os.chdir(_private_folder())  # A socket's address is too short for many a temporary folder's path.

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        with self._connect() as connection, connection.makefile("rw") as stream:
            print(json.dumps(request), file=stream, flush=True)
            return dict(json.loads(stream.readline()))

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(self._address):
            with Path("lock").open("w") as lock:  # Tools that are called together must not start a worker each.
                fcntl.flock(lock, fcntl.LOCK_EX)
                connection = socket.socket(socket.AF_UNIX)
                try:
                    connection.connect(self._address)
                except (FileNotFoundError, ConnectionRefusedError):
                    self._start_worker()
                    connection = socket.socket(socket.AF_UNIX)
                    connection.connect(self._address)
        return connection

    def _start_worker(self) -> None:
        Path(self._address).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(128)
            subprocess.run(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(self._claude.pid)],
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=True,
            )


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"fleetcontrol-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is open to other users. Remove it, or set TMPDIR")
    return folder
