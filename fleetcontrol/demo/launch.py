"""`fleetcontrol demo`: the real server and real workers, on a database that is thrown away."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress

import django
import httpx
from rich.live import Live

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import port
from fleetcontrol.demo.cast import CAST, LATE_START_SECONDS
from fleetcontrol.demo.processes import Processes
from fleetcontrol.demo.screen import Screen
from fleetcontrol.guard._outbound import http_client

_HOST = "127.0.0.1"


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
            for part in CAST:
                if part != offline:
                    processes.start_worker(part, url, keys.workers[part.worker_id])
            _wait(server, lambda: api.get(f"/api/v1/scopes/{offline.scope}").json().get("state") in ("pause", "stop"))
            time.sleep(LATE_START_SECONDS)
            processes.start_worker(offline, url, keys.workers[offline.worker_id])
            _wait(server, lambda: False)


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
    for candidate in [wanted] if wanted else [8000, 0]:
        with suppress(OSError), socket.create_server((_HOST, candidate)) as probe:
            return int(probe.getsockname()[1])
    raise Failure(f"Cannot listen on port {wanted}. Try another --port.")


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C must not cut the cleaning up short."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    raise KeyboardInterrupt
