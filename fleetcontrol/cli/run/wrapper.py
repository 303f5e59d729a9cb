"""The process that the user started. It stands in for the program, and outlives the keeper."""

import os
import signal
import struct
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from fleetcontrol.cli.run.keeper import Keeper
from fleetcontrol.cli.run.kernel import adopt_orphans, end_as, let_go_of_streams
from fleetcontrol.cli.run.program import Program
from fleetcontrol.cli.run.relay import Relay
from fleetcontrol.cli.run.tree import Tree, reap
from fleetcontrol.guard.settings import Settings

_SENT_BY_KERNEL = 0x80
_LAST_KILL_SECONDS = 10.0
_LOOK_SECONDS = 0.5
_NUMBER = struct.Struct("i")
# A shell, so that killing by name, as `pkill -9 python` does, misses it. Each child that it kills leaves it the next
# generation, and waiting for a subshell reaps them.
_REAP = """
trap '' HUP INT QUIT TERM
read -r _
rounds=0
while read -r left < /proc/$$/task/$$/children; [ -n "$left" ] && [ $((rounds += 1)) -lt 10000 ]; do
    kill -9 $left; (:)
done 2> /dev/null
exit 0
"""


def wrap(command: list[str], settings: Settings, *, wait: bool, grace: float) -> NoReturn:
    def keep(relay: Relay, signal_mask: set[int]) -> int:
        program = Program(command, signal_mask)
        os.setsid()
        let_go_of_streams()
        return Keeper(program, relay, settings).keep(wait=wait, grace=grace)

    fork_keeper(keep)


def fork_keeper(keep: Callable[[Relay, set[int]], int]) -> NoReturn:
    """Run `keep` in a child with every signal blocked, relay signals to it, and kill what it leaves if it is killed."""
    adopt_orphans()
    # A shell that `exec`s this command leaves it the children that it had, such as the `tee` of its log.
    tree = Tree(spared=psutil.Process().children())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = {int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())}
    relay = Relay()
    report, reporting = os.pipe()
    if not (reaper := os.fork()):
        try:
            relay.keep_receiving_end()
            _fork_below_reaper()
            adopt_orphans()
            os.write(reporting, _NUMBER.pack(os.getpid()))
            os.write(reporting, _NUMBER.pack(keep(relay, mask)))
            end_as(0)
        except BaseException:
            traceback.print_exc()
        end_as(-signal.SIGKILL)
    os.close(reporting)
    let_go_of_streams()
    ended_well = _relay_signals(relay, reaper, keeper=_read_number(report))
    _kill(tree)  # What the reaper has left, if it was killed or this kernel lists no children.
    end_as(_read_number(report) if ended_well else -signal.SIGKILL)


def _fork_below_reaper() -> None:
    """Returns in a child. This process stays above it, and kills all that the child leaves, however that ends."""
    adopt_orphans()
    ended, alive = os.pipe()
    if not os.fork():
        os.close(ended)
        return
    os.close(alive)
    os.setsid()
    os.chdir("/")
    let_go_of_streams()
    os.dup2(ended, 0)
    with suppress(OSError):
        os.execve("/bin/sh", ["sh", "-c", _REAP], {})
    os.read(0, 1)  # An image with no shell.
    _kill(Tree())
    end_as(0)


def _read_number(report: int) -> int:
    """The keeper reports its process id, and later its exit status. Silence reads as death by SIGKILL."""
    said = os.read(report, _NUMBER.size)
    return _NUMBER.unpack(said)[0] if said else -signal.SIGKILL


def _relay_signals(relay: Relay, reaper: int, *, keeper: int) -> bool:
    """Until the reaper ends. False if it was killed."""
    while True:
        received = signal.sigtimedwait(signal.valid_signals(), _LOOK_SECONDS)
        if received and received.si_signo != signal.SIGCHLD:
            relay.send(received.si_signo, delivered=_reached_the_group(received))
        for child, status in reap():
            if child == reaper:
                return status == 0
        for pid in (reaper, keeper):
            with suppress(psutil.Error, ValueError):
                if (process := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
                    process.resume()


def _reached_the_group(received: signal.struct_siginfo) -> bool:
    """A terminal signals the whole group, but tells only the session's leader that it has hung up."""
    hung_up = received.si_signo in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid()
    return received.si_code == _SENT_BY_KERNEL and received.si_signo != signal.SIGALRM and not hung_up


def _kill(tree: Tree) -> None:
    deadline = time.monotonic() + _LAST_KILL_SECONDS
    while tree.members() and time.monotonic() < deadline:
        tree.kill()
        list(reap())
