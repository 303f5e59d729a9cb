"""The clock of the lease. It counts system sleep, so that a laptop does not wake with its lease intact."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

Clock = Callable[[], float]

if sys.platform == "linux":
    lease_clock: Clock = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    lease_clock: Clock = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    lease_clock: Clock = time.monotonic


def sleep_for_good() -> NoReturn:
    """For a thread of gevent's, which lives on in a forked child. There it may neither go on nor end cleanly."""
    while True:
        time.sleep(86_400)
