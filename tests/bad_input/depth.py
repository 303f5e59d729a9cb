"""How hard these tests try. CI takes a small seeded sample, and `make fuzz` a large one."""

import os
import random
from collections import Counter

import hypothesis

DEPTH = int(os.environ.get("FLEETCONTROL_TEST_FUZZ") or 0)
LONG = DEPTH > 0
SEED = int(os.environ.get("FLEETCONTROL_TEST_SEED") or 0)
ALL = 10**6
TALLY = Counter()


def chance(*about):
    """The same for one subject, whichever other tests run."""
    return random.Random(f"{SEED} {about}")


def some(items, quick, long, *about):
    items = list(items)
    return chance(*about).sample(items, min(long * DEPTH or quick, len(items)))


def examples(quick, long, **settings):
    """Put it above `@given`."""
    limited = hypothesis.settings(max_examples=long * DEPTH or quick, **settings)
    return lambda test: hypothesis.seed(SEED)(limited(test))
