"""Outcomes on their way to the server."""

import json
import threading
from collections import OrderedDict
from itertools import count, islice
from typing import Any, NamedTuple

from fleetcontrol.guard._answers import masked_text
from fleetcontrol.guard._masking import mask_secrets
from fleetcontrol.guard._outcome import Outcome

LONGEST_TEXT = 500
MOST_IN_AN_ACK = 1000
LARGEST_ACK = 800_000
LARGEST_BACKLOG = 8_000_000


class Batch(NamedTuple):
    keys: list[int]
    dropped: int
    outcomes: list[dict[str, Any]]


class Unreported:
    """An outcome stays until the server has stored it. When there is no room the oldest go, and that is reported."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: OrderedDict[int, str] = OrderedDict()
        self._keys = count()
        self._size = self._dropped = 0
        self._most = MOST_IN_AN_ACK - 1
        self.expected: set[object] = set()  # Tasks under way, whose outcomes a sign-off gives a moment to arrive.

    def __len__(self) -> int:
        return len(self._texts) + bool(self._dropped)

    def add(self, outcome: Outcome) -> None:
        reason = f"Partial result. {outcome.reason}" if outcome.partial else outcome.reason
        task, reason = masked_text(outcome.task, LONGEST_TEXT), masked_text(reason, LONGEST_TEXT)
        effects = [mask_secrets(effect) for effect in outcome.effects]
        text = json.dumps({"task": task, "outcome": outcome.state, "reason": reason, "effects": effects})
        with self._lock:
            self._texts[next(self._keys)] = text
            self._size += len(text)
            while self._size > LARGEST_BACKLOG:
                self._dropped += self._remove(next(iter(self._texts)))

    def batch(self) -> Batch:
        with self._lock:
            batch, room = Batch([], self._dropped, []), LARGEST_ACK
            for key, text in islice(self._texts.items(), self._most):
                if (room := room - len(text)) < 0:
                    break
                batch.keys.append(key)
                batch.outcomes.append(json.loads(text))
        if batch.dropped:
            reason = "They could not be delivered, and the worker had to drop them."
            batch.outcomes.append({"task": f"{batch.dropped} other tasks", "outcome": "unreported", "reason": reason})
        return batch

    def delivered(self, batch: Batch) -> None:
        with self._lock:
            # One that was dropped while on its way arrived after all.
            self._dropped -= batch.dropped + sum(not self._remove(key) for key in batch.keys)
            self._dropped = max(self._dropped, 0)

    def refused(self, batch: Batch) -> None:
        """A proxy may allow smaller bodies than the server does."""
        with self._lock:
            self._most = max(len(batch.keys) // 4, 1)
            if len(batch.keys) == 1:
                self._dropped += self._remove(batch.keys[0])

    def _remove(self, key: int) -> bool:
        text = self._texts.pop(key, "")
        self._size -= len(text)
        return bool(text)
