"""The files of a state folder. A disk that fails costs memory of the past, and never an admission or an error."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from fleetcontrol.guard._changes import log

LARGEST_STATE = 65_536
LARGEST_LOG = 1_000_000
STOP_LOG = "stop-log.jsonl"


class StateFolder:
    """Any process may read it. Only the one that holds its lock writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = 0
        self._lock: int | None = None
        self._writing = threading.Lock()
        self._failing = False
        with self._surviving_failure():
            self._take_lock()

    @property
    def held(self) -> bool:
        return self._lock is not None

    def read_state(self) -> bytes | None:
        path = self.path / "state.json"
        with self._surviving_failure(), suppress(FileNotFoundError), open(path, "rb", opener=_private) as file:
            return file.read(LARGEST_STATE) or b""
        return None

    def write_state(self, text: str) -> bool:
        draft = self.path / "state.json.new"
        with self._writing, self._surviving_failure():
            if self.held:
                draft.unlink(missing_ok=True)
                with open(draft, "xb", opener=_private) as file:
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.path / "state.json")
                return True
        return False

    def append_to_log(self, line: str) -> None:
        path = self.path / STOP_LOG
        with self._writing, self._surviving_failure():
            if self.held:
                if path.exists() and path.stat().st_size > LARGEST_LOG:
                    path.replace(path.with_name(f"{STOP_LOG}.1"))
                with open(path, "ab", buffering=0, opener=_private) as file:
                    file.write(f"{line}\n".encode())

    def release(self) -> None:
        with self._writing, self._surviving_failure():
            if self._lock is not None:
                unlock_descriptor(self._lock)
        self.abandon()

    def abandon(self) -> None:
        """Close without unlocking: after a fork the lock is shared, and unlocking would take it from the parent."""
        descriptor, self._lock = self._lock, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _take_lock(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as unless_locked:
            descriptor = _private(self.path / "lock", os.O_RDWR | os.O_CREAT)
            unless_locked.callback(os.close, descriptor)
            if not lock_descriptor(descriptor, blocking=False):
                log.warning("Another process holds the state folder %s, so this one is a new worker.", self.path)
                return
            # A copy of the folder has another lock, and must not take up a row that the original may be holding.
            self.identity, self._lock = os.fstat(descriptor).st_ino, descriptor
            unless_locked.pop_all()

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._failing:
                log.warning("Cannot use the state folder %s (%s). The guard goes on from memory.", self.path, error)
            self._failing = True


def _private(path: str | os.PathLike[str], flags: int) -> int:
    # Without O_NONBLOCK, a named pipe in place of a file would hang.
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0), 0o600)
