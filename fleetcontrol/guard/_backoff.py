"""How long to wait before trying again."""

from random import SystemRandom

FIRST_DELAY = 0.1
LONGEST_RETRY_AFTER = 60.0

# Not the shared generator: a fleet that seeds it alike would retry in step.
_random = SystemRandom()


class Backoff:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._ceiling = FIRST_DELAY

    def next_delay(self, *, at_most: float, retry_after: float = 0) -> float:
        ceiling = min(self._ceiling, at_most)
        self._ceiling = ceiling * 2
        return min(retry_after, LONGEST_RETRY_AFTER) + _random.uniform(ceiling / 2, ceiling)
