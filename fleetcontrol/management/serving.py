"""The server's processes: starting them, and keeping each running."""

import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import uvloop
from django.core.management import CommandError
from django.db import connections

from fleetcontrol.settings.logs import log_the_uncaught

logger = logging.getLogger(__name__)

Serving = Callable[[socket.socket], Coroutine[Any, Any, None]]
_LOOK_SECONDS = 0.5
_STARTING_SECONDS = 5
_KILLED_AFTER_SECONDS = 3
_MOST_FILES = 1_000_000


def address_of(host: str, port: int) -> str:
    """The host's address, once sure that the port is free."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise CommandError(f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from None
    return str(address[0])


def serve(serving: Serving, *, address: str, port: int, processes: int) -> None:
    """Run `serving` in so many processes, until SIGTERM or Ctrl-C."""
    log_the_uncaught()
    connections.close_all()
    _allow_many_connections()
    _tune_interpreter()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    options = {"reuse_port": processes > 1, "dualstack_ipv6": address == "::"}
    children: list[_Child] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, lambda *_: None)  # There is nothing to reload.
    try:
        # Held here, so that callers wait for a process that is being replaced, and are not refused.
        for _ in range(processes):
            children.append(_Child(serving, socket.create_server((address, port), family=family, **options)))
        while True:
            wait([child.process.sentinel for child in children], _LOOK_SECONDS)
            for child in children:
                child.keep_running()
    except KeyboardInterrupt:
        pass
    finally:
        _end(children)


class _Child:
    def __init__(self, serving: Serving, listener: socket.socket) -> None:
        self._serving, self.listener = serving, listener
        self._start()

    def keep_running(self) -> None:
        if (code := self.process.exitcode) is None:
            self._wake_if_frozen()
        elif code > 0 and time.monotonic() < self._started_at + _STARTING_SECONDS:
            raise CommandError("A server process failed as it started. The log says how.")
        else:
            logger.error("Server process %s ended with status %s, and is being replaced.", self.process.pid, code)
            self._start()

    def _start(self) -> None:
        self.process = multiprocessing.get_context("fork").Process(target=self._run)
        self._started_at = time.monotonic()
        self.process.start()

    def _run(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the parent too, which ends this in good order.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_end_with_parent, name="parent-watch", daemon=True).start()
        status = 0
        try:
            uvloop.run(self._serving(self.listener))
        except Exception:
            logger.exception("A server process failed.")
            status = 1
        logging.shutdown()
        os._exit(status)  # A thread that is stuck must not keep it from being replaced.

    def _wake_if_frozen(self) -> None:
        """Killing it would do too, but loses the polls that it holds."""
        assert self.process.pid
        with suppress(ChildProcessError, ProcessLookupError):
            if hasattr(os, "waitid") and os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG):
                os.kill(self.process.pid, signal.SIGCONT)
                logger.warning("Server process %s was frozen by a signal, and has been woken.", self.process.pid)


def _end(children: list[_Child]) -> None:
    deadline = time.monotonic() + _KILLED_AFTER_SECONDS
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for child in children:
        child.listener.close()
        child.process.terminate()
    for child in children:
        child.process.join(max(deadline - time.monotonic(), 0))
        child.process.kill()


def _tune_interpreter() -> None:
    # Each waiting worker is a dozen objects, which by default would be searched for garbage again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    # A publish and the event loop often let go of the interpreter, and a busy thread then keeps it for this long.
    sys.setswitchinterval(0.0002)


def _end_with_parent() -> None:
    """After `kill -9` of `serve`, nothing may stay behind on its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _MOST_FILES), most))
