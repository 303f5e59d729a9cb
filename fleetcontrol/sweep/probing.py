"""Whether this process can write. A database that is read-only, full or locked still answers every read."""

import logging
import threading
import time
from math import inf

from django.db import Error

from fleetcontrol.refusals import Unavailable
from fleetcontrol.sweep.uptime import write_uptime

logger = logging.getLogger(__name__)

FRESH_SECONDS = 1.0


class WriteProbe:
    """Anyone may ask, so it writes once a second at most, and only one caller at a time waits for that."""

    def __init__(self) -> None:
        self._probing = threading.Lock()
        self._probed_at, self._can_write = -inf, False

    def check(self) -> None:
        if self._probing.acquire(blocking=self._probed_at == -inf):
            try:
                if time.monotonic() - self._probed_at >= FRESH_SECONDS:
                    self._can_write, self._probed_at = _try_to_write(), time.monotonic()
            finally:
                self._probing.release()
        if not self._can_write:
            raise Unavailable("The server cannot write to its database, so it cannot publish. See its log.")


def _try_to_write() -> bool:
    try:
        write_uptime(bulk=False)
    except Error as error:
        logger.warning("Cannot write to the database: %s", error)
        return False
    return True
