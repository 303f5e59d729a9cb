"""Anything else: the operator's own receiver, called with Standard Webhooks signatures."""

import json
import re
import uuid
from datetime import UTC, datetime
from typing import Any

import standardwebhooks

from fleetcontrol.fencing.backends._address import Address
from fleetcontrol.fencing.backends._http import exchange
from fleetcontrol.fencing.backends._interface import Backend, BackendError, Prior, ReadBack, Refused, UnknownReference


class Webhook(Backend):
    ref_hint = "the name by which your receiver knows the credential, never its secret"
    does_not_stop = "Whatever your receiver leaves working: the read-back is its word."

    def __init__(self, url: str) -> None:
        address = Address(url)
        address.allow_options("ca", "delay_seconds", "kills_processes")
        self.delay_seconds = address.delay_seconds(0)
        self._url = address.web_url()
        self._ca = address.options.get("ca")
        if not re.fullmatch(r"(whsec_)?[A-Za-z0-9+/]{32,}={0,2}", address.password):
            raise BackendError(
                "Write the URL as webhook://:SECRET@host/path, where SECRET is at least 24 bytes in base64 with each "
                "/ written as %2F. Make one with: openssl rand -hex 32"
            )
        self._signer = standardwebhooks.Webhook(address.password)
        kills = address.options.get("kills_processes", "false").lower()
        if kills not in ("true", "false"):
            raise BackendError("The URL's kills_processes is either true or false.")
        self.kills_processes = kills == "true"

    def check(self, ref: str) -> Prior:
        prior = self._send("fence.check", ref=ref).get("prior")
        if not isinstance(prior, dict):
            raise BackendError('The receiver must answer fence.check with {"prior": {...}}.')
        return prior

    def fence(self, ref: str, revocation_ref: str) -> None:
        self._send("fence.apply", ref=ref, revocation_ref=revocation_ref)

    def read_back(self, ref: str) -> ReadBack:
        answer = self._send("fence.read_back", ref=ref)
        if not isinstance(answer.get("disabled"), bool):
            raise BackendError('The receiver must answer fence.read_back with {"disabled": true} or false.')
        if answer["disabled"]:
            return ReadBack(True)
        return ReadBack(False, str(answer.get("detail") or "the receiver says that it is not disabled"))

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        self._send("fence.lift", ref=ref, prior=prior, revocation_ref=revocation_ref)

    def _send(self, event: str, **data: Any) -> dict[str, Any]:
        # Signed afresh each time, since receivers refuse a signature that is five minutes old.
        now, message_id = datetime.now(UTC), f"msg_{uuid.uuid4().hex}"
        body = json.dumps({"type": event, "timestamp": now.isoformat(), "data": data})
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(message_id, now, body),
        }
        status, answer = exchange("POST", self._url, ca=self._ca, headers=headers, content=body)
        if 200 <= status < 300:
            return answer
        said = f"The receiver answered {status} to {event}" + (f": {answer['detail']}" if "detail" in answer else "")
        # By a code, since any web server answers 404 or 403 to a wrong URL.
        if answer.get("error") == "unknown_reference":
            raise UnknownReference(f"{said}. It knows no '{data['ref']}': check the reference.")
        if answer.get("error") == "refused":
            raise Refused(f"{said}. It will not fence '{data['ref']}'.")
        raise BackendError(f"{said}. Check the URL, the secret and the receiver's log.")
