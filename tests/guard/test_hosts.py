"""The guard in the programs that host workers, against the real server and a log of real side effects."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.needs import eventually

NOTEBOOK = """
from jupyter_client.manager import start_new_kernel
kernel, client = start_new_kernel()
client.execute_interactive("import shop")
client.execute_interactive("shop.keep_selling()")
"""
GUNICORN = ["-m", "gunicorn", "shop", "--bind", "fd://{listener}", "--workers", "2"]
UWSGI = ["-c", "import pyuwsgi; pyuwsgi.run()", "--module", "shop", "--http-socket", "fd://{listener}", "-p", "4"]
# The arguments of Python, and how many processes act.
HOSTS = {
    "gunicorn prefork": ([*GUNICORN, "--preload"], 2),
    "gunicorn threads": ([*GUNICORN, "--threads", "2"], 2),
    "gunicorn gevent": ([*GUNICORN, "--preload", "--worker-class", "gevent"], 2),
    "uwsgi": ([*UWSGI, "--master", "--enable-threads"], 4),
    **{f"multiprocessing {method}": (["shop.py", method], 2) for method in ("fork", "spawn", "forkserver")},
    "notebook": (["-c", NOTEBOOK], 1),
}


class Shop:
    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("shop.py"), folder)
        (folder / "effects").touch()

    def start(self, stack, arguments, env):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        command = [sys.executable, *(each.format(listener=listener.fileno()) for each in arguments)]
        env = os.environ | env | {"HOME": str(self.folder), "XDG_RUNTIME_DIR": str(self.folder)}
        host = subprocess.Popen(command, cwd=self.folder, env=env, pass_fds=[listener.fileno()])
        if "--bind" in arguments or "--http-socket" in arguments:
            customers, closed = stack.enter_context(ThreadPoolExecutor(4)), threading.Event()
            for _ in range(4):
                customers.submit(_keep_ordering, f"http://127.0.0.1:{listener.getsockname()[1]}", closed)
            stack.callback(listener.close)
            stack.callback(closed.set)
        stack.callback(_kill, host)

    def effects(self, what):
        """How many each process has had."""
        lines = (self.folder / "effects").read_text().splitlines()
        return Counter(line.split()[1] for line in lines if line.startswith(what))

    def busy(self):
        return self.effects("began") - self.effects("sent")


def _kill(host):
    for process in [top := psutil.Process(host.pid), *top.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    host.wait()


def _keep_ordering(url, closed):
    with httpx.Client(trust_env=False, verify=False, headers={"Connection": "close"}) as client:
        while not closed.is_set():
            with suppress(httpx.TransportError):
                client.get(url)


@pytest.mark.parametrize("host", HOSTS)
def test_a_stop_halts_every_process_and_the_board_agrees_with_the_side_effects(host, shared_server, tmp_path):
    server, scope, shop = shared_server, shared_server.scope(), Shop(tmp_path)
    arguments, processes = HOSTS[host]

    def verdicts():
        return Counter(row["verdict"] for row in server.reconciliation(scope)["results"])

    with ExitStack() as stack:
        shop.start(stack, arguments, {"FLEETCONTROL_URL": server.url, "FLEETCONTROL_TOKEN": server.join_token(scope)})
        eventually(lambda: len(shop.effects("sent")) == processes, timeout=60)
        (tmp_path / "slow").touch()
        eventually(lambda: len(shop.busy()) == processes)
        server.publish(scope, "stop")
        eventually(lambda: "waiting" not in verdicts())
        assert verdicts()["draining"] == len(shop.busy())

        (tmp_path / "slow").unlink()
        eventually(lambda: verdicts().keys() == {"claimed"})
        sent, refused = shop.effects("sent"), shop.effects("refused")
        eventually(lambda: (shop.effects("refused") - refused).keys() == sent.keys())
        assert (shop.effects("sent"), shop.busy()) == (sent, Counter())
        eventually(lambda: shop.effects("told").keys() >= sent.keys())
        assert verdicts()["claimed"] >= processes
