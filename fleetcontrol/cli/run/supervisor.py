"""The process that holds the guard, and makes the program's tree follow it."""

import logging
import os
import signal
import time
from contextlib import suppress
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import psutil

from fleetcontrol.cli.run.inner_guards import NOTHING_LEFT, InnerGuards
from fleetcontrol.cli.run.processes import Program, Tree, detach_streams, reap, send
from fleetcontrol.cli.run.wrapper import Relay, fork_supervisor
from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.settings import SUPERVISOR_VARIABLE, Settings, child_environment

TRY_LATER = os.EX_TEMPFAIL
STOPPED = 128 + signal.SIGTERM
WATCH_SECONDS = 0.1
LONGEST_WAIT = 1.0
KILL_SECONDS = 5.0

log = logging.getLogger("fleetcontrol.run")


class Ended(Exception):
    """The user ended the program with a signal that it cannot take itself."""

    def __init__(self, number: int) -> None:
        self.number = number


def wrap(command: list[str], settings: Settings, *, wait: bool, grace: float) -> NoReturn:
    def supervise(relay: Relay, signal_mask: set[int]) -> int:
        program = Program(command, signal_mask)
        os.setsid()
        detach_streams()
        return Supervisor(program, relay, settings).run(wait=wait, grace=grace)

    fork_supervisor(supervise)


class Supervisor:
    """Guards the program as one action, in flight whenever its tree is not known to be frozen or gone."""

    def __init__(self, program: Program, relay: Relay, settings: Settings) -> None:
        self._program, self._relay, self._settings = program, relay, settings
        self._tree = Tree()
        self._name = Path(program.name).name  # Not its arguments, which may hold secrets.
        self._started = self._in_flight = self._freezing = False
        self._last_message = ""
        self._stopped: Halted | None = None
        self._messages = log_without_blocking(f"fleetcontrol run {settings.name}")
        self._adapter = Adapter(Guard.from_settings(settings))
        self._work = self._adapter.work("write", self._name)
        self._inner_guards = InnerGuards(settings.url)

    def run(self, *, wait: bool, grace: float) -> int:
        """Start the program and guard it to its end. Returns the exit status, or minus the signal to die of."""
        self._relay.wake_on_child_exit()
        with self._adapter.on_change(self._relay.wake):
            try:
                code = self._follow(grace) if self._start(wait) else self._program.code or TRY_LATER
            except Ended as ended:
                code = -ended.number
            finally:
                self._kill()
        self._report(code)
        self._work.end(completed=code == 0)
        self._tell_inner_guards(still=True)
        self._inner_guards.sign_off()
        self._adapter.guard.close()
        self._relay.signal_wrapper(signal.SIGCONT)
        self._messages.stop()
        return code

    def _start(self, wait: bool) -> bool:
        while self._program.code is None:
            self._work = self._adapter.work("write", self._name)  # Anew, since a stop before the start does not count.
            if self._admit() and (environment := self._environment()):
                self._program.start(environment | {SUPERVISOR_VARIABLE: self._inner_guards.address})
                self._started = True
                return True
            self._count(False)
            if not self._adapter.connecting and (refusal := self._adapter.refusal):
                self._log_once(f"{'Waiting to start' if wait else 'Not starting'}. {refusal}")
                if not wait:
                    self._adapter.report_skipped(self._name, refusal)
                    break
            self._wait(WATCH_SECONDS)
        return False

    def _environment(self) -> dict[str, str] | None:
        """A guard inside the program is its child, or, with no row to be the child of, enrols as this one will."""
        settings, row = self._settings, self._adapter.row
        if row is None:
            is_running = settings.continues and self._adapter.refusal is None
            return {**os.environ, "FLEETCONTROL_STATE_DIR": ""} if is_running else None
        environment = child_environment(
            url=settings.url,
            token=row.token,
            worker_id=row.worker_id,
            epoch=self._adapter.guard.epoch,
            labels=settings.labels,
        )
        return environment | ({"FLEETCONTROL_OUT_OF_CONTACT": "continue"} if row.continues else {})

    def _follow(self, grace: float) -> int:
        while self._program.code is None or self._tree.members():
            # Not the present state, which a quick resume may have changed already.
            if stop := self._work.interruption:
                self._stopped = stop
                return self._stop(grace)
            if refusal := self._adapter.refusal:
                self._freeze(str(refusal))
            elif self._freezing and self._admit():
                self._thaw()
            elif self._program.code is not None:
                self._log_once("The program has ended. Guarding the processes that it left, until they end too.")
            self._tell_inner_guards(still=not self._in_flight)
            self._wait(WATCH_SECONDS if self._freezing else min(self._adapter.lease_left, LONGEST_WAIT))
        return self._program.code

    def _freeze(self, why: str) -> None:
        self._freezing = True
        if self._tree.is_frozen():
            return
        self._count(True)  # Takes back the claim, if something has woken the tree.
        frozen = self._tree.freeze()
        self._count(not frozen)
        self._log_once(f"{'Frozen' if frozen else 'Some processes cannot be frozen yet'}. {why}")

    def _thaw(self) -> None:
        self._freezing = False
        self._tell_inner_guards(still=False)
        self._tree.thaw()
        self._log_once("Running again.")

    def _stop(self, grace: float) -> int:
        self._log_once(f"Ending the program. {self._stopped}")
        # A frozen tree gets no grace, which would let it act again in a halt, after saying that it had stopped.
        if not self._tree.is_frozen():
            self._freezing = False
            self._count(True)
            self._tree.terminate()
            deadline = time.monotonic() + grace
            while self._tree.members() and (left := deadline - time.monotonic()) > 0:
                self._wait(min(left, LONGEST_WAIT))
        return STOPPED

    def _kill(self) -> None:
        began = time.monotonic()
        while members := self._tree.members():
            self._tree.kill()
            if time.monotonic() - began > KILL_SECONDS:
                self._log_once(f"Cannot kill process {members[0].pid}, and waiting for it to end.")
                time.sleep(LONGEST_WAIT)
            list(reap())

    def _report(self, code: int) -> None:
        if not self._started:
            return
        ending = f"Exit status {code}." if code >= 0 else f"Ended by signal {-code}."
        outcome = self._work.outcome("failed" if code else "completed", ending)
        if self._stopped:
            outcome, ending = self._work.cut_short(self._stopped), "The stop ended it."
        self._adapter.report(self._work.listed(outcome) if code < 0 else outcome)
        if self._adapter.halt:
            self._adapter.saw_end(f"{ending} {NOTHING_LEFT}")

    def _tell_inner_guards(self, *, still: bool) -> None:
        halt, row = self._adapter.halt, self._adapter.row
        self._inner_guards.still_under((row.scope, halt.epoch) if still and row and halt else None)

    def _admit(self) -> bool:
        if not self._in_flight:
            with suppress(Halted):
                self._work.start()
                self._in_flight = True
        return self._in_flight and self._adapter.refusal is None

    def _count(self, in_flight: bool) -> None:
        if in_flight:
            self._work.retain()
        else:
            self._work.release()
        self._in_flight = in_flight

    def _wait(self, seconds: float) -> None:
        for number, delivered in self._relay.receive(seconds):
            if number == signal.SIGKILL or (self._freezing and _ends_a_frozen_program(number)):
                raise Ended(number)
            if not delivered and not (self._freezing and number == signal.SIGCONT):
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

    def _log_once(self, message: str) -> None:
        if message != self._last_message:
            log.warning("%s", message)
        self._last_message = message


def _ends_a_frozen_program(number: int) -> bool:
    """Whether this signal kills a frozen program, which cannot run its handler, and whose sender will not wait."""
    return number in (signal.SIGINT, signal.SIGTERM) and signal.getsignal(number) is not signal.SIG_IGN


def log_without_blocking(speaker: str) -> QueueListener:
    """Log to standard error on a thread: the program shares it, and a full pipe must not hold up a freeze."""
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logging.basicConfig(
        format=f"{speaker.replace('%', '%%')}: %(message)s", handlers=[handler := QueueHandler(records)]
    )
    handler.addFilter(lambda record: not record.getMessage().startswith("{"))  # The stop log says the same as JSON.
    (listener := QueueListener(records, logging.StreamHandler())).start()
    return listener
