"""The worker's own account of each halt, as JSON Lines in the state folder and through `logging`."""

import json
import logging
import socket
from datetime import UTC, datetime

from fleetcontrol.guard._admission import Admission, Label
from fleetcontrol.guard._answers import masked_text
from fleetcontrol.guard._changes import Status, log
from fleetcontrol.guard._state_folder import STOP_LOG, StateFolder

LONGEST_TEXT = 500
MOST_LISTED = 20


def describe(label: Label | None) -> str:
    return masked_text(": ".join(filter(None, label or ())), LONGEST_TEXT)


class StopLog:
    def __init__(self, admission: Admission, folder: StateFolder | None) -> None:
        self._admission = admission
        self._folder = folder
        self.ref = f"{socket.gethostname()}:{folder.path / STOP_LOG}" if folder and folder.held else ""

    def note_status(self, status: Status) -> None:
        if status.state == "out_of_contact" and (self._admission.closed or not self._admission.view.heard):
            return
        in_flight = [describe(label) for label in self._admission.snapshot()[1][:MOST_LISTED]]
        level = logging.INFO if status.state == "run" else logging.WARNING
        self.note(status.state, level, epoch=status.epoch, reason=status.reason, in_flight=in_flight)

    def note(self, event: str, level: int = logging.INFO, **details: object) -> None:
        line = json.dumps({"at": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **details})
        if self._folder:
            self._folder.append_to_log(line)
        log.log(level, "%s", line)
