"""Whether this process could store a stop. A database that is read-only, full or locked still answers every read.

A process that could not renews no lease, so that its workers halt by themselves.
"""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from math import inf
from pathlib import Path

from django.db import Error, connection

from fleetcontrol.audit.writing import a_write_failed, write
from fleetcontrol.refusals import Unavailable
from fleetcontrol.sweep.models import Probe
from fleetcontrol.sweep.uptime import write_uptime

logger = logging.getLogger(__name__)

FRESH_SECONDS = 1.0
# A small write can succeed where a stop, which adds to several tables and their indexes, would find no room.
_PROBE_BYTES = 128 * 1024
_PROBE_SECONDS = 30
_LITTLE_ROOM = 16 * 1024 * 1024


class WriteProbe:
    def __init__(self) -> None:
        self.can_write = True
        self._probing = threading.Lock()
        self._checked_at, self._probed_at = -inf, time.monotonic()

    def watch(self) -> None:
        """Try a write of a stop's size now and then, and whenever there is cause for doubt."""
        is_due = time.monotonic() > self._probed_at + _PROBE_SECONDS
        if is_due or a_write_failed.is_set() or not self.can_write or _disk_is_nearly_full():
            a_write_failed.clear()
            self._probed_at = time.monotonic()
            self._try(_write_as_much_as_a_stop)
            if not self.can_write:
                connection.close()  # The next try may find the database back, or no longer read-only.

    def check(self) -> None:
        """Anyone may ask, so it writes once a second at most, and only one caller at a time waits for that."""
        if self._probing.acquire(blocking=self._checked_at == -inf):
            try:
                if time.monotonic() - self._checked_at >= FRESH_SECONDS:
                    self._try(_write_a_little if self.can_write else _write_as_much_as_a_stop)
                    self._checked_at = time.monotonic()
            finally:
                self._probing.release()

    def _try(self, writing: Callable[[], None]) -> None:
        try:
            writing()
        except Error as error:
            if self.can_write:
                logger.error("Cannot write to the database, so no lease is renewed: %s", error)
            self.can_write = False
        else:
            self.can_write = True


_probe = WriteProbe()


def watch_storage() -> None:
    """Each server process calls this, at every tick."""
    _probe.watch()


def require_storage(*, afresh: bool = False) -> None:
    """Before a worker is told that it may act, or a load balancer that this server is well."""
    if afresh:
        _probe.check()
    if not _probe.can_write:
        raise Unavailable("The server cannot write to its database, so it cannot publish. See its log.")


def _write_a_little() -> None:
    write_uptime(bulk=False)


def _write_as_much_as_a_stop() -> None:
    with write():
        Probe.objects.create(padding=os.urandom(_PROBE_BYTES))
    with write():
        Probe.objects.all().delete()


def _disk_is_nearly_full() -> bool:
    if connection.vendor != "sqlite":
        return False
    return shutil.disk_usage(Path(connection.settings_dict["NAME"]).parent).free < _LITTLE_ROOM
