"""Running the application under Granian."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import django
from django.core.management import CommandError
from django.db import connections
from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings
from granian.log import LogLevels

from fleetcontrol.settings.logs import GRANIAN, log_the_uncaught

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
# Granian applies it to idle connections too, which must stay open for a minute.
_HEADER_TIMEOUT_MS = 75_000
# What each connection may hold outside Python, and so the limit on a request's line and headers.
_BUFFER_BYTES = 64 * 1024
_MAX_CONNECTIONS = 1_000_000


def keep_children_running() -> None:
    """Wake any child that a signal has stopped. Killing it would do too, but loses the polls that it holds."""
    if hasattr(os, "waitid"):
        threading.Thread(target=_continue_stopped_children, name="continue-stopped", daemon=True).start()


def _continue_stopped_children() -> None:
    while True:
        time.sleep(_LOOK_SECONDS)
        with suppress(ChildProcessError, ProcessLookupError):
            while frozen := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG):
                os.kill(frozen.si_pid, signal.SIGCONT)
                logger.warning("Server process %s was frozen by a signal, and has been woken.", frozen.si_pid)


def address_of(host: str, port: int) -> str:
    """The host's address, once sure that the port is free: Granian would quietly share it with another server."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise CommandError(f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from None
    return str(address[0])


def serve(*, address: str, port: int, processes: int) -> None:
    log_the_uncaught()
    connections.close_all()
    _allow_many_connections()
    Granian(
        "fleetcontrol",
        address=address,
        port=port,
        workers=processes,
        interface=Interfaces.ASGI,
        http=HTTPModes.http1,
        http1_settings=HTTP1Settings(header_read_timeout=_HEADER_TIMEOUT_MS, max_buffer_size=_BUFFER_BYTES),
        websockets=False,
        backlog=16384,
        backpressure=_MAX_CONNECTIONS,
        respawn_failed_workers=True,
        # Held polls would otherwise keep a restart waiting, and nothing that was answered is lost.
        workers_kill_timeout=2,
        log_level=LogLevels.error,
        log_dictconfig=GRANIAN,
    ).serve(target_loader=_load, wrap_loader=False)


def _load() -> Any:
    """Runs in each server process."""
    django.setup()
    log_the_uncaught()
    from fleetcontrol.front.application import Application

    threading.Thread(target=_end_with_parent, name="parent-watch", daemon=True).start()
    application = Application()
    _tune_interpreter()
    return application


def _tune_interpreter() -> None:
    # Each waiting worker is a dozen objects, which by default would be searched for garbage again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    # A publish lets go of the interpreter at each query, and waits this long to get it back from a busy event loop.
    sys.setswitchinterval(0.001)


def _end_with_parent() -> None:
    """After `kill -9` of `serve`, nothing may stay behind on its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _MAX_CONNECTIONS), most))
