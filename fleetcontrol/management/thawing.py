"""A frozen server process still takes its share of connections, and on SQLite may hold the write lock for good."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5


def keep_children_running() -> None:
    """Wake any child that a signal has stopped. Killing it would do too, but loses the polls that it holds."""
    if hasattr(os, "waitid"):
        threading.Thread(target=_thaw_forever, name="thaw", daemon=True).start()


def _thaw_forever() -> None:
    while True:
        time.sleep(_LOOK_SECONDS)
        with suppress(ChildProcessError, ProcessLookupError):
            while frozen := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG):
                os.kill(frozen.si_pid, signal.SIGCONT)
                logger.warning("Server process %s was frozen by a signal, and has been woken.", frozen.si_pid)
