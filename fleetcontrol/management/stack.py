"""The whole stack on one machine: PostgreSQL, Redis, `serve`, and Celery's worker and beat."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
from django.core.management import CommandError

Process = subprocess.Popen[bytes]
_PATIENCE_SECONDS = 60


class Stack:
    """Everything listens on loopback, and keeps its files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._processes = folder, dict[str, Process]()
        self._postgres_port, self._redis_port = _free_ports(2)
        # PostgreSQL refuses to run as root.
        self._unprivileged: dict[str, Any] = {"user": "nobody"} if os.geteuid() == 0 else {}
        password = self._password()
        self.env = {
            "FLEETCONTROL_DATA_DIR": str(folder / "data"),
            "DATABASE_URL": f"postgresql://fleetcontrol:{password}@127.0.0.1:{self._postgres_port}/postgres",
            "REDIS_URL": f"redis://:{password}@127.0.0.1:{self._redis_port}/0",
        }
        self._private("redis.conf", f"bind 127.0.0.1\nport {self._redis_port}\nrequirepass {password}\nsave ''\n")

    def run(self, *serve_arguments: str) -> None:
        """Until it is interrupted, or one of the processes ends."""
        postgres, redis = _program("postgres"), _program("redis-server")
        self._make_database()
        with ExitStack() as running:
            listen = ["-h", "127.0.0.1", "-p", str(self._postgres_port), "-k", "", "-N", "200"]
            running.enter_context(self._process("postgres", [postgres, "-D", "postgres/data", *listen]))
            running.enter_context(self._process("redis", [redis, "redis.conf"]))
            self._wait_for("SELECT 1")
            serve = [sys.executable, "-m", "fleetcontrol", "serve", *serve_arguments]
            running.enter_context(self._process("serve", serve))
            self._wait_for("SELECT 1 FROM fleetcontrol_uptime")
            for role in ("worker", "beat"):
                running.enter_context(self._process(role, [sys.executable, "-m", "celery", "-A", "fleetcontrol", role]))
            while True:
                self._check()
                time.sleep(0.5)

    def _password(self) -> str:
        if not (path := self._folder / "password").exists():
            self._private(path.name, secrets.token_hex(16))
        return path.read_text()

    def _private(self, name: str, text: str) -> None:
        (self._folder / name).touch(mode=0o600)
        (self._folder / name).write_text(text)

    def _make_database(self) -> None:
        home = self._folder / "postgres"
        if (home / "data").exists():
            return
        home.mkdir(mode=0o700, exist_ok=True)
        if self._unprivileged:
            self._folder.chmod(self._folder.stat().st_mode | 0o011)
            for path in (home, self._folder / "password"):
                shutil.chown(path, "nobody")
        options = ["--encoding=UTF8", "--locale=C", "--username=fleetcontrol", "--auth=scram-sha-256"]
        command = [_program("initdb"), *options, "--pwfile=../password", "data"]
        made = subprocess.run(command, cwd=home, capture_output=True, text=True, **self._unprivileged)
        if made.returncode:
            raise CommandError(f"Cannot make a database in {home}: {made.stderr.strip()}")

    @contextmanager
    def _process(self, name: str, command: list[str]) -> Iterator[None]:
        """In a session of its own, so that Ctrl-C ends them one by one, the database last."""
        with (self._folder / f"{name}.log").open("a") as log:
            options = {} if name == "serve" else {"stdout": log, "stderr": log}
            options |= self._unprivileged if name == "postgres" else {}
            process = self._processes[name] = subprocess.Popen(  # type: ignore[call-overload]
                command, cwd=self._folder, env=os.environ | self.env, start_new_session=True, **options
            )
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT if name == "postgres" else signal.SIGTERM)
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()

    def _wait_for(self, query: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            self._check()
            with suppress(psycopg.Error), psycopg.connect(self.env["DATABASE_URL"], connect_timeout=3) as connection:
                if connection.execute(query).fetchone():
                    return
            time.sleep(0.2)
        raise CommandError(f"The stack did not start within {_PATIENCE_SECONDS} seconds.")

    def _check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                last = (self._folder / f"{name}.log").read_text(errors="replace")[-1500:]
                raise CommandError(f"{name} ended with status {process.returncode}.\n{last}".strip())


def _program(name: str) -> str:
    """Debian keeps PostgreSQL's programs off the PATH."""
    folders = [os.environ.get("PATH", ""), *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise CommandError(f"{name} is not installed. The stack needs PostgreSQL and Redis; `serve` needs neither.")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as probes:
        return [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
