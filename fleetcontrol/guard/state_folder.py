"""The state folder: its lock, the state that survives a restart, and the stop log.

A disk that fails loses what was saved, and never causes an admission or an error.
"""

import hashlib
import json
import logging
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from filelock import lock_descriptor, unlock_descriptor

from fleetcontrol.guard.admission import Admission, Status, describe, halts, log
from fleetcontrol.guard.feed import MOST_PAUSES, Pause, Row, View, is_count, is_state
from fleetcontrol.guard.settings import Settings, is_token

LARGEST_STATE = 65_536
LARGEST_LOG = 1_000_000
STATE = "state.json"
STOP_LOG = "stop-log.jsonl"

FORMAT = 1

MOST_LISTED = 20


class StateFolder:
    """The files of a state folder. Any process may read them, and only the one that holds the lock writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.inode = 0
        self._lock: int | None = None
        self._writing = threading.Lock()
        self._failing = False
        with self._surviving_failure():
            self._take_lock()

    @property
    def held(self) -> bool:
        return self._lock is not None

    def read_state(self, name: str = STATE, largest: int = LARGEST_STATE) -> bytes | None:
        path = self.path / name
        with self._surviving_failure(), suppress(FileNotFoundError), open(path, "rb", opener=_private) as file:
            return file.read(largest) or b""
        return None

    def write_state(self, text: str, name: str = STATE) -> bool:
        draft = self.path / f"{name}.new"
        with self._writing, self._surviving_failure():
            if self.held:
                draft.unlink(missing_ok=True)
                with open(draft, "xb", opener=_private) as file:
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.path / name)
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
            self.inode, self._lock = os.fstat(descriptor).st_ino, descriptor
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


class Identity(NamedTuple):
    """What it takes to enrol: a token, and the instance that holds or will hold the row."""

    token: str
    instance: str
    earlier_token: str = ""  # The row's own, offered with a join token that may be the same one, rotated.


def new_instance() -> str:
    return secrets.token_hex(16)


def _is_instance(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[0-9a-f]{32}", value) is not None


class SavedState:
    """What a worker remembers across restarts: its row and its highest epoch."""

    def __init__(self, settings: Settings, folder: StateFolder | None) -> None:
        self._folder = folder
        self._url = settings.url
        named = [settings.worker_id, settings.scope, folder.inode if folder else 0]
        self._worker, self._place = _digest([settings.url, settings.token, *named]), _digest(named)
        self._token = settings.token
        self._saved = ""
        self.identity: Identity | None = None
        self.unconfirmed: Identity | None = None
        self.next_instance = new_instance()  # Stored before it is used, so that a crash while enrolling adds no row.
        self._scope = ""
        self._view = View()
        self._same_worker = False
        # Whether a restart with no server must hold. `_view` cannot say: a narrow halt or a 401 leaves no trace in it.
        self.holds = False
        if folder and (stored := _load(folder)) and stored["url"] == settings.url:
            self._recall(stored, locked=folder.held)
        elif folder and not stored:
            self.holds = folder.read_state() is not None

    def view_before_enrolling(self) -> View:
        return self._view if self._same_worker else View()

    def enrolled(self, row: Row, instance: str) -> View:
        """Remember a new enrolment, and return what is already known of its scope."""
        self.identity, self.unconfirmed = Identity(row.token, instance), None
        if instance == self.next_instance:
            self.next_instance = new_instance()
        if row.scope != self._scope:
            self._scope, self._view = row.scope, View()
        return self._view

    def save(self, view: View | None = None) -> None:
        self._view = view or self._view
        if self.unconfirmed:
            return  # Until the server has answered that, the folder is all that knows of the row.
        kept = View().at_least(self._view)
        stored = {
            "format": FORMAT,
            "url": self._url,
            "scope": self._scope,
            "epoch": kept.epoch,
            "state": kept.state,
            "state_epoch": kept.state_epoch,
            "pauses": None if kept.may_be_narrow else [pause.epoch for pause in kept.pauses[:MOST_PAUSES]],
            "holds": self.holds or self._view.halted,
            "worker": self._worker,
            "place": self._place,
            "token": self.identity and self.identity.token,
            "instance": self.identity and self.identity.instance,
            "next_instance": self.next_instance,
        }
        if self._folder and (text := json.dumps(stored)) != self._saved and self._folder.write_state(text):
            self._saved = text

    def _recall(self, stored: dict[str, Any], *, locked: bool) -> None:
        self._scope, self.holds = stored["scope"], stored.get("holds") is not False
        pauses = stored.get("pauses")
        self._view = View(
            stored["state"],
            epoch=stored["epoch"],
            state_epoch=stored["state_epoch"],
            pauses=tuple(map(Pause, filter(is_count, pauses))) if isinstance(pauses, list) else (),
            may_be_narrow=pauses is None and stored["state"] == "pause",
        )
        self._same_worker = locked and stored.get("worker") == self._worker
        same_place = locked and stored.get("place") == self._place
        if (self._same_worker or same_place) and _is_instance(stored.get("next_instance")):
            self.next_instance = stored["next_instance"]
        if not (is_token(stored.get("token")) and _is_instance(stored.get("instance"))):
            return
        if self._same_worker:
            self.identity = Identity(stored["token"], stored["instance"])
        elif same_place and self._token.startswith(("fcj_", "fcg_")):
            self.unconfirmed = Identity(self._token, stored["instance"], stored["token"])


def _digest(values: list[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _load(folder: StateFolder) -> dict[str, Any] | None:
    if (content := folder.read_state()) is None:
        return None
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        stored = None
    match stored:
        case {"format": int(version)} if version > FORMAT:
            log.warning("A newer fleetcontrol wrote the state folder %s, so this one leaves it alone.", folder.path)
            folder.release()
            return None
        case {"format": 1, "url": str(), "scope": str(), "state": state, "epoch": epoch, "state_epoch": since}:
            if is_state(state) and is_count(epoch) and is_count(since) and since <= epoch:
                return dict(stored)
    log.warning("The state in %s is damaged, so this is a new worker.", folder.path)
    return None


class StopLog:
    """The worker's own account of each halt, as JSON Lines in the state folder and through `logging`."""

    def __init__(self, admission: Admission, folder: StateFolder | None) -> None:
        self._admission = admission
        self._folder = folder
        self.ref = f"{socket.gethostname()}:{folder.path / STOP_LOG}" if folder and folder.held else ""

    def note_status(self, status: Status) -> None:
        if status.state == "out_of_contact" and (self._admission.closed or not self._admission.view.heard):
            return
        view, in_flight = self._admission.snapshot()
        if status.state == "run" and view.pauses:
            named = [describe(label) for label in in_flight if halts(view, label)][:MOST_LISTED]
            pauses = [
                {"epoch": pause.epoch, "reason": pause.reason, "only": pause.actions.as_only()}
                for pause in sorted(view.pauses, key=lambda pause: -pause.epoch)[:MOST_LISTED]
            ]
            self.note("narrow_pause", logging.WARNING, epoch=status.epoch, pauses=pauses, in_flight=named)
            return
        level = logging.INFO if status.state == "run" else logging.WARNING
        listed = [describe(label) for label in in_flight[:MOST_LISTED]]
        self.note(status.state, level, epoch=status.epoch, reason=status.reason, in_flight=listed)

    def note(self, event: str, level: int = logging.INFO, **details: object) -> None:
        line = json.dumps({"at": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **details})
        if self._folder:
            self._folder.append_to_log(line)
        log.log(level, "%s", line)
