"""One follower for each link, among all the server processes. A hold lapses unless renewed, and another takes over."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from django.db import Error, connections

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.federation.follower import Follower, Replaced
from fleetcontrol.federation.models import Upstream, random_name
from fleetcontrol.guard._backoff import Backoff
from fleetcontrol.guard._wire import THREAD_PREFIX, CallFailed
from fleetcontrol.refusals import Refusal

logger = logging.getLogger(__name__)

HOLD = timedelta(seconds=3)
_SHORTEST_ROUND = 0.2
_REPORT_SECONDS = 0.5
_LONGEST_BACKOFF = 1.0


class Followers:
    """Those of one server process."""

    def __init__(self) -> None:
        self._name = random_name()
        self._running: dict[int, _Running] = {}

    def attend(self) -> None:
        """Call it at least once a second."""
        for running in self._running.values():
            running.cut_late_calls()
        held = hold_links(self._name)
        for pk, running in list(self._running.items()):
            if pk not in held or running.ended.is_set():
                self._running.pop(pk).end()
        for pk in held.keys() - self._running.keys():
            self._running[pk] = _Running(held[pk])

    def wake(self) -> None:
        for running in tuple(self._running.values()):
            running.woken.set()

    def end(self) -> None:
        for running in tuple(self._running.values()):
            running.end()


def hold_links(holder: str) -> dict[int, Upstream]:
    """Renew its holds, take those that have lapsed, and return all that it has."""
    unfinished = Upstream.objects.filter(left_at=None)

    def is_due(link: Upstream) -> bool:
        return not link.held_at or abs(clock.now() - link.held_at) >= (HOLD / 3 if link.holder == holder else HOLD)

    if any(map(is_due, links := list(unfinished.all()))):
        with write():
            due = [link.pk for link in unfinished.all() if is_due(link)]
            unfinished.filter(pk__in=due).update(holder=holder, held_at=clock.now())
            links = list(unfinished.all())
    return {link.pk: link for link in links if link.holder == holder}


class _Running:
    def __init__(self, link: Upstream) -> None:
        self._follower, self._source = Follower(link), link.source
        self.woken, self.ended = threading.Event(), threading.Event()
        jobs = ((self._listen, "trouble"), (self._report, "report_trouble"))
        for job, wire in zip(jobs, self._follower.wires, strict=True):
            name = f"{THREAD_PREFIX}-{link.source}"
            threading.Thread(target=self._repeat, args=(*job, wire.close), name=name, daemon=True).start()

    def cut_late_calls(self) -> None:
        for wire in self._follower.wires:
            wire.cut_if_late()

    def end(self) -> None:
        self.ended.set()
        self.woken.set()
        for wire in self._follower.wires:
            wire.cut()

    def _listen(self) -> None:
        began = time.monotonic()
        if self._follower.listen():
            self.woken.set()
        else:
            self.ended.wait(began + _SHORTEST_ROUND - time.monotonic())

    def _report(self) -> None:
        """Woken by each commit, so it rests enough to leave most of the process's time to serving."""
        self.woken.clear()
        began = time.thread_time()
        self._follower.report()
        self._follower.note("report_trouble", "")
        self.ended.wait(min(max(3 * (time.thread_time() - began), 0.02), _REPORT_SECONDS))
        self.woken.wait(_REPORT_SECONDS)

    def _repeat(self, job: Callable[[], None], column: str, close: Callable[[], None]) -> None:
        backoff, failing = Backoff(), False
        while not self.ended.is_set():
            try:
                job()
            except Replaced:
                self.end()
            except Exception as error:
                self._note_failure(column, error, log=not failing)
                failing, retry_after = True, min(getattr(error, "retry_after", 0), 5)
                self.ended.wait(backoff.next_delay(at_most=_LONGEST_BACKOFF, retry_after=retry_after))
            else:
                failing = False
                backoff.reset()
        close()
        connections.close_all()

    def _note_failure(self, column: str, error: Exception, *, log: bool) -> None:
        expected = isinstance(error, CallFailed | Refusal)
        if not expected:
            connections.close_all()
            if log:
                logger.warning("Cannot follow %s.", self._source, exc_info=not isinstance(error, Error))
        if not self.ended.is_set():
            with suppress(Replaced, Error):
                self._follower.note(column, str(error) if expected else f"it failed here, with {type(error).__name__}")
