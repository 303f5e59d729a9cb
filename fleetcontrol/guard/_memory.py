"""What a worker remembers across restarts: its row and its highest epoch."""

import hashlib
import json
import re
import secrets
from typing import Any, NamedTuple

from fleetcontrol.guard._answers import Row, is_count, is_state
from fleetcontrol.guard._changes import log
from fleetcontrol.guard._settings import Settings, is_token
from fleetcontrol.guard._state_folder import StateFolder
from fleetcontrol.guard._view import View

FORMAT = 1


class Hold(NamedTuple):
    """What it takes to enrol: a token, and the instance that holds or will hold the row."""

    token: str
    instance: str
    earlier_token: str = ""  # The row's own, offered with a join token that may be the same one, rotated.


def new_instance() -> str:
    return secrets.token_hex(16)


def _is_instance(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[0-9a-f]{32}", value) is not None


class Memory:
    def __init__(self, settings: Settings, folder: StateFolder | None) -> None:
        self._folder = folder
        self._url = settings.url
        named = [settings.worker_id, settings.scope, folder.identity if folder else 0]
        self._worker, self._place = _digest([settings.url, settings.token, *named]), _digest(named)
        self._token = settings.token
        self._saved = ""
        self.hold: Hold | None = None
        self.offer: Hold | None = None
        self.next_instance = new_instance()  # Stored before it is used, so that a crash while enrolling adds no row.
        self._scope = ""
        self._view = View()
        self._same_worker = False
        if folder and (stored := _load(folder)) and stored["url"] == settings.url:
            self._recall(stored, locked=folder.held)

    def view_before_enrolling(self) -> View:
        return self._view if self._same_worker else View()

    def enrolled(self, row: Row, instance: str) -> View:
        """Returns what is known of the row's scope."""
        self.hold, self.offer = Hold(row.token, instance), None
        if instance == self.next_instance:
            self.next_instance = new_instance()
        if row.scope != self._scope:
            self._scope, self._view = row.scope, View()
        return self._view

    def save(self, view: View | None = None) -> None:
        self._view = view or self._view
        if self.offer:
            return  # Until the server has answered that, the folder is all that knows of the row.
        stored = {
            "format": FORMAT,
            "url": self._url,
            "scope": self._scope,
            "epoch": self._view.epoch,
            "state": self._view.state,
            "state_epoch": self._view.state_epoch,
            "worker": self._worker,
            "place": self._place,
            "token": self.hold and self.hold.token,
            "instance": self.hold and self.hold.instance,
            "next_instance": self.next_instance,
        }
        if self._folder and (text := json.dumps(stored)) != self._saved and self._folder.write_state(text):
            self._saved = text

    def _recall(self, stored: dict[str, Any], *, locked: bool) -> None:
        self._scope = stored["scope"]
        self._view = View(stored["state"], epoch=stored["epoch"], state_epoch=stored["state_epoch"])
        self._same_worker = locked and stored.get("worker") == self._worker
        same_place = locked and stored.get("place") == self._place
        if (self._same_worker or same_place) and _is_instance(stored.get("next_instance")):
            self.next_instance = stored["next_instance"]
        if not (is_token(stored.get("token")) and _is_instance(stored.get("instance"))):
            return
        if self._same_worker:
            self.hold = Hold(stored["token"], stored["instance"])
        elif same_place and self._token.startswith("fcj_"):
            self.offer = Hold(self._token, stored["instance"], stored["token"])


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
