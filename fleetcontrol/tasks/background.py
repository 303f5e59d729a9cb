"""What a server process does beside serving. It sweeps and runs jobs whenever Celery does not, whatever the reason."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.conf import settings
from django.db import Error, close_old_connections, connections

from fleetcontrol.audit.actions import ROUTINE, Action
from fleetcontrol.audit.listeners import listening
from fleetcontrol.audit.precedence import giving_way
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.federation.following import Followers
from fleetcontrol.jobs.runner import start_here
from fleetcontrol.logins.memberships import recheck_groups
from fleetcontrol.scopes.tokens import save_uses
from fleetcontrol.sweep.health import celery_is_sweeping, note_up, watch_storage
from fleetcontrol.sweep.steps import JOB_KINDS, is_quiet_for, sweep
from fleetcontrol.sweep.unreadable import KeyWatch

logger = logging.getLogger(__name__)

_SHORTEST_REST, _QUIET_REST = 0.1, 1
# How long a due job is left to Celery.
_LONGEST_WAIT = timedelta(seconds=2)


@contextmanager
def keeping_deadlines() -> Iterator[None]:
    """Run the background loops, each on a thread, so that a hung broker holds up only the one that talks to it."""
    sweeping = _Loop("sweep", do_what_celery_does_not, rest=_QUIET_REST)
    woken = [sweeping, _Loop("wake Celery", _wake_celery, rest=None)] if settings.REDIS_URL else [sweeping]
    followers = Followers()
    links, drills = (
        _Loop("follow upstreams", followers.attend, rest=2),
        _Loop("attend to drills", attend_drills, rest=2),
    )
    loops = [*woken, links, drills, _Loop("note that the server is up", note_up, rest=1)]
    loops += [
        _Loop("note the use of tokens", save_uses, rest=2),
        _Loop("check that a stop could be stored", watch_storage),
    ]
    loops += [
        _Loop("check the secret key", KeyWatch().attend, rest=2),
        _Loop("check people's groups", recheck_groups, rest=2),
    ]

    def committed() -> None:
        for loop in woken:
            loop.wake()

    for loop in loops:
        loop.start()
    try:
        with (
            listening(followers.wake),
            listening(committed, ignoring=ROUTINE),
            listening(links.wake, ignoring=_all_but("UPSTREAM_")),
            listening(drills.wake, ignoring=_all_but("DRILL_")),
        ):
            yield
    finally:
        for loop in loops:
            loop.end()
        followers.end()


def _all_but(prefix: str) -> set[Action]:
    return {action for action in Action if not action.name.startswith(prefix)}


def do_what_celery_does_not() -> bool:
    """Returns whether the next tick may have anything to do."""
    close_old_connections()
    if settings.REDIS_URL and celery_is_sweeping():
        for kind in JOB_KINDS:
            start_here(kind, waited=_LONGEST_WAIT)
        return True
    with giving_way(to_workers=settings.TICK_SECONDS):
        sweep()
    return not is_quiet_for(_QUIET_REST)


def _wake_celery() -> None:
    # Loading Celery takes a third of a server's start, so one with no broker never does.
    from fleetcontrol.tasks import celery_tasks

    if celery_is_sweeping():
        try:
            celery_tasks.sweep.delay()
        except celery_tasks.BROKER_ERRORS as error:
            raise ConnectionError(error) from None


class _Loop(threading.Thread):
    """A thread that works when woken and at every tick, but rests enough to leave most of the CPU to serving."""

    def __init__(self, name: str, work: Callable[[], object], *, rest: float | None = 0) -> None:
        """Unless the work says that it has more to attend to, the next may wait for `rest` seconds, or for good."""
        super().__init__(name=name, daemon=True)
        self._work, self._rest = work, rest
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
            has_more = self._try()
            least = min(max(_SHORTEST_REST, 3 * (time.thread_time() - started)), settings.TICK_SECONDS)
            most = None if self._rest is None else max(0 if has_more else self._rest, settings.TICK_SECONDS)
            done_at = time.monotonic()
            if self._woken.wait(most):
                self._ended.wait(done_at + least - time.monotonic())
        connections.close_all()

    def _try(self) -> bool:
        try:
            has_more = bool(self._work())
        except Exception as error:
            if not self._failing:
                is_outage = isinstance(error, Error | ConnectionError)
                logger.warning("Cannot %s: %s", self.name, error, exc_info=not is_outage)
            self._failing = True
            connections.close_all()
            return True
        self._failing = False
        return has_more
