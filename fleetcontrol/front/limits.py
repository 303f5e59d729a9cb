"""How much a worker may ask of a server process."""

import time

from fleetcontrol.front.callers import STRANGER, Callers
from fleetcontrol.front.http import GATE, Call, Paths
from fleetcontrol.scopes.tokens import prefix_of
from fleetcontrol.validation.refusals import Flooding

CALLS_PER_SECOND = 50
CALLS_AT_ONCE = 500
BYTES_PER_CALL = 2048
# The server may not know that a caller has gone, so there is room for many more than a guard needs.
HELD_POLLS = 32
# A worker that asks again at once would otherwise take all the server's time with being refused.
REFUSING_SECONDS = 0.25
_TIDY_SECONDS = 5
_WORKER = prefix_of("worker")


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
        self._gateway_feed, self._free = paths.gateway_feed, {GATE, paths.enrol}
        # A worker that floods any other route can still hear a stop, and sign off.
        self._rates, self._other = dict.fromkeys([paths.feed, paths.gateway_feed, paths.sign_off], Rate()), Rate()
        # One call speaks for up to thousands of agents.
        self._rates[paths.gateway_acks] = Rate("A gateway may send 1 MB of acknowledgements a second.", share=10)
        self._rates[paths.usage] = Rate()
        self._held: dict[str, int] = {}

    def admit(self, call: Call) -> bool:
        """Refuse a worker that floods. True for a poll that may be held, which counts until `end_poll`."""
        if (route := call.route) in self._free or not call.secret.startswith(_WORKER):
            return False
        self._rates.get(route, self._other).spend(call.secret, len(call.body))
        if route != self._gateway_feed and not (call.poll and call.poll.wait):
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
