"""Following each upstream from one of the server processes. Its hold lapses unless renewed, and another takes over."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from math import inf
from typing import Any

from django.db import Error, connections

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import State
from fleetcontrol.federation.lineage import closes_a_loop
from fleetcontrol.federation.mirroring import mirror
from fleetcontrol.federation.models import Upstream, random_name
from fleetcontrol.federation.upstreams import end_upstream
from fleetcontrol.federation.wire import UpstreamWire
from fleetcontrol.guard.connection import THREAD_PREFIX, Backoff, CallFailed
from fleetcontrol.guard.feed import Row
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.validation.refusals import Refusal
from fleetcontrol.verdicts.tally import doubts, roster_under, tallies
from fleetcontrol.workers.verdict_names import Verdict

logger = logging.getLogger(__name__)

LOOP = "It closed a loop: the upstream scope follows this one."
_LONGEST_WAIT = 5.0
_LINEAGE_SECONDS = 3.0
# Upstream keeps every acknowledgement for good, so counts that alter no claim are looked at only so often.
_COUNTS_SECONDS = {True: 0.5, False: 10.0}
HOLD = timedelta(seconds=3)
_SHORTEST_ROUND = 0.2
_REPORT_SECONDS = 0.5
_LONGEST_BACKOFF = 1.0
# Release 0.1.0 refuses a verdict that it does not know, so it gets one that is no more favourable.
_UNLESS_KNOWN = {Verdict.HELD: Verdict.CLAIMED, Verdict.ENDED: Verdict.CLAIMED}


@dataclass(frozen=True)
class Report:
    enforced_epoch: int
    believes_stopped: bool
    counts: dict[str, int]

    def as_ack(self, seq: int) -> dict[str, Any]:
        return asdict(self) | {"seq": seq, "last_completed_action": "", "stop_log_ref": ""}


def report_of(link: Upstream, known: Collection[object] = ()) -> Report:
    """The mirrored record is among those that each worker owes an answer to. No workers is not an all-clear."""
    tally = tallies(roster := roster_under(link.scope.name))[link.scope_id]
    is_accounted_for = link.state != State.RUN and tally.total == tally.expected > 0 and not tally.unaccounted
    stopped = is_accounted_for and not any(doubts(roster).values())
    counts = tally.by_name()
    for verdict, instead in _UNLESS_KNOWN.items():
        if verdict not in known:
            counts[instead] += counts.pop(verdict)
    return Report(link.ack_epoch, stopped, counts)


class Replaced(Exception):
    """Another follower has the link, or there is nothing left to do for it."""


class Follower:
    """`listen` and `report` each have a connection, and a thread, so that neither waits for the other."""

    def __init__(self, link: Upstream) -> None:
        self._own = Upstream.objects.filter(pk=link.pk, holder=link.holder, left_at=None).select_related("scope")
        self.wires = self._feed, self._acks = UpstreamWire(link.url, link.limits), UpstreamWire(link.url, link.limits)
        self._row: Row | None = None
        self._in_contact = False
        self._sent: tuple[Report, float, object] | None = None
        # Changes after each break in contact, in which upstream may have lost what it was told.
        self._contact = object()
        self._traced_at = -inf
        self._verdicts_known: Collection[object] = ()

    def link(self) -> Upstream:
        if (link := self._own.first()) and link.is_readable:
            return link
        raise Replaced

    def listen(self) -> bool:
        """Read the feed once, and mirror it. Returns whether there was news."""
        if (link := self.link()).ended_at:
            return False
        was_in_contact, self._in_contact = self._in_contact, False
        row = self._row or self._enrol(link)
        wait = min(link.lease_seconds / 6, _LONGEST_WAIT) if was_in_contact else 0
        with self._enrolling_again_on_401(row):
            patience = min(max(link.lease_seconds / 6, 2), 10)
            reading = self._feed.read(row.token, scope=row.scope, after=link.epoch, wait=wait, patience=patience)
        if news := reading.answer.epoch != link.epoch:
            # In a loop each record would beget another, so that is the time to look for one.
            self._traced_at = -inf
        with self._changing(bulk=not news) as link:
            doubt = mirror(actor=link.actor, link=link, reading=reading)
        if doubt:
            raise CallFailed(doubt)
        self._in_contact, self._contact = True, self._contact if was_in_contact else object()
        return news or not was_in_contact

    def report(self) -> None:
        """Tell upstream whatever it has not been told."""
        if (link := self.link()).ended_at:
            return self._take_leave(link)
        if (row := self._row) is None:
            return None
        with self._enrolling_again_on_401(row):
            if self._is_due(link):
                self._send(row)
            if time.monotonic() > self._traced_at + _LINEAGE_SECONDS:
                self._trace(link, row)
        return None

    def note(self, column: str, trouble: str) -> None:
        """Keep what is wrong with one of the two jobs, for people to read."""
        link = self.link()
        if getattr(link, column) != (trouble := link.fit_to_keep(trouble, 500)):
            with write(bulk=True):
                self._own.update(**{column: trouble})

    def _enrol(self, link: Upstream) -> Row:
        """Every follower starts with this, to learn the row's `seq` even if this database was restored."""
        fields = {"worker_id": link.worker_id, "instance": link.instance}
        try:
            row = self._feed.enrol(link.row_token, **fields)
        except CallFailed as failure:
            if failure.status != 401:
                raise
            row = self._feed.enrol(link.join_token, **fields)
        with write(bulk=True):
            link = self.link()
            # One that is the same is left as it is stored, under a key that every process has.
            token = link.row_token if link.row_token == row.token else row.token
            self._own.update(row_token=token, seq=max(link.seq, row.seq))
        self._row, self._contact = row, object()
        return row

    def _is_due(self, link: Upstream) -> bool:
        if self._sent is None:
            return True
        sent, at, contact = self._sent
        if contact is not self._contact or sent.enforced_epoch != link.ack_epoch:
            return True
        halted = link.state != State.RUN
        if time.monotonic() >= at + _COUNTS_SECONDS[halted]:
            self._sent = sent, time.monotonic(), contact
            return report_of(link, self._verdicts_known) != sent
        return (halted and report_of(link).believes_stopped) != sent.believes_stopped

    def _send(self, row: Row) -> None:
        """Counted and numbered in one write, so that of two reports the later always has the higher `seq`."""
        self._sent, contact = None, self._contact
        # Forgotten if this call fails, since upstream may have gone back to an older release.
        known, self._verdicts_known = self._verdicts_known, ()
        with self._changing() as link:
            report, link.seq = report_of(link, known), link.seq + 1
            link.save(update_fields=["seq"])
        self._acks.acknowledge(row, report.as_ack(link.seq))
        self._sent, self._verdicts_known = (report, time.monotonic(), contact), known

    def _trace(self, link: Upstream, row: Row) -> None:
        self._traced_at = time.monotonic()
        with suppress(CallFailed):
            lineage, self._verdicts_known = self._acks.lineage(row.token)
            if closes_a_loop(link, lineage):
                end_upstream(actor=SYSTEM, upstream_id=link.pk, because=LOOP)
            elif lineage != link.lineage:
                with write(bulk=True):
                    self._own.update(lineage=lineage)

    def _take_leave(self, link: Upstream) -> None:
        try:
            if not self._acks.unlink(link.row_token, link.seq + 1):
                raise CallFailed("upstream has been told, and keeps this installation's row until its halt ends", 0, 2)
        except CallFailed as failure:
            if failure.status != 401:
                raise
        with write(bulk=True):
            if self._own.update(left_at=clock.now(), row_token="", trouble="", report_trouble=""):
                link.actor.audit(Action.UPSTREAM_LEFT, link.scope.name, link.source, url=link.url)

    @contextmanager
    def _changing(self, *, bulk: bool = True) -> Iterator[Upstream]:
        """A follower that was frozen and replaced, or whose link has ended meanwhile, changes nothing."""
        with write(bulk=bulk):
            if (link := self.link()).ended_at:
                raise CallFailed("")
            yield link

    @contextmanager
    def _enrolling_again_on_401(self, row: Row) -> Iterator[None]:
        try:
            yield
        except CallFailed as failure:
            if failure.status == 401 and self._row is row:
                self._row = None
            raise


class Followers:
    """Those of one server process."""

    def __init__(self) -> None:
        self._name = random_name()
        self._running: dict[int, _Running] = {}

    def attend(self) -> bool:
        """Returns whether there is any link. While there is, call it at least once a second."""
        for running in self._running.values():
            running.cut_late_calls()
        held = hold_links(self._name)
        for pk, running in list(self._running.items()):
            if pk not in held or running.ended.is_set():
                self._running.pop(pk).end()
        for pk in held.keys() - self._running.keys():
            self._running[pk] = _Running(held[pk])
        return bool(held or _links_not_left())

    def wake(self) -> None:
        for running in tuple(self._running.values()):
            running.woken.set()

    def end(self) -> None:
        for running in tuple(self._running.values()):
            running.end()


_links_not_left = prepared(lambda: Upstream.objects.filter(left_at=None))


def hold_links(holder: str) -> dict[int, Upstream]:
    """Renew its holds, take those that have lapsed, and return all that it has. It holds none that it cannot read."""

    def unfinished() -> list[Upstream]:
        return [link for link in _links_not_left() if link.is_readable]

    def is_due(link: Upstream) -> bool:
        return not link.held_at or abs(clock.now() - link.held_at) >= (HOLD / 3 if link.holder == holder else HOLD)

    if any(map(is_due, links := unfinished())):
        with write():
            due = [link.pk for link in unfinished() if is_due(link)]
            Upstream.objects.filter(pk__in=due).update(holder=holder, held_at=clock.now())
            links = unfinished()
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
