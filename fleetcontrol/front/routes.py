"""The usual cases of the workers' routes. Each returns None for anything else, and DRF answers."""

import re
import time
from urllib.parse import parse_qsl

import msgspec

from fleetcontrol.api.feed import STORED
from fleetcontrol.front.batches import Batches
from fleetcontrol.front.http import Answer, Call
from fleetcontrol.front.view import View
from fleetcontrol.workers.claims import Claim
from fleetcontrol.workers.feed import NONCE

_AFTER = re.compile(r"[0-9]{0,15}")
_WAIT = re.compile(r"([0-9]{1,9}(\.[0-9]{1,20})?)?")
_claims = msgspec.json.Decoder(Claim)
_STORED = Answer(201, msgspec.json.encode(STORED))


class Routes:
    def __init__(self) -> None:
        self.view = View()
        self.batches = Batches()

    async def feed(self, call: Call) -> Answer | None:
        arrived, secret = time.monotonic(), call.secret
        query = dict(parse_qsl(call.scope["query_string"].decode("latin-1"), keep_blank_values=True))
        typed_after, typed_wait, nonce = query.get("after", ""), query.get("wait", ""), query.get("nonce", "")
        if not (
            _AFTER.fullmatch(typed_after) and _WAIT.fullmatch(typed_wait) and (not nonce or NONCE.fullmatch(nonce))
        ):
            return None
        after, wait = int(typed_after) if typed_after else None, float(typed_wait or 0)

        found = await self.view.lookup(secret, fresh=False)
        if found and not found[1].hold_seconds(after, wait):
            # Another process may just have published. A worker that starts after that must not be told to run.
            found = await self.view.lookup(secret, fresh=True)
        if found is None or (after or 0) > found[1].stop_epoch:
            return None
        self.batches.saw(found[0].pk)
        while (left := arrived + found[1].hold_seconds(after, wait) - time.monotonic()) > 0.001:
            await self.view.changed(found[0].scope, left)
            if (found := await self.view.lookup(secret, fresh=False)) is None:
                return None
        return Answer(200, found[1].body, [(b"fleetcontrol-nonce", nonce.encode())] if nonce else ())

    async def acks(self, call: Call) -> Answer | None:
        if (found := await self.view.lookup(call.secret, fresh=False)) is None:
            return None
        try:
            claim = _claims.decode(call.body)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
        refusal = await self.batches.store(found[0].pk, claim)
        return Answer.refusing(refusal) if refusal else _STORED
