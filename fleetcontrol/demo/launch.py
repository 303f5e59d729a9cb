"""`fleetcontrol demo`: the real server and real workers, on a database that is thrown away."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import httpx
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from fleetcontrol.cli.arguments import port
from fleetcontrol.demo.agent import PROVIDER_KEY, Provider
from fleetcontrol.demo.throwaway import HOST, Processes, end_on_signals, free_port, isolate, wait_for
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


class DemoProcesses(Processes):
    def __init__(self, on_line: Callable[[Part, str], None]) -> None:
        super().__init__()
        self._on_line = on_line

    def start_worker(self, part: Part, url: str, token: str) -> None:
        settings = {"FLEETCONTROL_URL": url, "FLEETCONTROL_TOKEN": token, "FLEETCONTROL_WORKER_ID": part.worker_id}
        self._start_part(part, ["worker", part.worker_id], settings)

    def start_agent(self, url: str, gateway_token: str, key: str) -> None:
        """With its gateway, and the provider behind that."""
        provider, port = Provider(HOST), free_port(0)
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        gateway = {
            "FLEETCONTROL_URL": url,
            "FLEETCONTROL_TOKEN": gateway_token,
            "FLEETCONTROL_WORKER_ID": "gateway",
            "FLEETCONTROL_ROUTE_OPENAI": f"openai+{provider.url}",
            "FLEETCONTROL_KEY_OPENAI": PROVIDER_KEY,
        }
        self.start_own(["gateway", "--port", str(port)], gateway, subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        agent = {"OPENAI_BASE_URL": f"http://{HOST}:{port}/openai/v1", "OPENAI_API_KEY": key}
        self._start_part(CHATBOT, ["agent"], agent)

    def _start_part(self, part: Part, arguments: list[str], settings: dict[str, str]) -> None:
        output = self.start_own(arguments, settings, subprocess.PIPE).stdout
        threading.Thread(target=self._relay, args=(part, output), daemon=True).start()

    def _relay(self, part: Part, output: IO[str]) -> None:
        for line in output:
            self._on_line(part, line.strip())


def main(command: str, arguments: list[str]) -> int:
    parser = ArgumentParser(
        f"fleetcontrol {command}", description="Try it on a throwaway fleet of real worker processes."
    )
    parser.add_argument("--port", type=port, help="(default: 8000, or any if that is taken)")
    chosen = free_port(parser.parse_args(arguments).port)
    end_on_signals()
    screen = Screen()
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="fleetcontrol-demo-") as folder,
        DemoProcesses(screen.hear) as processes,
    ):
        _run(folder, chosen, processes, screen)
    return 0


def _run(folder: str, port: int, processes: DemoProcesses, screen: Screen) -> None:
    url = f"http://{HOST}:{port}"
    isolate(folder, url)
    from fleetcontrol.demo.seed import seed

    keys, server = seed(), processes.start_server(port)
    with http_client(base_url=url, headers={"Authorization": f"Bearer {keys.token}"}) as api:
        wait_for(server, lambda: api.get("/healthz").is_success)
        screen.welcome(link=keys.link, url=url, password=keys.password, token=keys.token)
        [offline] = [part for part in CAST if part.manner == "offline"]
        with Live(screen, console=screen.console, transient=True):
            processes.start_agent(url, keys.gateway, keys.agent)
            for part in CAST:
                if part != offline:
                    processes.start_worker(part, url, keys.workers[part.worker_id])
            _on_enter(lambda: processes.start_worker(LOOPER, url, _enrol(api, LOOPER, keys.looper)))
            wait_for(
                server, lambda: api.get(f"/api/v1/scopes/{offline.scope}").json().get("state") in ("pause", "stop")
            )
            time.sleep(LATE_START_SECONDS)
            processes.start_worker(offline, url, keys.workers[offline.worker_id])
            wait_for(server, lambda: False)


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
