"""`fleetcontrol demo`: the real server and real workers, on a database that is thrown away."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Self

import django
import httpx
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import port
from fleetcontrol.demo.agent import PROVIDER_KEY, Provider
from fleetcontrol.demo.worker import CAST, CHATBOT, LATE_START_SECONDS, LOOPER, OWNER, Part
from fleetcontrol.guard.outbound import http_client

_MANNERS = {
    "obeys": "",
    "slow": "slow to finish",
    "offline": "starts late",
    "ignores": "ignores a halt",
    "unmodified": "has no guard",
    "loops": "is stuck in a loop",
}
_STYLES = {"did": "green", "holding": "blue", "still": "yellow", "refused": "red"}
_HOST = "127.0.0.1"


class Screen:
    """A table that is kept up to date in a terminal, and otherwise a line for each thing that a worker does."""

    def __init__(self) -> None:
        self.console = Console()
        self._latest = {part: "offline" if part.manner == "offline" else "starting" for part in (*CAST, CHATBOT)}

    def welcome(self, *, link: str, url: str, password: str, token: str) -> None:
        print(
            f"Open this link to log in, then click Pause. Ctrl-C ends the demo and deletes its data.\n\n  {link}\n\n"
            f"It works once. After that, log in as {OWNER} with the password {password}\n"
            f"For the commands: export FLEETCONTROL_URL={url} FLEETCONTROL_TOKEN={token}\n\n"
            "Press Enter here to let loose an agent that is stuck in a loop, and watch a tripwire pause it.\n",
            flush=True,
        )

    def hear(self, part: Part, line: str) -> None:
        self._latest[part] = line
        if not self.console.is_terminal:
            self.console.out(f"{part.worker_id:<16}{line}", highlight=False)

    def __rich__(self) -> Table:
        table = Table("worker", "", "now", box=None)
        for part, line in self._latest.copy().items():
            style = _STYLES.get(line.replace(":", " ").split()[0], "dim")
            table.add_row(part.worker_id, Text(_MANNERS[part.manner], "dim"), Text(line, style))
        return table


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
        self._start_part(part, ["worker", part.worker_id], settings)

    def start_agent(self, url: str, gateway_token: str, key: str) -> None:
        """With its gateway, and the provider behind that."""
        provider, port = Provider(_HOST), _free_port(0)
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        gateway = {
            "FLEETCONTROL_URL": url,
            "FLEETCONTROL_TOKEN": gateway_token,
            "FLEETCONTROL_WORKER_ID": "gateway",
            "FLEETCONTROL_ROUTE_OPENAI": f"openai+{provider.url}",
            "FLEETCONTROL_KEY_OPENAI": PROVIDER_KEY,
        }
        self._start(["gateway", "--port", str(port)], gateway, subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        agent = {"OPENAI_BASE_URL": f"http://{_HOST}:{port}/openai/v1", "OPENAI_API_KEY": key}
        self._start_part(CHATBOT, ["agent"], agent)

    def _start_part(self, part: Part, arguments: list[str], settings: dict[str, str]) -> None:
        output = self._start(arguments, settings, subprocess.PIPE).stdout
        threading.Thread(target=self._relay, args=(part, output), daemon=True).start()

    def _start(
        self, arguments: list[str], settings: dict[str, str], stdout: int, stderr: int | None = None
    ) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [sys.executable, "-m", "fleetcontrol.demo.child", *arguments],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def _relay(self, part: Part, output: IO[str]) -> None:
        for line in output:
            self._on_line(part, line.strip())


def main(command: str, arguments: list[str]) -> int:
    parser = ArgumentParser(
        f"fleetcontrol {command}", description="Try it on a throwaway fleet of real worker processes."
    )
    parser.add_argument("--port", type=port, help="(default: 8000, or any if that is taken)")
    chosen = _free_port(parser.parse_args(arguments).port)
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, _interrupt_once)
    screen = Screen()
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="fleetcontrol-demo-") as folder,
        Processes(screen.hear) as processes,
    ):
        _run(folder, chosen, processes, screen)
    return 0


def _run(folder: str, port: int, processes: Processes, screen: Screen) -> None:
    url = f"http://{_HOST}:{port}"
    _isolate(folder, url)
    from fleetcontrol.demo.seed import seed

    keys, server = seed(), processes.start_server(port)
    with http_client(base_url=url, headers={"Authorization": f"Bearer {keys.token}"}) as api:
        _wait(server, lambda: api.get("/healthz").is_success)
        screen.welcome(link=keys.link, url=url, password=keys.password, token=keys.token)
        [offline] = [part for part in CAST if part.manner == "offline"]
        with Live(screen, console=screen.console, transient=True):
            processes.start_agent(url, keys.gateway, keys.agent)
            for part in CAST:
                if part != offline:
                    processes.start_worker(part, url, keys.workers[part.worker_id])
            _on_enter(lambda: processes.start_worker(LOOPER, url, _enrol(api, LOOPER, keys.looper)))
            _wait(server, lambda: api.get(f"/api/v1/scopes/{offline.scope}").json().get("state") in ("pause", "stop"))
            time.sleep(LATE_START_SECONDS)
            processes.start_worker(offline, url, keys.workers[offline.worker_id])
            _wait(server, lambda: False)


def _enrol(api: httpx.Client, part: Part, join_token: str) -> str:
    body, headers = {"worker_id": part.worker_id, "scope": part.scope}, {"Authorization": f"Bearer {join_token}"}
    return str(api.post("/api/v1/workers", json=body, headers=headers).json()["token"])


def _on_enter(act: Callable[[], None]) -> None:
    def wait() -> None:
        with suppress(OSError):
            if os.read(0, 1024):
                act()

    # In the background of a shell, reading the terminal then fails, and does not stop the demo.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


def _isolate(folder: str, url: str) -> None:
    """The shell may be set up for a real installation, which the demo must never touch."""
    for name in list(os.environ):
        if name.startswith("FLEETCONTROL_") or name in ("DATABASE_URL", "REDIS_URL"):
            del os.environ[name]
    os.environ |= {"FLEETCONTROL_DATA_DIR": folder, "FLEETCONTROL_SERVED_AT": url}
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetcontrol.settings"
    django.setup()


def _wait(server: subprocess.Popen[str], condition: Callable[[], bool]) -> None:
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.25)
    raise Failure("The server ended.")


def _free_port(wanted: int | None) -> int:
    for candidate in [wanted] if wanted is not None else [8000, 0]:
        with suppress(OSError), socket.create_server((_HOST, candidate)) as probe:
            return int(probe.getsockname()[1])
    raise Failure(f"Cannot listen on port {wanted}. Try another --port.")


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C must not cut the cleaning up short."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    raise KeyboardInterrupt
