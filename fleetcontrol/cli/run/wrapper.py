"""The process that the user started. It relays signals to the supervisor, and outlives it."""

import os
import select
import signal
import struct
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import psutil

from fleetcontrol.cli.run.processes import Tree, adopt_orphans, detach_streams, end_as, reap

_DELIVERED = 0x80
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


class Signal(NamedTuple):
    number: int
    delivered: bool  # Whether the program has had it already, from the terminal.


class Relay:
    """The pipe from the wrapper to the supervisor. It carries signals, and its end tells of the wrapper's death."""

    def __init__(self) -> None:
        self._wrapper = psutil.Process()
        self._receiving, self._sending = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._wakeup, self._wakeup_sender = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)

    def send(self, number: int, *, delivered: bool) -> None:
        with suppress(BlockingIOError):
            os.write(self._sending, bytes([number | (_DELIVERED if delivered else 0)]))

    def keep_receiving_end(self) -> None:
        os.close(self._sending)

    def wake_on_child_exit(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_sender, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})

    def wake(self) -> None:
        """End a `receive` early, from any thread."""
        with suppress(BlockingIOError):
            os.write(self._wakeup_sender, b"\0")

    def receive(self, seconds: float) -> list[Signal]:
        """Wait for signals. The wrapper's death reads as the SIGKILL that it most likely was."""
        ready = select.select([self._receiving, self._wakeup], [], [], seconds)[0]
        if self._wakeup in ready:
            os.read(self._wakeup, 65_536)
        if self._receiving not in ready:
            return []
        received = os.read(self._receiving, 65_536) or [signal.SIGKILL]
        return [Signal(byte & ~_DELIVERED, bool(byte & _DELIVERED)) for byte in received]

    def signal_wrapper(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._wrapper.send_signal(number)


def fork_supervisor(supervise: Callable[[Relay, set[int]], int]) -> NoReturn:
    """Run `supervise` in a child with every signal blocked, relay signals to it, and kill whatever it leaves."""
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
            os.write(reporting, _NUMBER.pack(supervise(relay, mask)))
            end_as(0)
        except BaseException:
            traceback.print_exc()
        end_as(-signal.SIGKILL)
    os.close(reporting)
    detach_streams()
    ended_well = _relay_signals(relay, reaper, supervisor=_read_number(report))
    _kill(tree)  # What the reaper has left, if it was killed or this kernel lists no children.
    end_as(_read_number(report) if ended_well else -signal.SIGKILL)


def _fork_below_reaper() -> None:
    """Fork, and return in the child. The parent becomes the reaper, which kills all that the child leaves."""
    adopt_orphans()
    ended, alive = os.pipe()
    if not os.fork():
        os.close(ended)
        return
    os.close(alive)
    os.setsid()
    os.chdir("/")
    detach_streams()
    os.dup2(ended, 0)
    with suppress(OSError):
        os.execve("/bin/sh", ["sh", "-c", _REAP], {})
    os.read(0, 1)  # An image with no shell.
    _kill(Tree())
    end_as(0)


def _read_number(report: int) -> int:
    """Read the supervisor's process id, or later its exit status. Silence reads as death by SIGKILL."""
    said = os.read(report, _NUMBER.size)
    return _NUMBER.unpack(said)[0] if said else -signal.SIGKILL


def _relay_signals(relay: Relay, reaper: int, *, supervisor: int) -> bool:
    """Relay each signal to the supervisor until the reaper ends. False if the reaper was killed."""
    while True:
        received = signal.sigtimedwait(signal.valid_signals(), _LOOK_SECONDS)
        if received and received.si_signo != signal.SIGCHLD:
            relay.send(received.si_signo, delivered=_reached_the_group(received))
        for child, status in reap():
            if child == reaper:
                return status == 0
        for pid in (reaper, supervisor):
            with suppress(psutil.Error, ValueError):
                if (process := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
                    process.resume()


def _reached_the_group(received: signal.struct_siginfo) -> bool:
    """Whether the program got this signal too. A terminal signals the group, but a hang-up only the leader."""
    hung_up = received.si_signo in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid()
    return received.si_code == _SENT_BY_KERNEL and received.si_signo != signal.SIGALRM and not hung_up


def _kill(tree: Tree) -> None:
    deadline = time.monotonic() + _LAST_KILL_SECONDS
    while tree.members() and time.monotonic() < deadline:
        tree.kill()
        list(reap())
