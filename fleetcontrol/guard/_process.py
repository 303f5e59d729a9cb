"""What happens to open guards when the process exits, is terminated or forks."""

import atexit
import os
import sys
import threading
from typing import Protocol

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._handoffs import INSIDE
from fleetcontrol.guard._sigterm import LastAct
from fleetcontrol.guard._waiting import block, until_idle

DRAIN_SECONDS = 2.0
TERMINATION_SECONDS = 30.0


class Watched(Protocol):
    admission: Admission

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


_links: set[Watched] = set()
_pid = os.getpid()
_noticing: dict[int, threading.RLock] = {}  # By process, since a child inherits a lock as it was, even held.


def watch(link: Watched) -> None:
    remember(link)
    if "uwsgi" not in sys.modules:  # It has handlers of its own, which Python does not know of.
        _on_sigterm.install()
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
            INSIDE.set(None)
            for link in _links.copy():
                link.after_fork()


def _close_with_child(_: Watched) -> None:
    if sys.modules["multiprocessing"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=-100)


def _close_all() -> None:
    notice_fork()
    links = _links.copy()
    for link in links:
        link.admission.close()
    for link in links:
        block(link.admission, until_idle(link.admission, DRAIN_SECONDS))
        link.close()


def _hold_all() -> None:
    # Callers wait for the end instead of being refused, which would end the program with a traceback.
    for link in _links.copy():
        link.admission.close(TERMINATION_SECONDS)


def _after_fork_in_child() -> None:
    _on_sigterm.after_fork_in_child()
    notice_fork()


_on_sigterm = LastAct(begin=_hold_all, finish=_close_all)
atexit.register(_on_sigterm.at_exit)
if sys.platform != "win32":
    os.register_at_fork(
        before=_on_sigterm.before_fork,
        after_in_parent=_on_sigterm.after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
