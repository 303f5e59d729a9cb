"""The line from the wrapper to the keeper. It carries signals, and its end tells of the wrapper's death."""

import os
import select
import signal
from contextlib import suppress
from typing import NamedTuple

import psutil

_DELIVERED = 0x80


class Signal(NamedTuple):
    number: int
    delivered: bool  # Whether the program has had it already, from the terminal.


class Relay:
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
        """The wrapper's death reads as the SIGKILL that it most likely was."""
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
