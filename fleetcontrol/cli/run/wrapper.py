"""The process that the user started. It stands in for the program, and outlives the keeper."""

import os
import signal
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import psutil

from fleetcontrol.cli.run.keeper import Keeper
from fleetcontrol.cli.run.kernel import adopt_orphans, end_as, let_go_of_streams
from fleetcontrol.cli.run.program import Program
from fleetcontrol.cli.run.relay import Relay
from fleetcontrol.cli.run.tree import Tree, reap
from fleetcontrol.guard._settings import Settings

_SENT_BY_KERNEL = 0x80
_LAST_KILL_SECONDS = 10.0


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
    if not (keeper := os.fork()):
        try:
            relay.keep_receiving_end()
            adopt_orphans()
            end_as(keep(relay, mask))
        except BaseException:
            traceback.print_exc()
        end_as(-signal.SIGKILL)
    let_go_of_streams()
    if (code := _relay_signals(relay, keeper)) < 0:  # Either the program died of this signal, or the keeper did.
        _kill(tree)
    end_as(code)


def _relay_signals(relay: Relay, keeper: int) -> int:
    while True:
        received = signal.sigwaitinfo(signal.valid_signals())
        if received.si_signo != signal.SIGCHLD:
            relay.send(received.si_signo, delivered=_reached_the_group(received))
        for child, status in reap(os.WUNTRACED):
            if child == keeper and os.WIFSTOPPED(status):
                os.kill(keeper, signal.SIGCONT)
            elif child == keeper:
                return os.waitstatus_to_exitcode(status)


def _reached_the_group(received: signal.struct_siginfo) -> bool:
    """A terminal signals the whole group, but tells only the session's leader that it has hung up."""
    hung_up = received.si_signo in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid()
    return received.si_code == _SENT_BY_KERNEL and received.si_signo != signal.SIGALRM and not hung_up


def _kill(tree: Tree) -> None:
    deadline = time.monotonic() + _LAST_KILL_SECONDS
    while tree.members() and time.monotonic() < deadline:
        tree.kill()
        list(reap())
