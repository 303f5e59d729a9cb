"""One process's time on the roster: enrolling, polling the feed, acknowledging and signing off."""

import json
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from math import inf
from typing import Any, NamedTuple

from fleetcontrol.guard._actions import report_unfinished
from fleetcontrol.guard._waiting import block, until_tasks_end
from fleetcontrol.guard.admission import (
    FORGOTTEN,
    LONGEST_DESCRIPTION,
    REMEMBERED,
    Admission,
    Label,
    PendingPoll,
    Wakeup,
    describe,
    log,
)
from fleetcontrol.guard.connection import (
    LONGEST_RETRY_AFTER,
    SIGN_OFF_SECONDS,
    THREAD_PREFIX,
    Backoff,
    CallFailed,
    Connection,
    Rider,
)
from fleetcontrol.guard.feed import Answer, Row, View
from fleetcontrol.guard.masking import masked_text
from fleetcontrol.guard.narrowing import LONGEST_TOOL, MOST_TOOLS
from fleetcontrol.guard.outcomes import Batch
from fleetcontrol.guard.processes import whereabouts
from fleetcontrol.guard.reporting import Reporter
from fleetcontrol.guard.settings import MAY_CONTINUE_PREFIX, SUPERVISOR_VARIABLE, Settings, default_worker_id
from fleetcontrol.guard.state_folder import MOST_LISTED, Identity, SavedState, StateFolder, StopLog, new_instance
from fleetcontrol.guard.witness import Children, report_predecessors

LAST_ACK_SECONDS = 1.5
LAST_TASK_SECONDS = 0.5
LAST_POLL_SECONDS = 0.25
# Sleeping threads do not count system sleep, so the lease is looked at this often.
TICK_SECONDS = 1.0

SIGN_OFF_ATTEMPTS = 3

LONGEST_WAIT = 30
SHORTEST_ROUND = 0.2
LEASE_UNTIL_TOLD = 20.0
SILENCE = "the server has not answered within the lease"
NOT_ALLOWED = "it did not start with a join token made with may_continue"
NOT_MARKED = "the server has not marked it so, which takes a join token made with may_continue"
REFUSED = "the server has refused it"

GATHER_SECONDS = 0.5
FLUSH_SECONDS = 3.0
# While it drains, what is in flight is told again only so often: the server keeps every acknowledgement.
RETELL_SECONDS = 5.0
NO_OUTCOMES = Batch([], 0, [])
LONGEST_DELAY = 3.0
LONGEST_DELAY_IF_REFUSED = 30.0


class Session:
    """One process's time on the roster, kept by a thread each for the feed, acknowledgements, reports and the lease."""

    def __init__(self, settings: Settings, admission: Admission, parent_token: str = "") -> None:
        self._admission = admission
        apart = settings.tells_actions_apart
        self._connections = connections = [Connection(settings.url, tells_actions_apart=apart) for _ in range(4)]
        self._feed_connection, self._ack_connection, self._report_connection, self._sign_off_connection = connections
        self._folder = StateFolder(settings.state_dir) if settings.state_dir else None
        self.saved = SavedState(settings, self._folder)
        if parent_token:
            self.saved.identity = Identity(parent_token, new_instance())
        admission.inherit(self.saved.view_before_enrolling())
        admission.inherit(View(epoch=settings.parent_epoch))
        if settings.continues:
            remembered = REMEMBERED if self.saved.holds else ""
            admission.ask_to_continue(remembered if settings.token.startswith(MAY_CONTINUE_PREFIX) else NOT_ALLOWED)
        self._stop_log = stop_log = StopLog(admission, self._folder)
        self._stop_logging = admission.changes.listen(stop_log.note_status)
        self.enrolment = Enrolment(settings, admission, self.saved, stop_log)
        self._poller = Poller(admission, self.enrolment, self.saved, self._feed_connection)
        self._reporter = Reporter(admission, lambda: self.enrolment.row, self._report_connection)
        self._poller.riding = self._reporter.riding
        self._acknowledger = Acknowledger(admission, self.enrolment, stop_log, self._ack_connection, self.lose)
        self.children = Children(settings.url, admission, lambda: self.enrolment.row)
        self._finished = threading.Event()
        self.ended = threading.Event()

    def start(self, on_end: Callable[[], None]) -> None:
        feed = _start_thread("feed", self._poller.run, self._finished)
        acks = _start_thread("acks", self._acknowledger.run, self._finished)
        reports = _start_thread("reports", self._reporter.run, self._finished)
        # This thread also signs off, because no new one can be started once the interpreter is exiting.
        _start_thread("lease", self._run_until_closed, feed, acks, reports, on_end)

    def lose(self, row: Row, refusal: CallFailed) -> None:
        """Give up a row after a 401 on another connection than the feed's, and cut the poll to enrol again at once."""
        if self.enrolment.lose(row, refusal):
            self._feed_connection.cut()

    def notice_silence(self) -> None:
        if self._admission.notice_silence():
            self._stop_log.note("cancelling", logging.WARNING, reason=FORGOTTEN)

    def say_last_words(self) -> None:
        """Name the work that the process's end is about to cut short, and give the server a moment to hear it."""
        admission = self._admission
        self._stop_log.note("dying", logging.WARNING, in_flight=[describe(label) for label in admission.snapshot()[1]])
        report_unfinished(admission)
        self._deliver()
        self._acknowledger.log_undelivered()

    def _deliver(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._admission.unreported and time.monotonic() < deadline:
            time.sleep(0.01)

    def abandon(self) -> None:
        """Give up the session in a forked child, where the row, the sockets and the folder are the parent's."""
        self._stop_logging()
        for connection in self._connections:
            connection.abandon()
        if self._folder:
            self._folder.abandon()

    def _run_until_closed(
        self, feed: threading.Thread, acks: threading.Thread, reports: threading.Thread, on_end: Callable[[], None]
    ) -> None:
        self._watch_lease()
        self._feed_connection.stay_if_abandoned()
        try:
            block(self._admission, until_tasks_end(self._admission, LAST_TASK_SECONDS))
            report_unfinished(self._admission)
            self._finished.set()
            self._admission.changes.wake()
            deadline = time.monotonic() + (FLUSH_SECONDS if self._admission.alarm else LAST_ACK_SECONDS)
            acks.join(FLUSH_SECONDS if self._admission.unreported else LAST_ACK_SECONDS)
            reports.join(max(deadline - time.monotonic(), 0))
            self._acknowledger.log_undelivered()
            self.children.look_for_the_last_time()
            self.enrolment.sign_off(self._sign_off_connection)
        finally:
            # Closed before its thread has woken, the socket's number could be reused, and the thread wait on that.
            self._feed_connection.cut()
            feed.join(LAST_POLL_SECONDS)
            for connection in self._connections:
                connection.close()
            if self._folder:
                self._folder.release()
            on_end()
            self.ended.set()

    def _watch_lease(self) -> None:
        """Tell listeners when the lease ends, until the guard is closed and idle. Admission judges it itself."""
        admission, wakeup = self._admission, Wakeup()
        with admission.changes.waking(wakeup.wake):
            while not (admission.closed and admission.idle()):
                self._feed_connection.stay_if_abandoned()
                left = admission.view.lease_ends - admission.clock()
                admission.changes.announce()
                self.notice_silence()
                self._feed_connection.cut_if_late()
                self._ack_connection.cut_if_late()
                self._report_connection.cut_if_late()
                self.children.tend(self._finished)
                wakeup.wait(left if 0 < left < TICK_SECONDS else TICK_SECONDS)
        admission.changes.announce()


def _start_thread(name: str, target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"{THREAD_PREFIX}-{name}", daemon=True)
    thread.start()
    return thread


class Enrolment:
    """This process's row on the roster: getting it, getting it back, and leaving it."""

    def __init__(self, settings: Settings, admission: Admission, saved: SavedState, stop_log: StopLog) -> None:
        self._settings = settings
        self._admission = admission
        self._saved = saved
        self._stop_log = stop_log
        self._changing = threading.Lock()
        self._left = self._is_unheard = False
        self.row: Row | None = None

    def enrol(self, connection: Connection) -> None:
        with self._changing:
            if self._left:
                return
            self._saved.save()
            row, instance = self._take_row(connection)
            self._admission.inherit(self._saved.enrolled(row, instance))
            if not row.continues:
                self._hold(NOT_MARKED)
            self._saved.save(self._admission.view)
            self.row = row
        self._stop_log.note("enrolled", worker_id=row.worker_id, scope=row.scope)
        if self._settings.continues and not row.continues:
            self._stop_log.note("will_hold_out_of_contact", logging.WARNING, reason=NOT_MARKED)
        self._admission.changes.wake()
        report_predecessors(connection, row)

    def lose(self, row: Row, refusal: CallFailed) -> bool:
        """Give up a row after a 401. False if it was given up already."""
        if self.row is not row:
            return False
        self.row = None
        self._admission.lose_contact(str(refusal))
        self._hold(REFUSED)
        return True

    def note_answer(self, row: Row, poll: PendingPoll) -> None:
        """After an answer of the feed that is trusted."""
        self._is_unheard = False
        if row.continues and self.row is row:
            self._saved.holds = False
            self._admission.allow_continuing(poll)

    def note_failure(self, failure: CallFailed) -> None:
        """A server that keeps this worker off the roster is not a server that is away."""
        # Signing off fails the poll that is under way.
        if self._left or not self._settings.continues:
            return
        if self.row is None and 400 <= failure.status < 500:
            self._hold(REFUSED)
        elif self._admission.continue_if_it_may() and not self._is_unheard:
            self._is_unheard = True
            self._stop_log.note("continuing", logging.WARNING, state=self._admission.status().state)
        self._saved.holds |= self._admission.alarm is not None
        self._saved.save()

    def _hold(self, why: str) -> None:
        self._saved.holds = True
        self._admission.forbid_continuing(why)

    def sign_off(self, connection: Connection) -> None:
        # Waits for an enrolment under way, whose row would otherwise be left on the roster.
        with self._changing:
            self._left = True
            row, self.row = self.row, None
        if row is None:
            return
        try:
            _sign_off(connection, row, self._admission.end_seen)
        except CallFailed as failure:
            self._stop_log.note("sign_off_failed", logging.WARNING, reason=str(failure))
        else:
            self._stop_log.note("signed_off", epoch=self._admission.view.epoch)
            if self._saved.identity:
                _tell_supervisor(instance=self._saved.identity.instance)

    def _take_row(self, connection: Connection) -> tuple[Row, str]:
        if self._saved.identity:
            try:
                return self._ask(connection, self._saved.identity)
            except CallFailed as failure:
                if failure.status != 401:
                    raise
                self._hold(REFUSED)
        return self._ask(
            connection, self._saved.unconfirmed or Identity(self._settings.token, self._saved.next_instance)
        )

    def _ask(self, connection: Connection, identity: Identity) -> tuple[Row, str]:
        settings = self._settings
        name = settings.name or settings.worker_id or default_worker_id()
        asked: dict[str, Any] = {"worker_id": name, "scope": settings.scope, "labels": settings.labels}
        asked |= {"out_of_contact": "continue"} if settings.continues else {}
        _tell_supervisor(url=settings.url, token=identity.token, instance=identity.instance, **asked)
        where = whereabouts(checkable=settings.ends_with_its_process)
        row = connection.enrol(
            identity.token, instance=identity.instance, earlier_token=identity.earlier_token, **asked, **where
        )
        _tell_supervisor(url=settings.url, token=row.token, instance=identity.instance, **asked)
        return row, identity.instance


def _tell_supervisor(**enrolment: object) -> None:
    """Send an enrolment to `fleetcontrol run`, if any, which speaks for this process while it is frozen or gone."""
    if address := os.environ.get(SUPERVISOR_VARIABLE):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.sendto(json.dumps(enrolment).encode(), f"\0{address}")


def _sign_off(connection: Connection, row: Row, end_seen: str) -> None:
    backoff, deadline = Backoff(), time.monotonic() + SIGN_OFF_SECONDS
    for attempts_left in reversed(range(SIGN_OFF_ATTEMPTS)):
        try:
            return connection.leave(row, end_seen)
        except CallFailed as failure:
            if failure.status == 401:
                return None  # It is off the roster already.
            delay = backoff.next_delay(at_most=1, retry_after=failure.retry_after)
            if not attempts_left or time.monotonic() + delay > deadline:
                raise
            time.sleep(delay)
    return None


class Poller:
    """Follows the feed, and hands each answer to the admission."""

    shortest_round = SHORTEST_ROUND

    def __init__(self, admission: Admission, enrolment: Enrolment, saved: SavedState, connection: Connection) -> None:
        self._admission = admission
        self._enrolment = enrolment
        self._saved = saved
        self._connection = connection
        self._backoff = Backoff()
        self._lease_seconds = LEASE_UNTIL_TOLD
        self._failing = False
        self.riding: Callable[[int], AbstractContextManager[Rider | None]] = lambda _: nullcontext()

    def run(self, finished: threading.Event) -> None:
        delay = 0.0
        while not finished.wait(delay):
            try:
                delay = self._round()
            except Exception as error:
                if not finished.is_set():
                    delay = self._after_failure(error)

    def read(self, wait: int = 0) -> None:
        """Enrol if need be, and read the feed once. Raises `CallFailed` unless the answer can be trusted."""
        try:
            self._read(wait)
        except CallFailed as failure:
            self._enrolment.note_failure(failure)
            raise

    def _read(self, wait: int) -> None:
        if self._enrolment.row is None:
            self._enrolment.enrol(self._connection)
        poll = self._admission.begin_poll()
        if (row := self._enrolment.row) is None:
            raise CallFailed("this worker is not on the roster")
        with self.riding(wait) as rider:
            answer = self._fetch(row, wait, rider)
            fault = self._admission.view.why_untrusted(answer)
            self._admission.receive(answer, poll)
        if not fault:
            self._enrolment.note_answer(row, poll)
        self._saved.save(self._admission.view)
        if fault:
            raise CallFailed(fault)
        self._lease_seconds = answer.lease_seconds
        self._admission.trouble = SILENCE

    def _fetch(self, row: Row, wait: int, rider: Rider | None) -> Answer:
        # Short enough to try a new connection within the lease when the old one has silently died.
        seconds = wait + min(max(self._lease_seconds / 6, 2), 10)
        try:
            return self._connection.feed(row, after=self._admission.view.epoch, wait=wait, seconds=seconds, rider=rider)
        except CallFailed as failure:
            if failure.status == 401:
                self._enrolment.lose(row, failure)
            raise

    def _round(self) -> float:
        """Poll once, and return how long to wait before the next poll."""
        clock, before = self._admission.clock, self._admission.view
        began, recovering = clock(), self._failing or not before.heard
        # A held answer renews the lease only from when it was asked for, so one is risked only with half in hand.
        hold = not recovering and before.lease_ends - began > self._lease_seconds / 2
        self.read(min(math.ceil(self._lease_seconds / 4), LONGEST_WAIT) if hold else 0)
        if self._failing:
            log.info("The feed is answering again.")
        self._failing = False
        self._backoff.reset()
        if recovering or self._admission.view.epoch != before.epoch:
            return 0
        return max(self.shortest_round - (clock() - began), 0)

    def _after_failure(self, error: Exception) -> float:
        expected = isinstance(error, CallFailed)
        trouble = str(error) if expected else f"reading the feed failed with {error!r}"
        if not self._failing or trouble != self._admission.trouble:
            log.warning("Cannot follow the feed, and will keep trying: %s", trouble, exc_info=not expected)
        self._failing = True
        self._admission.trouble = trouble
        at_most = min(max(self._lease_seconds / 10, SHORTEST_ROUND), 5)
        return self._backoff.next_delay(at_most=at_most, retry_after=getattr(error, "retry_after", 0))


class Claim(NamedTuple):
    row: Row
    epoch: int
    believes_stopped: bool


class Seen(NamedTuple):
    kinds: frozenset[str]
    tools: frozenset[str]


def _in_flight(label: Label, age: float) -> dict[str, object]:
    description = masked_text(label[1], LONGEST_DESCRIPTION)
    return {"kind": label[0], "description": description, "age": round(max(age, 0), 1)}


class Acknowledger:
    """Sends the present claim, which covers every earlier epoch, with the outcomes that the server does not have."""

    def __init__(
        self,
        admission: Admission,
        enrolment: Enrolment,
        stop_log: StopLog,
        connection: Connection,
        on_lost: Callable[[Row, CallFailed], None],
    ) -> None:
        self._admission = admission
        self._enrolment = enrolment
        self._stop_log = stop_log
        self._connection = connection
        self._on_lost = on_lost
        self._wakeup = Wakeup()
        self._backoff = Backoff()
        self._seq = 0
        self._delivered: tuple[Claim, Seen] | None = None
        self._trouble = ""
        self._outcomes_refused = False
        self._server_busy_until = self._retell_at = -inf
        self._named: list[Label] = []

    def run(self, finished: threading.Event) -> None:
        with self._admission.changes.waking(self._wakeup.wake):
            while not finished.is_set():
                if (claim := self._owed()) is None:
                    self._wakeup.wait(None)
                    continue
                if self._delivered and self._delivered[0] == claim:
                    self._rest(GATHER_SECONDS, claim, finished)
                self._rest(self.send(), claim, finished)
                finished.wait(max(self._server_busy_until - time.monotonic(), 0))
        self.flush()

    def flush(self) -> None:
        """Send what is owed before signing off: the claim once, and outcomes, which nothing else tells, a few times."""
        unreported, deadline = self._admission.unreported, time.monotonic() + FLUSH_SECONDS
        delay = self.send() if time.monotonic() >= self._server_busy_until else 0
        while unreported and self._claim():
            delay = max(delay, self._server_busy_until - time.monotonic())
            if time.monotonic() + delay > deadline:
                break
            time.sleep(delay)
            delay = self.send()

    def log_undelivered(self) -> None:
        """Write the outcomes that the server never got to the stop log."""
        while (batch := self._admission.unreported.batch()).outcomes:
            self._stop_log.note("outcomes_undelivered", logging.WARNING, outcomes=batch.outcomes)
            self._admission.unreported.delivered(batch)

    def send(self) -> float:
        """Send what is owed, if anything, once. Returns how long to wait before a retry, or 0."""
        if (claim := self._owed()) is None:
            return 0
        seen, self._delivered = self._seen(), None
        # Outcomes that are refused must not take the claim down with them.
        batch = NO_OUTCOMES if self._outcomes_refused else self._admission.unreported.batch()
        self._outcomes_refused = False
        try:
            self._post(claim, seen, batch)
        except Exception as error:
            failure = error if isinstance(error, CallFailed) else CallFailed(repr(error))
            if batch.outcomes and failure.status in {400, 413, 422}:
                self._outcomes_refused = True
                self._admission.unreported.refused(batch)
            return self._after_failure(claim, failure)
        self._admission.unreported.delivered(batch)
        self._delivered, self._trouble = (claim, seen), ""
        self._backoff.reset()
        return 0

    def _claim(self) -> Claim | None:
        row = self._enrolment.row
        view, believes_stopped = self._admission.claim()
        if row is None or not view.heard or not (view.ack_epoch or any(self._seen())):
            return None
        return Claim(row, view.ack_epoch, believes_stopped)

    def _seen(self) -> Seen:
        return Seen(self._admission.kinds, self._admission.tools)

    def _owed(self) -> Claim | None:
        claim = self._claim()
        told = (claim, self._seen()) == self._delivered and not self._admission.unreported
        return None if told and not self._has_other_work() else claim

    def _has_other_work(self) -> bool:
        is_due = self._admission.view.halted and time.monotonic() >= self._retell_at
        return is_due and list(self._admission.awaited())[:MOST_LISTED] != self._named

    def _post(self, claim: Claim, seen: Seen, batch: Batch) -> None:
        self._seq = max(self._seq, claim.row.seq) + 1
        ack = {
            "enforced_epoch": claim.epoch,
            "believes_stopped": claim.believes_stopped,
            "last_completed_action": describe(self._admission.last_completed),
            "seq": self._seq,
        }
        details: dict[str, Any] = {"stop_log_ref": self._stop_log.ref, "kinds": sorted(seen.kinds)}
        awaited = {} if claim.believes_stopped else self._admission.awaited()
        self._named, self._retell_at = list(awaited)[:MOST_LISTED], time.monotonic() + RETELL_SECONDS
        if self._named:
            details["in_flight"] = [_in_flight(label, awaited[label]) for label in self._named]
        if self._admission.is_dying:
            details["dying"] = True
        if self._connection.tells_actions_apart:
            details["tools"] = sorted({masked_text(tool, LONGEST_TOOL) for tool in seen.tools} - {""})[:MOST_TOOLS]
        self._connection.acknowledge(
            claim.row, ack | details | ({"outcomes": batch.outcomes} if batch.outcomes else {})
        )
        self._stop_log.note("acknowledged", logging.INFO, **ack)

    def _after_failure(self, claim: Claim, failure: CallFailed) -> float:
        if str(failure) != self._trouble:
            log.warning("Cannot acknowledge epoch %s, and will keep trying: %s", claim.epoch, failure)
        self._trouble = str(failure)
        refused = 400 <= failure.status < 500 and failure.status not in {401, 408, 429}
        delay = self._backoff.next_delay(at_most=LONGEST_DELAY_IF_REFUSED if refused else LONGEST_DELAY)
        if failure.retry_after or failure.status == 401:
            # Not even a new claim cuts this short. After a 401, enrolling again makes a new claim at once.
            self._server_busy_until = time.monotonic() + min(failure.retry_after, LONGEST_RETRY_AFTER) + delay
        if failure.status == 401:
            self._on_lost(claim.row, failure)
        return delay

    def _rest(self, seconds: float, claim: Claim, finished: threading.Event) -> None:
        """Wait for `seconds`, or until there is a new claim to send."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and self._claim() == claim and not finished.is_set():
            self._wakeup.wait(left)
