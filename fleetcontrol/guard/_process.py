"""What happens to open guards when the process exits, is terminated or forks."""

import atexit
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
from typing import Any, Protocol

from fleetcontrol.guard._handoffs import ACTION_CONTEXT
from fleetcontrol.guard._waiting import block, until_idle
from fleetcontrol.guard.admission import Admission
from fleetcontrol.guard.connection import sleep_forever

HANDLER_DUE_SECONDS = 0.2

TERMINATION_SECONDS = 30.0


class SigtermHandler:
    """On SIGTERM, in a program with no handler of its own: call `begin`, then `finish`, then die of the signal.

    `begin` must be quick. `finish` runs on a thread, so that the work which the signal interrupted can end.
    """

    def __init__(self, begin: Callable[[], None], finish: Callable[[], None]) -> None:
        self._begin = begin
        self._finish = finish
        self._sockets: tuple[socket.socket, socket.socket] | None = None  # Not a pipe, whose reads block all of gevent.
        self._pid = os.getpid()
        self._terminated = False
        self._forking = threading.local()

    def install(self, *, threadless: bool) -> None:
        """With `threadless`, no thread is started until the signal comes."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL and (self._sockets or not self._installed()):
            return
        if self._sockets is None:
            self._pid = os.getpid()
            if threadless:
                signal.signal(signal.SIGTERM, self._handle)
                return
            self._sockets = socket.socketpair()
            self._sockets[0].settimeout(None)
            threading.Thread(target=self._watch, args=self._sockets[:1], name="sigterm", daemon=True).start()
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, self._handle)
        # Python runs a handler only between bytecodes: never, if the signal lands just before a long sleep or inside
        # a C library. faulthandler writes to the socket at once. Unlike set_wakeup_fd, it takes nothing from an event
        # loop, and falls silent when the program installs its own handler.
        faulthandler.register(signal.SIGTERM, file=self._sockets[1].fileno(), all_threads=False, chain=True)
        signal.siginterrupt(signal.SIGTERM, True)

    def at_exit(self) -> None:
        if self._terminated:
            self._finish_and_die()
        self._finish()

    def before_fork(self) -> None:
        # Until the child has dropped the handler, its SIGTERM would be lost, or be reported down the parent's socket.
        held = {signal.SIGTERM}
        self._forking.held = self._installed() and not held <= signal.pthread_sigmask(signal.SIG_BLOCK, held)

    def after_fork_in_parent(self) -> None:
        if getattr(self._forking, "held", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def after_fork_in_child(self) -> None:
        if self._installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for end in self._sockets or ():
            end.close()
        self._sockets, self._terminated = None, False
        self.after_fork_in_parent()

    def _installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, _: int, interrupted: FrameType | None) -> None:
        if (own := currentframe()) and own.f_back is not interrupted:
            return  # The program's own handler is calling the one before it, and stays in charge.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._pid != os.getpid():  # A fork has left the thread behind.
            signal.raise_signal(signal.SIGTERM)
            return
        self._terminated = True
        self._begin()
        if self._sockets:
            os.write(self._sockets[1].fileno(), b"\0")
        else:
            threading.Thread(target=self._finish_and_die, name="sigterm", daemon=True).start()

    def _watch(self, receiver: socket.socket) -> None:
        with suppress(OSError):  # A forked child closes the socket.
            while receiver.recv(65_536):
                time.sleep(0 if self._terminated else HANDLER_DUE_SECONDS)
                if self._terminated or self._installed():
                    self._begin()
                    self._finish_and_die()
        sleep_forever()

    def _finish_and_die(self) -> None:
        try:
            self._finish()
        finally:
            # Only the main thread can restore the default action. If it has not yet, this wakes it to do so.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)
            os._exit(128 + signal.SIGTERM)  # It is stuck, or a container's first process, which the default spares.


class Watched(Protocol):
    """A link that is closed when the process ends, and told when it forks."""

    drain_seconds: float

    @property
    def admission(self) -> Admission: ...

    def close(self) -> None: ...

    def say_last_words(self) -> None: ...

    def after_fork(self) -> None: ...


_links: set[Watched] = set()
_pid = os.getpid()
_noticing: dict[int, threading.RLock] = {}  # By process, since a child inherits a lock as it was, even held.


def watch(link: Watched, *, threadless: bool = False) -> None:
    remember(link)
    if "uwsgi" not in sys.modules:  # It has handlers of its own, which Python does not know of.
        _on_sigterm.install(threadless=threadless)
        _close_with_uvicorn()
    # The children of multiprocessing skip atexit, and drop the finalizers that were set before their target started.
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing.register_after_fork(link, _close_with_child)
        _close_with_child(link)


def remember(link: Watched) -> None:
    notice_fork()
    _links.add(link)


def forget(link: Watched) -> None:
    _links.discard(link)


def notice_fork() -> None:
    """In a child, once: make each open guard a worker of its own."""
    global _pid
    with _noticing.setdefault(os.getpid(), threading.RLock()):
        if _pid != os.getpid():
            _pid = os.getpid()
            ACTION_CONTEXT.set(None)
            for link in _links.copy():
                link.after_fork()


def _close_with_uvicorn() -> None:
    """It loads a program after taking SIGTERM over, and ends by dying of that signal, which skips `atexit`."""
    server: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if getattr(sys.modules.get("uvicorn"), "Server", None) not in type(server).__mro__ or "shutdown" in vars(server):
        return
    plain = server.shutdown

    async def shutdown(*args: Any, **kwargs: Any) -> None:
        await plain(*args, **kwargs)
        if signal.SIGTERM in getattr(server, "_captured_signals", ()):
            _stop_admitting()
            await sys.modules["asyncio"].to_thread(_close_all)

    server.shutdown = shutdown


def _close_with_child(_: Watched) -> None:
    if sys.modules["multiprocessing"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=-100)


def _close_all() -> None:
    notice_fork()
    links, began = _links.copy(), time.monotonic()
    for link in links:
        link.admission.close()
    for link in links:
        block(link.admission, until_idle(link.admission, began + link.drain_seconds - time.monotonic()))
        if not link.admission.idle():
            link.say_last_words()
        link.close()


def _stop_admitting() -> None:
    # Callers wait for the end instead of being refused, which would end the program with a traceback.
    for link in _links.copy():
        link.admission.close(link.drain_seconds + TERMINATION_SECONDS)


def _after_fork_in_child() -> None:
    _on_sigterm.after_fork_in_child()
    notice_fork()


_on_sigterm = SigtermHandler(begin=_stop_admitting, finish=_close_all)
atexit.register(_on_sigterm.at_exit)
if sys.platform != "win32":
    os.register_at_fork(
        before=_on_sigterm.before_fork,
        after_in_parent=_on_sigterm.after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
