"""Doing one last thing on SIGTERM, for a program with no handler of its own, and then dying as it would have."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from inspect import currentframe
from types import FrameType

from fleetcontrol.guard._clock import sleep_for_good

HANDLER_DUE_SECONDS = 0.2


class LastAct:
    """`begin` must be quick. `finish` runs on a thread, so that the work which the signal interrupted can end."""

    def __init__(self, begin: Callable[[], None], finish: Callable[[], None]) -> None:
        self._begin = begin
        self._finish = finish
        self._line: tuple[socket.socket, socket.socket] | None = None  # Not a pipe, whose reads block all of gevent.
        self._pid = os.getpid()
        self._terminated = False
        self._forking = threading.local()

    def install(self) -> None:
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            return
        if self._line is None:
            self._line, self._pid = socket.socketpair(), os.getpid()
            self._line[0].settimeout(None)
            threading.Thread(target=self._watch, args=self._line[:1], name="sigterm", daemon=True).start()
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, self._handle)
        # Python runs a handler only between bytecodes: never, if the signal lands just before a long sleep or inside
        # a C library. faulthandler writes to the line at once. Unlike set_wakeup_fd, it takes nothing from an event
        # loop, and falls silent when the program installs its own handler.
        faulthandler.register(signal.SIGTERM, file=self._line[1].fileno(), all_threads=False, chain=True)
        signal.siginterrupt(signal.SIGTERM, True)

    def at_exit(self) -> None:
        if self._terminated:
            self._finish_and_die()
        self._finish()

    def before_fork(self) -> None:
        # Until the child has dropped the handler, its SIGTERM would be lost, or be reported down the parent's line.
        held = {signal.SIGTERM}
        self._forking.held = self._installed() and not held <= signal.pthread_sigmask(signal.SIG_BLOCK, held)

    def after_fork_in_parent(self) -> None:
        if getattr(self._forking, "held", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def after_fork_in_child(self) -> None:
        if self._installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for end in self._line or ():
            end.close()
        self._line, self._terminated = None, False
        self.after_fork_in_parent()

    def _installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, _: int, interrupted: FrameType | None) -> None:
        if (own := currentframe()) and own.f_back is not interrupted:
            return  # The program's own handler is calling the one before it, and stays in charge.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._line is None or self._pid != os.getpid():  # A fork has left the thread behind.
            signal.raise_signal(signal.SIGTERM)
            return
        self._terminated = True
        self._begin()
        os.write(self._line[1].fileno(), b"\0")

    def _watch(self, line: socket.socket) -> None:
        with suppress(OSError):  # A forked child closes the line.
            while line.recv(65_536):
                time.sleep(0 if self._terminated else HANDLER_DUE_SECONDS)
                if self._terminated or self._installed():
                    self._begin()
                    self._finish_and_die()
        sleep_for_good()

    def _finish_and_die(self) -> None:
        try:
            self._finish()
        finally:
            # Only the main thread can restore the default action. If it has not yet, this wakes it to do so.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)
            os._exit(128 + signal.SIGTERM)  # It is stuck, or a container's first process, which the default spares.
