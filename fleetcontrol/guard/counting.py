"""Counting what a worker uses, in memory, until the server has it. The gateway and the server share this."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from math import inf
from numbers import Number
from typing import TypedDict

from fleetcontrol.guard.masking import masked_text
from fleetcontrol.guard.narrowing import KINDS

AGENT_TOTALS = ("requests", "refused", "input_tokens", "output_tokens", "usd_micros", "unpriced")
# Tool calls whose arguments are known, and so could be told to be repeats.
CALLS = "calls"
# A count's name is one of these, or "actions:KIND", or "repeats:" and a call's name.
PLAIN = (*AGENT_TOTALS, "tokens", CALLS)
# A poll may carry a report in the first, and its answer then has the second.
REPORT_HEADER, RECEIPT_HEADER = "Fleetcontrol-Usage", "Fleetcontrol-Usage-Receipt"
ACTIONS = {kind: f"actions:{kind}" for kind in KINDS}
LARGEST = 2**53 - 1
TOOL_IN_A_NAME = 60  # Characters.
CALLS_REMEMBERED = 1000
MOST_REPEATED = 50
_encode = json.JSONEncoder(sort_keys=True).encode


class UseReport(TypedDict):
    """Each count is a counter's value as last confirmed, and its value now. So sending it again adds nothing."""

    instance: str
    age: int
    counts: dict[str, tuple[int, int]]


def fingerprint(arguments: object) -> str:
    """A hash that is the same for the same arguments in any process. Empty unless JSON can hold them.

    Two objects' `repr` may be the same by chance, and that must never look like a loop.
    """
    if arguments is None:
        return ""
    try:
        text = _encode(arguments)
    except (TypeError, ValueError, RuntimeError):
        return ""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _is_an_amount(value: object) -> bool:
    try:
        return not isinstance(value, bool) and isinstance(value, Number) and 0 <= float(value) < inf  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return False


class Meter:
    """One process's counters for one worker. `on_first` is called by the first count that no report has."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.on_first: Callable[[], None] = lambda: None
        self._instance = os.urandom(12).hex()
        self._lock = threading.RLock()  # A signal handler may act while its thread is in here.
        self._counters: dict[str, list[int]] = {}
        self._sent: dict[str, int] = {}
        self._calls: dict[tuple[str, str], str] = {}
        self._repeats, self._micros_left = 0, 0.0
        self._last_at = clock()
        self.unsent_since: float | None = None

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            if (counter := self._counters.get(name)) is None:
                counter = self._counters[name] = [0, 0]
            counter[1] += amount
            self._last_at = self._clock()
            if self.unsent_since is None:
                self.unsent_since = self._last_at
                self.on_first()

    def add_spending(self, usd: float | None, tokens: int | None) -> None:
        """One request. With no dollars its cost is unknown, and not nothing."""
        for name, amount in (("usd", usd), ("tokens", tokens)):
            if amount is not None and not _is_an_amount(amount):
                raise ValueError(f"{name} must be a number from 0 up, and not {amount!r}.")
        with self._lock:
            self.add("requests")
            self.add("tokens", int(min(tokens or 0, LARGEST)))
            if usd is None:
                self.add("unpriced")
            else:
                # What is short of a millionth is carried over, since a million such calls do cost something.
                self._micros_left += float(min(usd, LARGEST)) * 10**6
                self._micros_left -= (micros := round(self._micros_left))
                self.add("usd_micros", max(micros, 0))

    def raise_to(self, name: str, total: int) -> None:
        """For a total that is kept elsewhere."""
        with self._lock:
            if (more := total - self._counters.get(name, (0, 0))[1]) > 0:
                self.add(name, more)

    def add_call(self, tool: str, hashed_arguments: str) -> None:
        """Count a tool call, and a repeat if the same one is among the latest."""
        call = tool, hashed_arguments
        with self._lock:
            self.add(CALLS)
            if (name := self._calls.pop(call, None)) is not None:
                name = name or f"repeats:{masked_text(' '.join(tool.split()), TOOL_IN_A_NAME)}#{hashed_arguments}"
                self._add_repeat(name)
            elif len(self._calls) >= CALLS_REMEMBERED:
                del self._calls[next(iter(self._calls))]
            self._calls[call] = name or ""

    def report(self) -> UseReport | None:
        """All that the server has not confirmed, which now counts as sent."""
        with self._lock:
            counts = {name: (low, min(high, LARGEST)) for name, (low, high) in self._counters.items() if low < high}
            self._sent, self.unsent_since = {name: high for name, (_, high) in counts.items()}, None
            age = int(self._clock() - self._last_at)
        return UseReport(instance=self._instance, age=age, counts=counts) if counts else None

    def confirm(self, report: UseReport) -> None:
        with self._lock:
            for name, (_, high) in report["counts"].items():
                if report["instance"] == self._instance and (counter := self._counters.get(name)):
                    counter[0] = max(counter[0], high)
                    if counter[0] >= counter[1] and name.startswith("repeats:"):
                        del self._counters[name]
                    elif counter[0] == LARGEST:
                        self._start_anew()

    def send_again(self) -> None:
        """A report may not have arrived."""
        with self._lock:
            self._sent = {}
            if self.unsent_since is None and any(low < high for low, high in self._counters.values()):
                self.unsent_since = self._last_at

    def has_unsent(self, amounts: Mapping[str, float]) -> bool:
        """Whether so much of any of these is unsent. A name with no colon stands for the sum of all of its sort."""
        unsent: dict[str, int] = {}
        with self._lock:
            for name, (low, high) in self._counters.items():
                amount, sort = high - max(low, self._sent.get(name, 0)), name.partition(":")[0]
                for each in {name, sort}:
                    unsent[each] = unsent.get(each, 0) + amount
        return any(unsent.get(name, 0) >= amount for name, amount in amounts.items())

    def _add_repeat(self, name: str) -> None:
        if name not in self._counters:
            waiting = {each: high - low for each, (low, high) in self._counters.items() if each.startswith("repeats:")}
            if len(waiting) >= MOST_REPEATED:
                del self._counters[min(waiting, key=waiting.__getitem__)]
            # Above any value that an earlier counter of this name reached, which the server may still remember.
            self._counters[name] = [self._repeats, self._repeats]
        self._repeats += 1
        self.add(name)

    def _start_anew(self) -> None:
        """An absurd amount has filled a counter. The others keep what is not confirmed."""
        self._instance, self._sent = os.urandom(12).hex(), {}
        self._counters = {name: [0, high - low] for name, (low, high) in self._counters.items() if low < LARGEST}
