"""The same rounds on two server processes, PostgreSQL, Redis and Celery."""

from contextlib import ExitStack

import uvloop

from tests.benchmarks.figures import Figure, folder
from tests.benchmarks.halting import halting
from tests.benchmarks.our_fleet import OurFleet
from tests.stack.conftest import Stack


def on_the_stack(options):
    async def measure(fleet):
        async with fleet:
            return await halting(fleet, options.rounds)

    for count in options.workers[-2:]:
        with folder() as path, ExitStack() as running:
            stack = Stack(path, running)
            stack.wait_until_swept_by("celery")
            found = uvloop.run(measure(OurFleet(count, stack.server, stack.other)))
        yield Figure(
            f"two servers on PostgreSQL, {count:,} workers", f"hear {found.hear:.2f} s, account {found.account:.2f} s"
        )
