"""Writing the log on a thread of its own, so that a reader that has stalled holds up no stop."""

import logging
import os
import threading
import time
from contextlib import suppress
from queue import Full, Queue

_BACKLOG = 10_000
_FLUSH_SECONDS = 1


class Stream(logging.Handler):
    """Past its backlog it drops lines, and later says how many."""

    def __init__(self, descriptor: int = 2) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: Queue[str] = Queue()
        self._pid = self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._pid != os.getpid():
            # A fork inherits the queue, but not the thread.
            self._pid, self._lines = os.getpid(), Queue(_BACKLOG)
            threading.Thread(target=self._write, name="log", daemon=True).start()
        try:
            if self._dropped:
                self._lines.put_nowait(self._own_line(f"{self._dropped} lines were dropped: the log was not read."))
                self._dropped = 0
            self._lines.put_nowait(self._line(record))
        except Full:
            self._dropped += 1

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._pid == os.getpid() and self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record)
        except Exception:
            # `handleError` would print its arguments unmasked.
            return self._own_line(f"The line logged at {record.pathname}:{record.lineno} cannot be shown.")

    def _own_line(self, message: str) -> str:
        return self.format(logging.LogRecord("fleetcontrol.logs", logging.WARNING, "", 0, message, None, None))

    def _write(self) -> None:
        while True:
            left = f"{self._lines.get()}\n".encode()
            # Not through `sys.stderr`, whose lock a stalled write would hold against every other thread.
            with suppress(OSError):
                while left:
                    left = left[os.write(self._descriptor, left) :]
            self._lines.task_done()
