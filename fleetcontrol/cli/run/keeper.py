"""The process that holds the guard, and makes the program's tree follow it."""

import logging
import os
import signal
import time
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from queue import SimpleQueue

import psutil

from fleetcontrol.cli.run.inner_guards import InnerGuards
from fleetcontrol.cli.run.program import Program
from fleetcontrol.cli.run.relay import Relay
from fleetcontrol.cli.run.tree import Tree, reap, send
from fleetcontrol.guard import Guard, Stopped
from fleetcontrol.guard.admission import describe
from fleetcontrol.guard.outcomes import Outcome, cut_short
from fleetcontrol.guard.session import SUPERVISOR_VARIABLE
from fleetcontrol.guard.settings import Settings, child_environment

TRY_LATER = os.EX_TEMPFAIL
STOPPED = 128 + signal.SIGTERM
WATCH_SECONDS = 0.1
LONGEST_REST = 1.0
KILL_SECONDS = 5.0

log = logging.getLogger("fleetcontrol.run")


class Ended(Exception):
    """The user ended the program with a signal that it cannot take itself."""

    def __init__(self, number: int) -> None:
        self.number = number


class Keeper:
    """The program is one action, in flight whenever its tree is not known to be frozen or gone."""

    def __init__(self, program: Program, relay: Relay, settings: Settings) -> None:
        self._program, self._relay, self._settings = program, relay, settings
        self._tree = Tree()
        self._label = ("write", Path(program.name).name)  # Not its arguments, which may hold secrets.
        self._in_flight = self._held = False
        self._said = ""
        self._effects: tuple[str, ...] = ()
        self._stopped: Stopped | None = None
        self._messages = log_without_blocking(f"fleetcontrol run {settings.name}")
        self._guard = Guard._with(settings)
        self._inner_guards = InnerGuards(settings.url)
        self._admission = self._guard._admission

    def keep(self, *, wait: bool, grace: float) -> int:
        """Returns the exit status, or minus the signal to die of."""
        self._relay.wake_on_child_exit()
        with self._admission.changes.waking(self._relay.wake):
            try:
                code = self._follow(grace) if self._start(wait) else self._program.code or TRY_LATER
            except Ended as ended:
                code = -ended.number
            finally:
                self._kill()
        self._report(code)
        self._count(False, completed=code == 0)
        self._tell_inner_guards(still=True)
        self._inner_guards.sign_off()
        self._guard.close()
        self._relay.signal_wrapper(signal.SIGCONT)
        self._messages.stop()
        return code

    def _start(self, wait: bool) -> bool:
        while self._program.code is None:
            self._stop_before = self._admission.last_stop
            if self._admit() and (row := self._guard._link.row()):
                url, epoch = self._settings.url, self._guard.epoch
                environment = child_environment(url=url, token=row.token, worker_id=row.worker_id, epoch=epoch)
                self._program.start(environment | {SUPERVISOR_VARIABLE: self._inner_guards.address})
                self._effects = (describe(self._label),)
                return True
            self._count(False)
            if not self._admission.wait_before_refusing() and (refusal := self._admission.refusal()):
                self._say(f"{'Waiting to start' if wait else 'Not starting'}. {refusal}")
                if not wait:
                    break
            self._rest(WATCH_SECONDS)
        return False

    def _follow(self, grace: float) -> int:
        while self._program.code is None or self._tree.members():
            # Not the present state, which a quick resume may have changed already.
            if (stop := self._admission.last_stop) and stop is not self._stop_before:
                self._stopped = Stopped(stop.epoch, stop.reason)
                return self._stop(grace)
            if refusal := self._admission.refusal():
                self._freeze(str(refusal))
            elif self._held and self._admit():
                self._thaw()
            elif self._program.code is not None:
                self._say("The program has ended. Guarding the processes that it left, until they end too.")
            self._tell_inner_guards(still=not self._in_flight)
            lease = self._admission.view.lease_ends - self._admission.clock()
            self._rest(WATCH_SECONDS if self._held else min(max(lease, 0), LONGEST_REST))
        return self._program.code

    def _freeze(self, why: str) -> None:
        self._held = True
        if self._tree.is_frozen():
            return
        self._count(True)  # Takes back the claim, if something has woken the tree.
        frozen = self._tree.freeze()
        self._count(not frozen)
        self._say(f"{'Frozen' if frozen else 'Some processes cannot be frozen yet'}. {why}")

    def _thaw(self) -> None:
        self._held = False
        self._tell_inner_guards(still=False)
        self._tree.thaw()
        self._say("Running again.")

    def _stop(self, grace: float) -> int:
        self._say(f"Ending the program. {self._stopped}")
        # A frozen tree gets no grace, which would let it act again in a halt, after saying that it had stopped.
        if not self._tree.is_frozen():
            self._held = False
            self._count(True)
            self._tree.terminate()
            deadline = time.monotonic() + grace
            while self._tree.members() and (left := deadline - time.monotonic()) > 0:
                self._rest(min(left, LONGEST_REST))
        return STOPPED

    def _kill(self) -> None:
        began = time.monotonic()
        while members := self._tree.members():
            self._tree.kill()
            if time.monotonic() - began > KILL_SECONDS:
                self._say(f"Cannot kill process {members[0].pid}, and waiting for it to end.")
                time.sleep(LONGEST_REST)
            list(reap())

    def _report(self, code: int) -> None:
        name, outcomes = self._label[1], self._admission.unreported
        if self._stopped:
            outcomes.add(cut_short(name, self._stopped, self._effects, None))
        elif self._effects:
            ending = f"Exit status {code}." if code >= 0 else f"Ended by signal {-code}."
            outcomes.add(Outcome(name, "failed" if code else "completed", ending, self._effects))

    def _tell_inner_guards(self, *, still: bool) -> None:
        view, row = self._admission.view, self._guard._link.row()
        self._inner_guards.still_under((row.scope, view.ack_epoch) if still and row and view.state != "run" else None)

    def _admit(self) -> bool:
        if not self._in_flight:
            self._in_flight = self._admission.enter(self._label)
        return self._in_flight and self._admission.refusal() is None

    def _count(self, in_flight: bool, *, completed: bool = False) -> None:
        if in_flight and not self._in_flight:
            self._admission.hold(self._label)
        elif self._in_flight and not in_flight:
            self._admission.leave(self._label, completed)
        self._in_flight = in_flight

    def _rest(self, seconds: float) -> None:
        for number, delivered in self._relay.receive(seconds):
            if number == signal.SIGKILL or (self._held and _ends_a_frozen_program(number)):
                raise Ended(number)
            if not delivered and not (self._held and number == signal.SIGCONT):
                self._pass_on(number)
        for child, status in reap(os.WUNTRACED):
            if child != self._program.pid:
                continue
            if not os.WIFSTOPPED(status):
                self._program.code = os.waitstatus_to_exitcode(status)
            elif os.WSTOPSIG(status) != signal.SIGSTOP:  # Ctrl-Z: the shell is watching the wrapper.
                self._relay.signal_wrapper(signal.SIGSTOP)

    def _pass_on(self, number: int) -> None:
        alive = self._program.code is None
        send([psutil.Process(self._program.pid)] if alive else psutil.Process().children(), number)

    def _say(self, message: str) -> None:
        if message != self._said:
            log.warning("%s", message)
        self._said = message


def _ends_a_frozen_program(number: int) -> bool:
    """It cannot run its handler without running, and whoever sends one of these will not wait for a resume."""
    return number in (signal.SIGINT, signal.SIGTERM) and signal.getsignal(number) is not signal.SIG_IGN


def log_without_blocking(speaker: str) -> QueueListener:
    """Standard error is shared with the program, and a full pipe must not hold up a freeze."""
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logging.basicConfig(
        format=f"{speaker.replace('%', '%%')}: %(message)s", handlers=[handler := QueueHandler(records)]
    )
    handler.addFilter(lambda record: not record.getMessage().startswith("{"))  # The stop log says the same as JSON.
    (listener := QueueListener(records, logging.StreamHandler())).start()
    return listener
