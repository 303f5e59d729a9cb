"""The program's processes: starting the first, signalling them all, and reading back what became of them."""

import ctypes
import json
import os
import resource
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
from psutil import Process

CANNOT_EXECUTE, NOT_FOUND = 126, 127
PARENT_SECONDS = 0.25
ATTEMPT_SECONDS = 1.0
_STILL = {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD}
_WAITING_FOR_VFORK = {"kernel_clone", "_do_fork", "wait_for_vfork_done"}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Program:
    """The program's first process. It is forked at once, while there are no threads, and runs nothing until `start`."""

    def __init__(self, command: list[str], signal_mask: set[int]) -> None:
        self.name = command[0]
        self.code: int | None = None
        held, self._release = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self._release)
                _become(command, signal_mask, held)
            finally:
                os._exit(CANNOT_EXECUTE)
        os.close(held)

    def start(self, environment: dict[str, str]) -> None:
        with suppress(BrokenPipeError), open(self._release, "w") as release:  # noqa: PTH123
            json.dump(environment, release)


def _become(command: list[str], signal_mask: set[int], held: int) -> NoReturn:
    die_with_parent()
    # Undo what Python did at start-up.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    with open(held) as release:
        environment = json.load(release)  # Fails, and so starts nothing, if the supervisor is gone.
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"fleetcontrol run: Cannot start {command[0]!r}: {error.strerror}.", file=sys.stderr, flush=True)
        os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE)


class Tree:
    """The descendants of this process, which must adopt orphans, except the `spared` children and theirs."""

    def __init__(self, spared: Collection[Process] = ()) -> None:
        self._spared = spared
        self._stopped: dict[Process, None] = {}  # By `freeze`, in order. Others that are stopped stay so at a thaw.
        self._read_back: list[Process] | None = None

    def members(self) -> list[Process]:
        """The processes of the tree, parents before their children."""
        others = {process for child in self._spared for process in (child, *_descendants(child))}
        return [process for process in _descendants(Process()) if process not in others]

    def freeze(self) -> bool:
        """Stop the tree with SIGSTOP, trying for a moment. True once every thread has been read back as stopped."""
        began, before = time.monotonic(), None
        self._read_back = None
        while (spent := time.monotonic() - began) < ATTEMPT_SECONDS or before is not None:
            members = self.members()
            moving = [process for process in members if not self._is_still(process)]
            # A listing is no snapshot: only a second one shows what was forked just before its parent fell still.
            if not moving and before == set(members):
                self._read_back = members
                return True
            before = None if moving or spent > 2 * ATTEMPT_SECONDS else set(members)
            # Parents first, or a shell would see its job stop, and go on to the next command.
            due = _eldest(moving) if spent < PARENT_SECONDS else moving
            self._stopped.update(dict.fromkeys(due))
            send(due, signal.SIGSTOP)
            self._stopped.update(dict.fromkeys(_signal_new_orphans(signal.SIGSTOP, min(0.002 + spent / 4, 0.05))))
        return False

    def is_frozen(self) -> bool:
        """Whether the tree was read back as frozen, and nobody has woken a member since."""
        return self._read_back is not None and all(map(self._is_still, self._read_back))

    def thaw(self) -> None:
        send(reversed(self._stopped), signal.SIGCONT)
        self._stopped, self._read_back = {}, None

    def terminate(self) -> None:
        self.freeze()  # So that none is forked between the listing and the signal.
        members = self.members()
        send(members, signal.SIGTERM)
        send(reversed(members), signal.SIGCONT)

    def kill(self) -> None:
        """Send each member SIGKILL, once. The caller reaps, and repeats this while there are members."""
        send(self.members(), signal.SIGKILL)
        _signal_new_orphans(signal.SIGKILL, 0.02)

    def _is_still(self, process: Process) -> bool:
        try:
            threads = list(Path(f"/proc/{process.pid}/task").iterdir())
            return all(self._thread_is_still(process, thread) for thread in threads)
        except (OSError, psutil.Error):
            return not process.is_running()

    def _thread_is_still(self, process: Process, thread: Path) -> bool:
        status = Process(int(thread.name)).status()
        if status == psutil.STATUS_DISK_SLEEP and process in self._stopped:
            # It takes its SIGSTOP only when its child has started a program, and that child is frozen too.
            return (thread / "wchan").read_text().partition(".")[0] in _WAITING_FOR_VFORK
        return status in _STILL


def send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        # One that belongs to another user is found again when the states are read back.
        with suppress(psutil.Error):
            process.send_signal(number)


def reap(options: int = 0) -> Iterator[tuple[int, int]]:
    """The id and wait status of each child that has ended."""
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG | options))[0]:
            yield child


def _signal_new_orphans(number: int, seconds: float) -> list[Process]:
    """Signal each orphan as it is adopted: a process that keeps forking and exiting outruns a listing of them all."""
    deadline, known, caught = time.monotonic() + seconds, _own_children(), []
    while time.monotonic() < deadline:
        time.sleep(0.0002)
        for pid in _own_children() - known:
            known.add(pid)
            with suppress(PermissionError):
                os.kill(pid, number)  # Not yet reaped, so the id is still its own.
            caught.append(Process(pid))
    return caught


def _own_children() -> set[int]:
    with suppress(FileNotFoundError):  # A kernel may be built without it. The listings still decide what is claimed.
        return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    return set()


def _descendants(process: Process) -> list[Process]:
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def _eldest(processes: list[Process]) -> list[Process]:
    ids, eldest = {process.pid for process in processes}, []
    for process in processes:
        with suppress(psutil.Error):
            if process.ppid() not in ids:
                eldest.append(process)
    return eldest


def adopt_orphans() -> None:
    """Become the parent of each descendant whose parent ends, so that none leaves the tree by daemonising."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def detach_streams() -> None:
    """Give up standard input and output, so that a pipe ends when the program closes it."""
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):
        os.dup2(null, stream)


def end_as(code: int) -> NoReturn:
    """Exit with this status or, if it is negative, die of that signal: a shell tells the two apart."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    os._exit(code if code >= 0 else 128 - code)  # A container's first process outlives its own signals.


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
