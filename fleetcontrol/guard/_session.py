"""One process's time on the roster, kept by three threads: for the feed, for acknowledgements and for the lease."""

import logging
import threading
from collections.abc import Callable

from fleetcontrol.guard._acknowledger import FLUSH_SECONDS, Acknowledger
from fleetcontrol.guard._admission import FORGOTTEN, Admission
from fleetcontrol.guard._answers import Row
from fleetcontrol.guard._changes import Bell
from fleetcontrol.guard._enrolment import Enrolment
from fleetcontrol.guard._memory import Hold, Memory, new_instance
from fleetcontrol.guard._poller import Poller
from fleetcontrol.guard._settings import Settings
from fleetcontrol.guard._state_folder import StateFolder
from fleetcontrol.guard._stop_log import StopLog
from fleetcontrol.guard._view import View
from fleetcontrol.guard._waiting import block, until_tasks_end
from fleetcontrol.guard._wire import THREAD_PREFIX, CallFailed, Wire

LAST_ACK_SECONDS = 1.5
LAST_TASK_SECONDS = 0.5
LAST_POLL_SECONDS = 0.25
# Sleeping threads do not count system sleep, so the lease is looked at this often.
TICK_SECONDS = 1.0


class Session:
    def __init__(self, settings: Settings, admission: Admission, parent_token: str = "") -> None:
        self._admission = admission
        self._feed_wire, self._ack_wire, self._last_wire = (Wire(settings.url) for _ in range(3))
        self._folder = StateFolder(settings.state_dir) if settings.state_dir else None
        self.memory = Memory(settings, self._folder)
        if parent_token:
            self.memory.hold = Hold(parent_token, new_instance())
        admission.inherit(self.memory.view_before_enrolling())
        admission.inherit(View(epoch=settings.parent_epoch))
        self._stop_log = stop_log = StopLog(admission, self._folder)
        self._stop_logging = admission.changes.listen(stop_log.note_status)
        self.enrolment = Enrolment(settings, admission, self.memory, stop_log)
        self._poller = Poller(admission, self.enrolment, self.memory, self._feed_wire)
        self._acknowledger = Acknowledger(admission, self.enrolment, stop_log, self._ack_wire, self.lose)
        self._finished = threading.Event()
        self.ended = threading.Event()

    def start(self, on_end: Callable[[], None]) -> None:
        feed = _start("feed", self._poller.run, self._finished)
        acks = _start("acks", self._acknowledger.run, self._finished)
        # This thread also signs off, because no new one can be started once the interpreter is exiting.
        _start("lease", self._keep, feed, acks, on_end)

    def lose(self, row: Row, refusal: CallFailed) -> None:
        """After a 401 on another connection than the feed's, whose held poll would delay enrolling again."""
        if self.enrolment.lose(row, refusal):
            self._feed_wire.cut()

    def notice_silence(self) -> None:
        if self._admission.notice_silence():
            self._stop_log.note("cancelling", logging.WARNING, reason=FORGOTTEN)

    def abandon(self) -> None:
        """In a forked child, where the row, the sockets and the folder are the parent's."""
        self._stop_logging()
        for wire in (self._feed_wire, self._ack_wire, self._last_wire):
            wire.abandon()
        if self._folder:
            self._folder.abandon()

    def _keep(self, feed: threading.Thread, acks: threading.Thread, on_end: Callable[[], None]) -> None:
        self._watch_lease()
        self._feed_wire.stay_if_abandoned()
        try:
            block(self._admission, until_tasks_end(self._admission, LAST_TASK_SECONDS))
            self._finished.set()
            self._admission.changes.wake()
            acks.join(FLUSH_SECONDS if self._admission.unreported else LAST_ACK_SECONDS)
            self._acknowledger.log_undelivered()
            self.enrolment.sign_off(self._last_wire)
        finally:
            # Closed before its thread has woken, the socket's number could be reused, and the thread wait on that.
            self._feed_wire.cut()
            feed.join(LAST_POLL_SECONDS)
            for wire in (self._feed_wire, self._ack_wire, self._last_wire):
                wire.close()
            if self._folder:
                self._folder.release()
            on_end()
            self.ended.set()

    def _watch_lease(self) -> None:
        """Until the guard is closed with nothing in flight. Admission judges the lease itself; this tells listeners."""
        admission, bell = self._admission, Bell()
        with admission.changes.waking(bell.ring):
            while not (admission.closed and admission.idle()):
                self._feed_wire.stay_if_abandoned()
                left = admission.view.lease_ends - admission.clock()
                admission.changes.announce()
                self.notice_silence()
                self._feed_wire.cut_if_late()
                self._ack_wire.cut_if_late()
                bell.wait(left if 0 < left < TICK_SECONDS else TICK_SECONDS)
        admission.changes.announce()


def _start(name: str, target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"{THREAD_PREFIX}-{name}", daemon=True)
    thread.start()
    return thread
