"""How the server is doing: when it has been up, whether it could store a stop, and when the sweep last ran.

A process that could not renews no lease, so that its workers halt by themselves.
"""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import inf
from pathlib import Path
from urllib.parse import urlsplit

from django.conf import settings
from django.db import Error, connection

from fleetcontrol.audit import clock
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.audit.writing import a_write_failed, write
from fleetcontrol.sweep.models import Probe, SweepState, Uptime
from fleetcontrol.validation.refusals import Unavailable

logger = logging.getLogger(__name__)

NOTE_EVERY = timedelta(seconds=1.5)
# A shorter gap is not told from a busy moment.
BREAK = timedelta(seconds=5)
# How long installations get to call again once the server is back, before people are told that they are silent.
RECONNECTING = timedelta(seconds=10)
FRESH_SECONDS = 1.0
# A small write can succeed where a stop, which adds to several tables and their indexes, would find no room.
_PROBE_BYTES = 128 * 1024
_PROBE_SECONDS = 30
_LITTLE_ROOM = 16 * 1024 * 1024
SERVE, CELERY = "serve", "celery"
_CELERY_NOTES, _SWEEP_NOTES = timedelta(seconds=0.9), timedelta(seconds=2.9)
# Longer than Celery leaves between notes, and short enough that `serve` takes over within a deadline's 2 seconds.
_CELERY_QUIET = timedelta(seconds=1.5)
_STALLED = timedelta(seconds=10)
_latest_uptime = prepared(lambda: Uptime.objects.order_by("-pk")[:1])
_sweep_states = prepared(SweepState.objects.all)


def note_up() -> None:
    """Extend the uptime if no process has lately. Each server process calls this more often than `NOTE_EVERY`."""
    if not any(_within(latest.last_at, NOTE_EVERY) for latest in _latest_uptime()):
        write_uptime(bulk=True)


def write_uptime(*, bulk: bool) -> None:
    with write(bulk=bulk):
        now = clock.now()
        latest = _unbroken() or Uptime(started_at=now)
        latest.last_at, latest.address = now, settings.PUBLIC_URL or settings.SERVED_AT
        latest.save()


def up_since() -> datetime | None:
    """Since when the server has been up without a break. None while it is down, as a Celery worker may find it."""
    return latest.started_at if (latest := _unbroken()) else None


def uptime_ago(seconds: int) -> datetime | None:
    """The moment since which the server has been up for so long in all, or None if it never has."""
    left = timedelta(seconds=seconds)
    for started_at, last_at in Uptime.objects.order_by("-pk").values_list("started_at", "last_at"):
        if last_at - started_at >= left:
            return last_at - left
        left -= last_at - started_at
    return None


def when_up_for(seconds: int, *, since: datetime) -> datetime:
    """When the server will have been up for so long since a moment, if it stays up: `uptime_ago`, looking ahead."""
    left, noted = timedelta(seconds=seconds), since
    for started_at, noted in (
        Uptime.objects.filter(last_at__gte=since).order_by("pk").values_list("started_at", "last_at")
    ):
        left -= noted - max(started_at, since)
    return noted + left


def link_to_the_server() -> None:
    """Make the links in this process's messages lead to where a `serve` was last reached."""
    if not settings.PUBLIC_URL and (address := Uptime.objects.values_list("address", flat=True).last()):
        settings.SERVED_AT, settings.FORCE_SCRIPT_NAME = address, urlsplit(address).path or None


def _unbroken() -> Uptime | None:
    return next((latest for latest in _latest_uptime() if clock.now() - latest.last_at <= BREAK), None)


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
        """Try a write now. Anyone may ask, so it is once a second at most, and only one caller waits for it."""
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
    """Keep checking that a stop could be stored. Each server process calls this at every tick."""
    _probe.watch()


def require_storage(*, afresh: bool = False) -> None:
    """Refuse to tell a worker that it may act, or a load balancer that all is well, if no stop could be stored."""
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


@dataclass(frozen=True)
class SweepHealth:
    last_ran_at: datetime | None
    ran_by: str
    failed_steps: list[str]

    @property
    def stalled(self) -> bool:
        return self.last_ran_at is None or clock.now() - self.last_ran_at > _STALLED

    @property
    def healthy(self) -> bool:
        return not self.stalled and not self.failed_steps


def sweep_state() -> SweepState:
    return next(iter(_sweep_states()), None) or SweepState(pk=1)


def sweep_health() -> SweepHealth:
    last = sweep_state()
    return SweepHealth(last.ran_at, last.ran_by, last.failed_steps)


def celery_is_sweeping() -> bool:
    """Whether a Celery worker has just swept. One whose steps fail does not count: they may work here."""
    return _within(sweep_state().celery_at, _CELERY_QUIET)


def note_sweep(last: SweepState, *, by: str, failed_steps: list[str]) -> None:
    """Record that a sweep has run: every few seconds however many sweep, or each second if `serve` relies on it."""
    relied_on = by == CELERY and not failed_steps
    is_noted = _within(last.celery_at, _CELERY_NOTES) if relied_on else _within(last.ran_at, _SWEEP_NOTES)
    if last.failed_steps == failed_steps and is_noted:
        return
    now = clock.now()
    note = {"ran_at": now, "ran_by": by, "failed_steps": failed_steps} | ({"celery_at": now} if relied_on else {})
    # One statement that decides nothing, so it need not queue for the chain's head.
    if not SweepState.objects.update(**note):
        with write(bulk=True):
            SweepState.objects.update_or_create(pk=1, defaults=note)


def _within(moment: datetime | None, span: timedelta) -> bool:
    return moment is not None and abs(clock.now() - moment) < span
