"""The clock of the lease. It counts system sleep, so that a laptop does not wake with its lease intact."""

import sys
import time
from collections.abc import Callable
from functools import partial

Clock = Callable[[], float]

if sys.platform == "linux":
    lease_clock: Clock = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    lease_clock: Clock = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    lease_clock: Clock = time.monotonic
