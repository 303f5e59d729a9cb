"""What happens to open guards when the process exits, is terminated or forks."""

import atexit
import os
import signal
import sys
import threading
from typing import Protocol

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._waiting import block, until_idle

DRAIN_SECONDS = 2.0
TERMINATION_SECONDS = 30.0


class Watched(Protocol):
    admission: Admission

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


_links: set[Watched] = set()
_forking = threading.local()


def watch(link: Watched) -> None:
    _links.add(link)
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)
    # The children of multiprocessing skip atexit, and drop the finalizers that were set before their target started.
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing.register_after_fork(link, _close_with_child)
        _close_with_child(link)


def forget(link: Watched) -> None:
    _links.discard(link)


def _close_with_child(_: Watched) -> None:
    if sys.modules["multiprocessing"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=-100)


def _close_all() -> None:
    links = _links.copy()
    for link in links:
        link.admission.close()
    for link in links:
        block(link.admission, until_idle(link.admission, DRAIN_SECONDS))
        link.close()


def _on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not _links:
        _die()
    # Callers now wait for the end instead of being refused, which would end the program with a traceback.
    for link in _links.copy():
        link.admission.close(TERMINATION_SECONDS)
    try:
        # On a thread, so that the action which the signal interrupted can finish.
        threading.Thread(target=_close_and_die, name="sigterm", daemon=False).start()
    except RuntimeError:
        _close_and_die()


def _close_and_die() -> None:
    try:
        _close_all()
    finally:
        _die()


def _die() -> None:
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process is not killed by a signal's default action.


def _before_fork() -> None:
    # Python drops a handled signal that reaches a child before it is under way, as `start(); terminate()` can.
    ours = signal.getsignal(signal.SIGTERM) is _on_sigterm
    _forking.blocked = ours and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    if getattr(_forking, "blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _after_fork_in_child() -> None:
    for link in _links.copy():
        link.after_fork()
    _after_fork()


atexit.register(_close_all)
if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
