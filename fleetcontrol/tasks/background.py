"""What a server process does beside serving. It sweeps whenever Celery does not, whatever the reason."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.conf import settings
from django.db import Error, connections
from kombu.exceptions import KombuError

from fleetcontrol.audit.actions import ROUTINE
from fleetcontrol.audit.listeners import listening
from fleetcontrol.celery import TICK_SECONDS
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.federation.following import Followers
from fleetcontrol.scopes.tokens import save_uses
from fleetcontrol.sweep.health import SERVE, celery_is_sweeping, note_up, watch_storage
from fleetcontrol.tasks.sweeping import sweep

logger = logging.getLogger(__name__)

_SHORTEST_REST = 0.1


@contextmanager
def keeping_deadlines() -> Iterator[None]:
    """Each loop has a thread, so that a broker that hangs holds up only the one that talks to it."""
    sweeping = _Loop("sweep", _sweep_unless_celery_does)
    woken = [sweeping, _Loop("wake Celery", _wake_celery, ticks=False)] if settings.REDIS_URL else [sweeping]
    followers = Followers()
    loops = [_Loop("note that the server is up", note_up), _Loop("follow upstreams", followers.attend), *woken]
    loops += [_Loop("attend to drills", attend_drills), _Loop("note the use of tokens", save_uses)]
    loops += [_Loop("check that a stop could be stored", watch_storage)]

    def committed() -> None:
        for loop in woken:
            loop.wake()

    for loop in loops:
        loop.start()
    try:
        with listening(followers.wake), listening(committed, ignoring=ROUTINE):
            yield
    finally:
        for loop in loops:
            loop.end()
        followers.end()


def _sweep_unless_celery_does() -> None:
    if not (settings.REDIS_URL and celery_is_sweeping()):
        sweep(SERVE)


def _wake_celery() -> None:
    if celery_is_sweeping():
        sweep.delay()


class _Loop(threading.Thread):
    """Runs at every tick and when woken, but rests enough to leave most of the process's time to serving."""

    def __init__(self, name: str, work: Callable[[], object], *, ticks: bool = True) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self._ticks = work, ticks
        self._woken, self._ended = threading.Event(), threading.Event()
        self._failing = False

    def wake(self) -> None:
        self._woken.set()

    def end(self) -> None:
        self._ended.set()
        self._woken.set()

    def run(self) -> None:
        while not self._ended.is_set():
            self._woken.clear()
            started = time.thread_time()
            self._try()
            rest = min(max(_SHORTEST_REST, 3 * (time.thread_time() - started)), TICK_SECONDS)
            self._ended.wait(rest)
            self._woken.wait(TICK_SECONDS - rest if self._ticks else None)
        connections.close_all()

    def _try(self) -> None:
        try:
            self._work()
        except Exception as error:
            if not self._failing:
                logger.warning("Cannot %s: %s", self.name, error, exc_info=not isinstance(error, Error | KombuError))
            self._failing = True
            connections.close_all()
        else:
            self._failing = False
