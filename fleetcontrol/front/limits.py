"""How much a caller may ask of a server process: the size and pace of bodies, and each worker's rate of calls."""

import asyncio
import time

from django.conf import settings

from fleetcontrol.api.parsing import too_large
from fleetcontrol.front.callers import STRANGER, Callers
from fleetcontrol.front.http import GATE, Call, Paths, Receive, Route, read_poll
from fleetcontrol.front.scheduling import Timers
from fleetcontrol.scopes.tokens import prefix_of
from fleetcontrol.validation.refusals import Flooding, Invalid, TooSlow, Unavailable

PATIENCE_SECONDS = 10
# A client that is still sending when the connection closes may never see the refusal.
_DISCARDED_AT_MOST = 16 * 1024 * 1024
# Any decision or plain acknowledgement is smaller, so no crowd of large bodies can keep one out.
_ALWAYS_TAKEN = 32 * 1024
_HELD_AT_MOST = 64 * 1024 * 1024
CALLS_PER_SECOND = 50
CALLS_AT_ONCE = 500
BYTES_PER_CALL = 2048
# One whose caller has gone counts until its time is up, so there is room for many more than a guard needs.
HELD_POLLS = 32
# A worker that asks again at once would otherwise take all the server's time with being refused.
REFUSING_SECONDS = 0.25
_TIDY_SECONDS = 5
_WORKER = prefix_of("worker")


class Bodies:
    """The request bodies that one process holds, from their first byte until they are answered."""

    def __init__(self, timers: Timers) -> None:
        self._timers, self._held = timers, 0

    async def read(self, call: Call, receive: Receive) -> None:
        """Fill in its body. Call `release` afterwards, however this ends."""
        chunks, size, more, kept, largest = [], 0, True, True, settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        task = asyncio.current_task()
        assert task
        due = self._timers.call(task.cancel, after=PATIENCE_SECONDS)
        try:
            while more and size <= _DISCARDED_AT_MOST:
                message = await receive()
                if message["type"] != "http.request":
                    raise Invalid("The connection closed before the body had arrived.")
                size, more = size + len(message.get("body", b"")), message.get("more_body", False)
                if kept := kept and (size <= _ALWAYS_TAKEN or (size <= largest and self._take_room(call, size))):
                    chunks.append(message.get("body", b""))
                else:
                    chunks.clear()
                    self.release(call)
        except asyncio.CancelledError:
            if task.cancel in due or task.uncancel():
                raise
            raise TooSlow(f"A request's body must arrive within {PATIENCE_SECONDS} seconds.") from None
        finally:
            due.discard(task.cancel)
        if not kept:
            raise too_large() if size > largest else Unavailable("Too many large bodies are arriving. Try again.")
        call.body = b"".join(chunks)

    def release(self, call: Call) -> None:
        self._held, call.room = self._held - call.room, 0

    def _take_room(self, call: Call, size: int) -> bool:
        self._held, call.room = self._held - call.room + size, size
        return self._held <= _HELD_AT_MOST


class Rate:
    """A limit on calls a second, by token, so that nobody can use up another's."""

    def __init__(
        self, refusal: str = f"A worker may make {CALLS_PER_SECOND} such calls a second.", share: int = 1
    ) -> None:
        self._refusal, self._per_second = refusal, CALLS_PER_SECOND * share
        self._rested_at: dict[int, float] = {}
        self._tidy_at = 0.0

    def spend(self, secret: str, size: int) -> None:
        """Count a call, or refuse it. A large body counts as many, but only against later calls."""
        now, key = time.monotonic(), hash(secret)
        rested_at = max(self._rested_at.get(key, now), now)
        if rested_at - now >= CALLS_AT_ONCE / CALLS_PER_SECOND:
            raise Flooding(f"{self._refusal} Wait, and try again.")
        self._rested_at[key] = rested_at + (1 + size // BYTES_PER_CALL) / self._per_second
        if now > self._tidy_at:
            self._rested_at = {key: at for key, at in self._rested_at.items() if at > now}
            self._tidy_at = now + _TIDY_SECONDS


class Allowance:
    """Each worker's limits. The gate has none, since an attempt may be evidence; nor has enrolling, for swarms."""

    def __init__(self, paths: Paths, callers: Callers) -> None:
        self._callers = callers
        self._families = Rate(
            "A worker and its descendants may send 200 KB a second in long acknowledgements.", share=2
        )
        self._feed, self._gateway_feed, self._free = paths.feed, paths.gateway_feed, (GATE, paths.enrol)
        # A worker that floods any other route can still hear a stop, and sign off.
        self._rates, self._other = dict.fromkeys([paths.feed, paths.gateway_feed, paths.sign_off], Rate()), Rate()
        # One call speaks for up to thousands of agents.
        self._rates[paths.gateway_acks] = Rate("A gateway may send 1 MB of acknowledgements a second.", share=10)
        self._rates[paths.usage] = Rate()
        self._held: dict[str, int] = {}

    def admit(self, call: Call, route: Route) -> bool:
        """Refuse a worker that floods. True for a poll that may be held, which counts until `end_poll`."""
        if route in self._free or not call.secret.startswith(_WORKER):
            return False
        self._rates.get(route, self._other).spend(call.secret, len(call.body))
        if route != self._gateway_feed and not (route == self._feed and (poll := read_poll(call)) and poll.wait):
            return False
        if (count := self._held.get(call.secret, 0)) >= HELD_POLLS:
            raise Flooding(f"A worker may have {HELD_POLLS} polls waiting. One is enough.")
        self._held[call.secret] = count + 1
        return True

    async def admit_long_ack(self, call: Call) -> None:
        """Count a long acknowledgement against the worker's whole family. A bare claim never counts."""
        if (family := await self._callers.identify(call)) != STRANGER:
            self._families.spend(family, len(call.body) - BYTES_PER_CALL)

    def end_poll(self, call: Call) -> None:
        if count := self._held.pop(call.secret) - 1:
            self._held[call.secret] = count
