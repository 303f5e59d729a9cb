"""The wrapped server's processes, and the lines that go to it and to the client."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import Queue
from typing import IO, Any

from fleetcontrol.cli import Failure
from fleetcontrol.cli.run.processes import Tree, die_with_parent, reap

LAST_WRITE_SECONDS = 1.0


class LineWriter:
    """Writes lines on a thread of its own, so that a side which has stopped reading holds up no halt."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._queue: Queue[bytes | threading.Event | None] = Queue()
        self._open = True
        self._writer = threading.Thread(target=self._write_queued, daemon=True)
        self._writer.start()

    def write(self, line: bytes) -> None:
        self._put(line)

    def send(self, **message: Any) -> None:
        self._put(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def hold_until(self, event: threading.Event) -> None:
        self._put(event)

    def flush(self) -> None:
        self._queue.join()

    def close(self, *, wait: bool = False) -> None:
        self._put(None)
        self._open = False
        if wait:
            self._writer.join(LAST_WRITE_SECONDS)

    def _put(self, item: bytes | threading.Event | None) -> None:
        if self._open:
            self._queue.put(item)

    def _write_queued(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.wait()
            else:
                with suppress(OSError):  # The other side has gone, which its reader will notice.
                    self._stream.write(item)
                    self._stream.flush()
            self._queue.task_done()
        with suppress(OSError):
            self._stream.close()
        self._queue.task_done()


class Server:
    """One run of the server's command, with every process that it starts."""

    def __init__(self, command: list[str], environment: dict[str, str], *, signal_mask: Iterable[int]) -> None:
        def prepare() -> None:
            if sys.platform == "linux":
                die_with_parent()
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)

        try:
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=prepare
            )
        except OSError as error:
            raise Failure(f"Cannot start {command[0]!r}: {error.strerror}.") from None
        assert self._process.stdin
        assert self._process.stdout
        self.input, self.output = LineWriter(self._process.stdin), self._process.stdout
        self.initialized = threading.Event()
        self.tree = Tree()
        self.frozen = self.killed = False

    def poll(self) -> int | None:
        """The exit status of its first process, or minus the signal that it died of."""
        for child, status in reap():
            if child == self._process.pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def kill(self) -> None:
        """Kill all of the server's processes, and wait until they are gone."""
        while self.tree.members():
            self.tree.kill()
            self.poll()
        self.input.close()
        self.initialized.set()
