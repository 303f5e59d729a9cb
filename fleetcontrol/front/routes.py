"""The usual cases of the workers' routes. Each returns None for anything else, and DRF answers."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import msgspec
from django.db import Error
from rest_framework.exceptions import ValidationError

from fleetcontrol.api.authentication import Caller, identify
from fleetcontrol.api.errors import too_busy
from fleetcontrol.api.feed import STORED, GatewayFeedQuery, body_to_serve
from fleetcontrol.api.gate import ALLOWED
from fleetcontrol.api.parsing import MAX_DEPTH, check_object
from fleetcontrol.api.workers import NewWorker, show_enrolment
from fleetcontrol.audit import clock
from fleetcontrol.front.batches import CONTACTS_PER_BATCH, Batches, Contacts, DatabaseThread, note_returns
from fleetcontrol.front.http import JSON, Answer, Call, read_query
from fleetcontrol.front.scheduling import Scheduler
from fleetcontrol.front.usage import Reports
from fleetcontrol.front.view import View
from fleetcontrol.guard.counting import RECEIPT_HEADER, REPORT_HEADER
from fleetcontrol.guard.settings import pasted_token
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.scopes.tokens import prefix_of
from fleetcontrol.sweep.health import require_storage
from fleetcontrol.validation.refusals import Forbidden, Refusal, Unavailable
from fleetcontrol.verdicts.gate import TOKEN_HEADER, Attempt, ask_gate, describe_call, may_act
from fleetcontrol.workers.acks import Claim, store_acks
from fleetcontrol.workers.enrolment import Application, Enrolled, join_all, predecessors_of
from fleetcontrol.workers.gateways import GatewayFeed, note_read
from fleetcontrol.workers.leaving import sign_off_all
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import must_enrol_again

_bodies = msgspec.json.Decoder(dict[str, str | dict[str, str] | None])
# Cleaning the text of a larger acknowledgement would hold up the event loop.
_USUAL_BYTES = 16 * 1024
# More would wait for longer than a guard does, and be served when it had already asked again.
_JOINERS_WAITING = 2000
_claims = msgspec.json.Decoder(Claim)
_RECEIPT = RECEIPT_HEADER.lower().encode()
_STORED = Answer(201, msgspec.json.encode(STORED))
_SIGNED_OFF = Answer(204, b"")
_ALLOWED = Answer(200, msgspec.json.encode(ALLOWED))


def join_together(calls: Sequence[Call]) -> list[Answer | None]:
    """Enrol a batch of joiners. None for each that is unusual or refused, which DRF then answers."""
    shape, caller_with = NewWorker(), cache(identify)
    asked = [_read(call, shape, caller_with) for call in calls]
    usual = [each for each in asked if each]
    joined = join_all(usual) if usual else []
    outcomes, predecessors = (
        iter(joined),
        predecessors_of([each.worker for each in joined if isinstance(each, Enrolled)]),
    )
    return [_answer(next(outcomes), predecessors) if each else None for each in asked]


def _read(call: Call, shape: NewWorker, caller_with: Callable[[str], Caller]) -> tuple[Actor, Application] | None:
    try:
        caller, body = caller_with(call.secret), shape.run_validation(_bodies.decode(call.body))
        if caller.kind != TokenKind.JOIN or body.pop("follower"):
            return None
        return caller.actor, Application(caller.secret, **body)
    except (Refusal, ValidationError, ValueError, msgspec.DecodeError):
        return None


def _answer(outcome: Enrolled | Refusal, predecessors: Mapping[int, object]) -> Answer | None:
    if isinstance(outcome, Refusal):
        return None
    return Answer(201, msgspec.json.encode(show_enrolment(outcome, predecessors)))


def _gateway_hold(pk: int, after: str, wait: float, understands: bool) -> float:
    gateway = Worker.objects.select_related("scope").get(pk=pk)
    feed = GatewayFeed.of(gateway, understands=understands)
    note_read(gateway, feed, after)
    return feed.hold_seconds(after, wait)


class Routes:
    def __init__(self, scheduler: Scheduler) -> None:
        self.view = View(scheduler)
        self.contacts = Contacts()
        self._gateways = DatabaseThread("front-gateways")
        self.returns = Batches(note_returns, scheduler, at_most=CONTACTS_PER_BATCH)
        self.claims = Batches(store_acks, scheduler, at_most=1000)
        self.attempts = Batches(ask_gate, scheduler, at_most=250)
        self.joiners = Batches(join_together, scheduler, at_most=200)
        self.leavers = Batches(sign_off_all, scheduler, at_most=200)
        self.reports = Reports(scheduler)
        batches = (self.returns, self.claims, self.attempts, self.joiners, self.leavers, self.reports.batches)
        self.loops = (
            self.view.follow,
            self.view.follow_other_processes,
            self.contacts.run,
            *(each.run for each in batches),
        )

    async def enrol(self, call: Call) -> Answer | None:
        if len(call.body) > _USUAL_BYTES or not call.secret.startswith(prefix_of(TokenKind.JOIN)):
            return None
        if len(self.joiners) >= _JOINERS_WAITING:
            raise too_busy()
        answer = await self.joiners.submit(call)
        return Answer.refusing(answer) if isinstance(answer, Refusal) else answer

    async def sign_off(self, call: Call) -> Answer | None:
        if (found := await self.view.lookup(call.secret, fresh=False)) is None:
            return None
        refusal = await self.leavers.submit(found[0].pk)
        return Answer.refusing(refusal) if refusal else _SIGNED_OFF

    async def feed(self, call: Call) -> Answer | None:
        arrived, secret = time.monotonic(), call.secret
        if call.poll is None:
            return None
        after, wait, nonce, understands = call.poll

        found = await self.view.lookup(secret, fresh=False, understands=understands)
        is_back = found is not None and not found[1].halts and not self.contacts.saw_lately(found[0].pk)
        # Stored before it is told to run, or the sweep could forget it just as its lease begins.
        if found and is_back and (refusal := await self.returns.submit((found[0].pk, found[1].lease_seconds))):
            return Answer.refusing(refusal)
        if found and (is_back or not found[1].hold_seconds(after, wait)):
            # Another process may just have published. A worker that starts after that must not be told to run.
            found = await self.view.lookup(secret, fresh=True, understands=understands)
        if found is None or found[1].is_behind(after):
            return None
        self.contacts.saw(found[0].pk, first_lease := found[1].lease_seconds)
        carried = self.reports.gather(found[0].pk, report) if (report := call.header(REPORT_HEADER)) else None
        while (left := arrived + found[1].hold_seconds(after, wait) - time.monotonic()) > 0.001:
            await call.connection.unless_it_leaves(self.view.changed(found[0], left))
            if (found := await self.view.lookup(secret, fresh=False, understands=understands)) is None:
                # Not left to DRF, which would take this old poll for a new sign of life.
                return Answer.refusing(must_enrol_again())
        if found[1].lease_seconds > first_lease:
            self.contacts.saw(found[0].pk, found[1].lease_seconds)
        headers = b"%bfleetcontrol-nonce: %b\r\n" % (JSON, nonce) if nonce else JSON
        if carried and (receipt := carried[0].receipt(carried[1])):
            headers += b"%b: %b\r\n" % (_RECEIPT, receipt)
        return Answer(200, body_to_serve(found[1]), headers)

    async def usage(self, call: Call) -> Answer | None:
        if (found := await self.view.lookup(call.secret, fresh=False)) is None:
            return None
        receipt = await self.reports.store(found[0].pk, call.body)
        return Answer.refusing(receipt) if isinstance(receipt, Refusal) else Answer(201, receipt) if receipt else None

    async def gateway_feed(self, call: Call) -> Answer | None:
        """Park a gateway's poll, so that it holds no thread. DRF then answers it, with no wait of its own."""
        arrived, query = time.monotonic(), read_query(call, GatewayFeedQuery)
        while query and query["wait"] and (found := await self.view.lookup(call.secret, fresh=False)):
            change = self.view.next_change
            try:
                seconds = await self._gateways.run(
                    _gateway_hold, found[0].pk, query["after"], query["wait"], query["understands"]
                )
                async with asyncio.timeout(arrived + seconds - time.monotonic()):
                    await call.connection.unless_it_leaves(asyncio.ensure_future(change.wait()))
            except (TimeoutError, Refusal, Error):
                break
            if time.monotonic() >= arrived + seconds:
                break
        call.query += b"&wait=0" if query else b""
        return None

    async def acks(self, call: Call) -> Answer | None:
        if len(call.body) > _USUAL_BYTES or (found := await self.view.lookup(call.secret, fresh=False)) is None:
            return None
        try:
            claim = _claims.decode(call.body)
            if call.body.count(b"[") + call.body.count(b"{") > MAX_DEPTH:
                check_object(msgspec.json.decode(call.body))
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
        refusal = await self.claims.submit((found[0].pk, claim))
        return Answer.refusing(refusal) if refusal else _STORED

    async def gate(self, call: Call) -> Answer | None:
        """Allow from memory. A refusal is checked with the database, since memory may not have heard of a resume."""
        # Before any wait, during which the proxy may give up and the worker say that it has stopped.
        arrived = clock.now()
        if (
            found := await self.view.lookup(pasted_token(call.header(TOKEN_HEADER)) or call.secret, fresh=False)
        ) is None:
            return None
        known, feed = found
        self.contacts.saw(known.pk)
        if not may_act(feed.state, gate_closed=known.gate_closed):
            refusal = await self.attempts.submit(Attempt(known.pk, arrived, describe_call(call.header)))
            if isinstance(refusal, Unavailable):
                refusal = Forbidden("This worker was halted or fenced when the server last read its database.")
            if refusal:
                return Answer.refusing(refusal)
        require_storage()
        return _ALLOWED
