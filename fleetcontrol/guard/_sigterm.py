"""Doing one last thing on SIGTERM, for a program with no handler of its own, and then dying as it would have."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

HANDLER_DUE_SECONDS = 0.2


class LastAct:
    """`begin` must be quick. `finish` runs on a thread, so that the work which the signal interrupted can end."""

    def __init__(self, begin: Callable[[], None], finish: Callable[[], None]) -> None:
        self._begin = begin
        self._finish = finish
        self._pipe: tuple[int, int] | None = None
        self._forking = threading.local()

    def install(self) -> None:
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            return
        if self._pipe is None:
            self._pipe = os.pipe()
            threading.Thread(target=self._back_up, args=self._pipe[:1], name="sigterm-watch", daemon=True).start()
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, self._handle)
        # Python runs a handler only between bytecodes: never, if the signal lands just before a long sleep or inside
        # a C library. faulthandler writes to the pipe at once. Unlike set_wakeup_fd, it takes nothing from an event
        # loop, and falls silent when the program installs its own handler.
        faulthandler.register(signal.SIGTERM, file=self._pipe[1], all_threads=False, chain=True)
        signal.siginterrupt(signal.SIGTERM, True)

    def before_fork(self) -> None:
        # Until the child has dropped the handler, its SIGTERM would be lost, or be reported down the parent's pipe.
        held = {signal.SIGTERM}
        self._forking.held = self._installed() and not held <= signal.pthread_sigmask(signal.SIG_BLOCK, held)

    def after_fork_in_parent(self) -> None:
        if getattr(self._forking, "held", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def after_fork_in_child(self) -> None:
        if self._installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in self._pipe or ():
            os.close(descriptor)
        self._pipe = None
        self.after_fork_in_parent()

    def _installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._begin()
        try:
            threading.Thread(target=self._finish_and_die, name="sigterm", daemon=False).start()
        except RuntimeError:  # The interpreter is exiting.
            self._finish_and_die()

    def _back_up(self, pipe: int) -> None:
        while os.read(pipe, 65_536):
            time.sleep(HANDLER_DUE_SECONDS)
            if self._installed():
                self._begin()
                self._finish_and_die()

    def _finish_and_die(self) -> None:
        try:
            self._finish()
        finally:
            # Only the main thread can restore the default action. If it has not yet, this wakes it to do so.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(1)
            os._exit(128 + signal.SIGTERM)  # It is stuck, or a container's first process, which the default spares.
