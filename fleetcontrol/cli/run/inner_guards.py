"""Speaking for the guards inside the program, which can say nothing while frozen or once killed."""

import json
import logging
import secrets
import socket
import struct
import threading
from contextlib import closing, suppress
from typing import Any

import psutil

from fleetcontrol.guard.connection import THREAD_PREFIX, CallFailed, Connection

SIGN_OFF_SECONDS = 10.0
RETRY_SECONDS = 1.0
NOTHING_LEFT = "fleetcontrol run saw its process end, with all that it had started."
_CREDENTIALS = struct.Struct("3i")

log = logging.getLogger("fleetcontrol.run")


class InnerGuards:
    """The guards inside the program. Each sends its enrolment to `address`, and repeating that gives its row."""

    def __init__(self, url: str) -> None:
        self.address = f"fleetcontrol-run-{secrets.token_hex(8)}"
        self._url = url
        self._enrolments: dict[str, dict[str, Any]] = {}
        self._acknowledged: dict[str, int] = {}
        self._halt: tuple[str, int] | None = None
        self._gone = False
        self._changed = threading.Event()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(f"\0{self.address}")
        threading.Thread(target=self._listen, daemon=True).start()
        self._speaker = threading.Thread(target=self._speak, name=f"{THREAD_PREFIX}-inner", daemon=True)
        self._speaker.start()

    def still_under(self, halt: tuple[str, int] | None) -> None:
        """Give the scope and epoch of the halt in force while the tree is frozen or gone, and else None."""
        if halt != self._halt:
            self._halt = halt
            self._changed.set()

    def sign_off(self) -> None:
        """Report each inner guard as ended, once the tree is gone."""
        self._gone = True
        self._changed.set()
        self._speaker.join(SIGN_OFF_SECONDS)

    def _listen(self) -> None:
        while True:
            message, extras, _, _ = self._socket.recvmsg(65_536, socket.CMSG_SPACE(_CREDENTIALS.size))
            with suppress(ValueError, LookupError, TypeError, psutil.Error):
                self._note(json.loads(message), sender=_CREDENTIALS.unpack(extras[0][2])[0])

    def _note(self, said: dict[str, Any], *, sender: int) -> None:
        if "token" not in said:  # It has signed off. Only it knew its instance.
            self._enrolments.pop(said["instance"], None)
        elif said["url"] == self._url and psutil.Process() in psutil.Process(sender).parents():
            # With its labels, since repeating an enrolment without them would take them off its row.
            enrolment = {name: said[name] for name in ("token", "worker_id", "scope")}
            self._enrolments[said["instance"]] = enrolment | {
                "labels": said.get("labels", {}),
                "out_of_contact": said.get("out_of_contact", ""),
            }

    def _speak(self) -> None:
        with closing(Connection(self._url)) as connection:
            gone = False
            while not gone:
                self._changed.wait(RETRY_SECONDS)
                self._changed.clear()
                gone = self._gone
                for instance, enrolment in self._enrolments.copy().items():
                    try:
                        self._speak_for(connection, instance, enrolment, gone=gone)
                    except CallFailed as failure:
                        if failure.status in {401, 403}:
                            self._enrolments.pop(instance, None)
                        elif gone:
                            log.warning("Cannot sign off %s: %s", enrolment["worker_id"], failure)

    def _speak_for(self, connection: Connection, instance: str, enrolment: dict[str, Any], *, gone: bool) -> None:
        scope, epoch = halt = self._halt or ("", 0)
        owed = epoch > self._acknowledged.get(instance, 0)
        if not (owed or gone):
            return
        row = connection.enrol(**enrolment, instance=instance)
        # One in another scope would not hear of the resume, and so would never take the claim back.
        if owed and halt == self._halt and (scope == "*" or f"{row.scope}/".startswith(f"{scope}/")):
            said = {"last_completed_action": "", "stop_log_ref": "", "seq": row.seq + 1}
            connection.acknowledge(row, {"enforced_epoch": epoch, "believes_stopped": True, **said})
        self._acknowledged[instance] = epoch
        if gone:
            connection.leave(row, f"It did not sign off. {NOTHING_LEFT}")
