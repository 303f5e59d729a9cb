"""The usual cases of the workers' routes. Each returns None for anything else, and DRF answers."""

import re
import time
from urllib.parse import parse_qsl

import msgspec
from django.utils import timezone

from fleetcontrol.api.feed import STORED, FeedQuery
from fleetcontrol.api.gate import ALLOWED
from fleetcontrol.front.batches import Batches, Contacts
from fleetcontrol.front.http import Answer, Call
from fleetcontrol.front.view import View
from fleetcontrol.gate.asking import TOKEN_HEADER, Attempt, ask_gate, describe_call, may_act
from fleetcontrol.workers.acks import store_acks
from fleetcontrol.workers.claims import Claim
from fleetcontrol.workers.feed import NONCE

_AFTER = re.compile(r"[0-9]{0,15}")
_WAIT = re.compile(r"([0-9]{1,9}(\.[0-9]{1,20})?)?")
_claims = msgspec.json.Decoder(Claim)
_STORED = Answer(201, msgspec.json.encode(STORED))
_ALLOWED = Answer(200, msgspec.json.encode(ALLOWED))


class Routes:
    def __init__(self) -> None:
        self.view = View()
        self.contacts = Contacts()
        self.claims = Batches(store_acks)
        self.attempts = Batches(ask_gate)
        self.duties = (self.view.follow, self.contacts.run, self.claims.run, self.attempts.run)

    async def feed(self, call: Call) -> Answer | None:
        arrived, secret = time.monotonic(), call.secret
        if (query := _feed_query(call)) is None:
            return None
        after, wait, nonce = query

        found = await self.view.lookup(secret, fresh=False)
        if found and not found[1].hold_seconds(after, wait):
            # Another process may just have published. A worker that starts after that must not be told to run.
            found = await self.view.lookup(secret, fresh=True)
        if found is None or (after or 0) > found[1].stop_epoch:
            return None
        self.contacts.saw(found[0].pk)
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
        refusal = await self.claims.submit((found[0].pk, claim))
        return Answer.refusing(refusal) if refusal else _STORED

    async def gate(self, call: Call) -> Answer | None:
        """A refusal is never given from memory, which may not have heard of the resume that the worker has."""
        # Before any wait, during which the gateway may give up and the worker say that it has stopped.
        arrived = timezone.now()
        if (found := await self.view.lookup(call.header(TOKEN_HEADER).strip() or call.secret, fresh=False)) is None:
            return None
        known, feed = found
        self.contacts.saw(known.pk)
        if may_act(feed.state, gate_closed=known.gate_closed):
            return _ALLOWED
        refusal = await self.attempts.submit(Attempt(known.pk, arrived, describe_call(call.header)))
        return Answer.refusing(refusal) if refusal else _ALLOWED


def _feed_query(call: Call) -> tuple[int | None, float, str] | None:
    """Every valid spelling is read here: a poll that DRF held would keep a thread that enrolling needs."""
    typed = dict(parse_qsl(call.scope["query_string"].decode("latin-1"), keep_blank_values=True))
    after, wait, nonce = typed.get("after", ""), typed.get("wait", ""), typed.get("nonce", "")
    if _AFTER.fullmatch(after) and _WAIT.fullmatch(wait) and (not nonce or NONCE.fullmatch(nonce)):
        return int(after) if after else None, float(wait or 0), nonce
    query = FeedQuery(data={name: value for name, value in typed.items() if value.strip()})
    if not query.is_valid():
        return None
    return query.validated_data["after"], query.validated_data["wait"], query.validated_data["nonce"]
