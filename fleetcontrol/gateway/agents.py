"""The agents that a gateway serves: what the feed says of each, and what that means for its requests."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from fleetcontrol.gateway import log
from fleetcontrol.gateway.actions import UNKNOWN, Action
from fleetcontrol.gateway.interruptions import LONGEST_TEXT, Interruptions
from fleetcontrol.gateway.refusals import STOPPED, Refusal
from fleetcontrol.gateway.settings import route_name
from fleetcontrol.gateway.usage import Totals
from fleetcontrol.guard.counting import AGENT_TOTALS, Meter, UseReport
from fleetcontrol.guard.feed import (
    LONGEST_REASON,
    Answer,
    Pause,
    RecordState,
    View,
    is_count,
    lease_clock,
    split_records,
)
from fleetcontrol.guard.masking import clean_text, masked_text
from fleetcontrol.guard.narrowing import ANY_TOOL, ANYTHING, LONGEST_TOOL, MOST_TOOLS

if TYPE_CHECKING:
    from fleetcontrol.gateway.exchange import Exchange
    from fleetcontrol.gateway.provider_work import Work

MOST_OPEN = 4000
MOST_WAITING = 1000
MOST_BYTES = 256_000_000
MOST_BYTES_OF_STRANGERS = 32_000_000
RETRY_SECONDS = 5
MOST_NAMED = 5

Count = Annotated[int, Meta(ge=0, lt=2**53)]


class ListedKey(Struct):
    sha256: str
    expires_in: float | None = None


class Listed(Struct):
    """One agent in the feed."""

    id: Count
    worker_id: str
    state: RecordState
    stop_epoch: Count
    keys: list[ListedKey]
    fenced: bool
    revoked: bool
    routes: list[str] | None
    reason: str | None = None
    records: Any = ()  # The pauses that name only some of its actions.


class Report(NamedTuple):
    """One agent's state, and its totals since this process started."""

    id: int
    enforced_epoch: int
    open: int
    at_provider: int
    waiting: int
    requests: int
    refused: int
    input_tokens: int
    output_tokens: int
    usd_micros: int
    unpriced: int
    tools: tuple[str, ...]
    in_flight: tuple[tuple[str, str, float], ...]  # In a halt, some of `open`: the kind, the words, and since when.

    def as_sent(self) -> dict[str, Any]:
        now = time.monotonic()
        in_flight = [
            {"kind": kind or "send", "description": masked_text(words, LONGEST_TEXT), "age": round(now - since, 1)}
            for kind, words, since in self.in_flight
        ]
        return self._asdict() | {"in_flight": in_flight}


class Agent:
    def __init__(
        self, number: int, changed: Callable[[], None], cut_short: Interruptions, most_bytes: int = MOST_BYTES
    ) -> None:
        self.cut_short = cut_short
        self.id, self.name = number, f"#{number}"
        self.view = View()
        self.fenced = self.revoked = False
        self.routes: frozenset[str] | None = None
        self.keys: dict[str, float] = {}  # When each expires, by its digest.
        self.runs_until = -inf

        self.open: dict[Exchange, None] = {}
        self.waiting: dict[Exchange, None] = {}
        self.work: dict[Work, None] = {}
        self.room = most_bytes  # For request bodies in memory.
        self.requests = self.refused = 0
        self.totals = Totals()
        self.meter = Meter(lease_clock)
        self.changed = changed
        self._settling = False
        self._tools: tuple[str, ...] = ()
        self._noted = {"", ANY_TOOL, ANYTHING}
        self._records: Any = ()
        self._pauses: tuple[Pause, ...] | None = ()

    @property
    def in_halt(self) -> bool:
        """Whether someone may be waiting for what it has open to end."""
        return self.runs_until == -inf or bool(self.view.pauses)

    def takes(self, digest: str) -> bool:
        return not self.revoked and lease_clock() < self.keys.get(digest, -inf)

    def stop(self) -> Refusal | None:
        """Why all of this agent's requests are refused and cut, and its work cancelled, if they are."""
        view, now = self.view, lease_clock()
        if self.revoked or (self.keys and now >= max(self.keys.values())):
            return revoked()
        if view.heard and view.state == "stop":
            return Refusal(STOPPED, "stopped", f"This agent is stopped{_because(view)}", epoch=view.epoch)
        if self.fenced:
            return Refusal(STOPPED, "fenced", f"This agent is fenced{_because(view)}", epoch=view.epoch)
        if now >= view.forgotten_at:
            message = "The gateway has been out of contact with its server for so long that it acts as under a stop."
            return Refusal(STOPPED, "stopped", message, epoch=view.epoch)
        return None

    def delay(self, action: Action = UNKNOWN) -> Refusal:
        """Why a request has had to wait."""
        if self.view.heard and self.view.state == "pause":
            code, message = "paused", f"This agent is paused{_because(self.view)}"
        elif self.view.heard and (pause := self.view.pause_of(*action)):
            because = _because(replace(self.view, reason=pause.reason))
            code, message = "paused", f"Requests such as this one are paused{because}"
        else:
            code, message = "out_of_contact", "The gateway is out of contact with its server, so it passes nothing."
        return Refusal(503, code, message, epoch=self.view.epoch, retry_after=RETRY_SECONDS)

    def admit(self, exchange: "Exchange") -> None:
        """Pass the request on, refuse it, or have it wait. Passing it on and counting it as open are one step."""
        now, call = lease_clock(), exchange.call
        if now >= self.keys.get(exchange.digest, -inf):
            return exchange.refuse(revoked())
        if now >= self.runs_until and (stop := self.stop()):
            return exchange.refuse(stop)
        if self.routes is not None and (name := call.target.route.name) not in self.routes:
            return exchange.refuse(Refusal(403, "not_allowed", f"This agent's key does not open the route {name}."))
        if call.tools:
            self.note_tools(call.tools)
        if call.updates:
            call.action = self._action_of_task(call.target.route.name, call.updates) or call.action
        if (now >= self.runs_until and not (call.serves_open_work and self._is_busy())) or self._is_paused(exchange):
            return self.hold(exchange)
        if len(self.open) >= MOST_OPEN:
            return exchange.refuse(too_many(f"{MOST_OPEN:,} requests open"))
        self.open[exchange] = None
        self.requests += 1
        if call.arguments:
            self.meter.add_call(call.action.tool, call.arguments)
        if self.requests == 1:
            self.changed()
        return exchange.start()

    def hold(self, exchange: "Exchange") -> None:
        if exchange not in self.waiting and len(self.waiting) >= MOST_WAITING:
            exchange.refuse(self.delay(exchange.call.action))
        else:
            self.waiting[exchange] = None
            exchange.wait()

    def leave(self, exchange: "Exchange") -> None:
        self.waiting.pop(exchange, None)
        if self.open.pop(exchange, True) is None and self.in_halt:
            self.settle_soon()

    def note_tools(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._noted and len(self._tools) < MOST_TOOLS and len(name) <= LONGEST_TOOL:
                self._noted.add(name)
                self._tools += (masked_text(name, LONGEST_TOOL) or "?",)

    def settle_soon(self) -> None:
        """Have the server told that something has ended, once for all that end in this turn of the loop."""
        if not self._settling:
            self._settling = True
            asyncio.get_running_loop().call_soon(self._settle)

    def enforce(self) -> None:
        """Make all that is open or waiting obey the present state."""
        stop = self.stop()
        for exchange in [each for each in self.open if stop or not self.takes(each.digest)]:
            exchange.cut(stop or revoked())
        for work in self.work if stop else ():
            if stop and not work.record.cancelled:
                self._note_cancel(work, stop)
            work.cancel()
        running = lease_clock() < self.runs_until
        for exchange in list(self.waiting):
            if stop or (running and not self._is_paused(exchange)) or not self.takes(exchange.digest):
                self.admit(exchange)
        self._close_listeners()

    def receive(self, listed: Listed, answer: Answer, sent_at: float) -> None:
        """Take in this agent's entry, where `answer` is the gateway's own part of the same feed."""
        reason = clean_text(listed.reason or "", LONGEST_REASON)
        if listed.records != self._records:
            self._records, self._pauses = listed.records, _read_pauses(listed.records)
        state = "pause" if self._pauses is None and listed.state == "run" else listed.state
        pauses = self._pauses or ()
        answer = replace(answer, state=state, epoch=listed.stop_epoch, reason=reason, pauses=pauses, scope_state=None)
        before, trusted = (self.view.state, self.view.epoch), not self.view.why_untrusted(answer)
        self.view, self.name = self.view.after(answer, sent_at), clean_text(listed.worker_id, 200)
        self.fenced = listed.fenced or (self.fenced and not trusted)
        self.revoked = listed.revoked or (self.revoked and not trusted)
        if trusted:
            self.revoked |= not listed.keys
            self.routes = None if listed.routes is None else frozenset(map(route_name, listed.routes))
        if answer.live:
            keys = {key.sha256: inf if key.expires_in is None else sent_at + key.expires_in for key in listed.keys}
            self.keys = keys if trusted else {key: min(ends, keys.get(key, -inf)) for key, ends in self.keys.items()}
        runs = self.view.state == "run" and not (self.fenced or self.revoked)
        self.runs_until = self.view.lease_ends if runs else -inf
        if (self.view.state, self.view.epoch) != before:
            shown = "some requests paused" if self.view.state == "run" and self.view.pauses else self.view.state
            log.info("Agent %s: %s at epoch %d.", self.name, shown, self.view.epoch)
            self.changed()

    def revoke(self) -> None:
        self.revoked, self.keys, self.runs_until = True, {}, -inf

    def report(self, *, everything: bool = False) -> Report:
        """Under narrow pauses alone, `open` and `at_provider` count what those name, unless `everything` is asked."""
        totals, view = self.totals, self.view
        totals.settle()
        narrow = view.pauses and not (everything or self.fenced or self.revoked)
        work = [each for each in self.work if not narrow or view.halts(*each.record.action)]
        requests = [each for each in self.open if not narrow or view.halts(*each.call.action)]
        unfinished: list[Work | Exchange] = [*work, *(each for each in requests if each.work not in self.work)]
        return Report(
            self.id,
            self.view.ack_epoch,
            open=len(unfinished),
            at_provider=len(work),
            waiting=len(self.waiting),
            requests=self.requests,
            refused=self.refused,
            input_tokens=totals.input_tokens,
            output_tokens=totals.output_tokens,
            usd_micros=round(totals.usd * 10**6),
            unpriced=totals.unpriced,
            tools=self._tools,
            in_flight=tuple(map(_named, unfinished[:MOST_NAMED])) if view.halted else (),
        )

    def use(self, report: Report) -> UseReport | None:
        """What the server has not confirmed of the totals in a report, and of its repeated calls."""
        for name in AGENT_TOTALS:
            self.meter.raise_to(name, getattr(report, name))
        return self.meter.report()

    def _note_cancel(self, work: "Work", stop: Refusal) -> None:
        # One whose request was open has been listed with that.
        if not work.is_listed:
            self.cut_short.add(self, work.subject, stop, was_open=True, was_sent=True)

    def _is_paused(self, exchange: "Exchange") -> bool:
        return bool(self.view.pauses and self.view.pause_of(*exchange.call.action))

    def _action_of_task(self, route: str, task_id: object) -> Action | None:
        """Input for a task sets its tool going again. Two sessions may have a task of one id."""
        found = {each.record.action for each in self.work if (each.record.route, each.record.id) == (route, task_id)}
        return found.pop() if len(found) == 1 else None

    def _is_busy(self) -> bool:
        """Whether it has something open that a pause lets finish."""
        return bool(self.work) or any(not (each.call.listens or each.call.serves_open_work) for each in self.open)

    def _settle(self) -> None:
        self._settling = False
        self._close_listeners()
        self.changed()

    def _close_listeners(self) -> None:
        """They never finish. They go last, since an open call's messages may come by them."""
        if self.view.state == "pause" and not self._is_busy():
            for exchange in [each for each in self.open if each.call.listens]:
                exchange.cut(self.delay())


class Agents:
    def __init__(self) -> None:
        self.news = asyncio.Event()  # Set when the server should be told at once.
        self.cut_short = Interruptions()
        self._by_id: dict[int, Agent] = {}
        self._by_key: dict[str, Agent] = {}
        self._contact_ends = -inf
        # Requests whose key is not known, but may be in the next answer of the feed.
        self.strangers = Agent(0, self.news.set, self.cut_short, MOST_BYTES_OF_STRANGERS)

    def all(self) -> Iterable[Agent]:
        return self._by_id.values()

    def highest_epoch(self) -> int:
        return max((agent.view.epoch for agent in self.all()), default=0)

    def in_contact(self) -> bool:
        return lease_clock() < self._contact_ends

    def with_id(self, number: int) -> Agent:
        if number not in self._by_id:
            self._by_id[number] = Agent(number, self.news.set, self.cut_short)
        return self._by_id[number]

    def with_key(self, digest: str) -> Agent:
        return self._by_key.get(digest, self.strangers)

    def receive(self, listed: list[Listed], answer: Answer, sent_at: float, *, trusted: bool) -> None:
        """`trusted` is the gateway's judgement of its own part of the feed, which is `answer`."""
        for entry in listed:
            if trusted or entry.id in self._by_id:
                agent = self.with_id(entry.id)
                agent.receive(entry, answer, sent_at)
                self._by_key.update(dict.fromkeys(agent.keys, agent))
        if answer.live:
            for number in self._by_id.keys() - {entry.id for entry in listed}:
                self._by_id[number].revoke()
        if trusted:
            self._contact_ends = sent_at + answer.lease_seconds
        self.enforce()
        for exchange in list(self.strangers.waiting):
            exchange.admit()

    def lose_contact(self) -> None:
        self._contact_ends = -inf
        for agent in self.all():
            agent.runs_until = -inf

    def enforce(self) -> None:
        for agent in self.all():
            if agent.open or agent.waiting or agent.work:
                agent.enforce()


def revoked() -> Refusal:
    return Refusal(401, "revoked", "This agent key has been revoked, or has expired.")


def unknown_key() -> Refusal:
    return Refusal(
        401, "unknown_key", "Give an agent key that this gateway serves as the API key. It starts with fca_."
    )


def too_many(what: str) -> Refusal:
    return Refusal(429, "too_many", f"This agent already has {what} at the gateway.", retry_after=1)


def _named(unfinished: "Work | Exchange") -> tuple[str, str, float]:
    subject = unfinished.subject
    return subject.action.kind, subject.description, unfinished.since


def _read_pauses(records: object) -> tuple[Pause, ...] | None:
    """None if any cannot be read, which makes a plain pause of it."""
    if not isinstance(records, list | tuple):
        return None
    if not all(isinstance(each, dict) and is_count(each.get("stop_epoch")) for each in records):
        return None
    pauses, others = split_records([{"state": "pause"} | each for each in records])
    return None if others else pauses


def _because(view: View) -> str:
    return f" at epoch {view.epoch}: {view.reason}" if view.reason else f" at epoch {view.epoch}."
