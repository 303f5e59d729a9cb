"""One more narrow halt among many, against a plain pause of as many workers."""

import asyncio
import time
from statistics import median

import uvloop

from tests.benchmarks.figures import Figure, at_most, default_server, progress
from tests.benchmarks.light_http import HttpConnection
from tests.benchmarks.our_fleet import SCOPE, OurFleet, OurWorker
from tests.needs import eventually

IN_FORCE = 200
PLAIN = "fleet:plain"


class LabelledFleet(OurFleet):
    """Of every twenty workers, one has the label to be paused, and one is in a scope of its own for a plain pause.

    Each of the standing halts reaches a share of the others.
    """

    def __init__(self, count, server):
        super().__init__(count, server)
        self.plain_token = server.join_token(server.scope(PLAIN))

    async def connect(self, number):
        worker = OurWorker(await HttpConnection.open(self.server.port), f"worker-{number}")
        labels = {"version": "bad"} if number % 20 == 0 else {"version": "good", "shard": str(number // 20 % 1000)}
        await worker.enrol(self.plain_token if number % 20 == 1 else self.join_token, labels=labels)
        return worker


def narrowing(options):
    with default_server() as server:
        yield from uvloop.run(_measure(LabelledFleet(options.workers[-1], server), options.rounds))


async def _measure(fleet, rounds):
    server, reached = fleet.server, len(range(0, fleet.count, 20))
    async with fleet:
        for number in range(IN_FORCE):
            only = {"labels": {"shard": str(number)}} if number % 2 else {"workers": [f"worker-{20 * number + 2}"]}
            await asyncio.to_thread(server.publish, SCOPE, only=only)
        narrow, plain, woken = [], [], 0
        for number in range(1, rounds + 1):
            for times, scope, only in ((narrow, SCOPE, {"labels": {"version": "bad"}}), (plain, PLAIN, None)):
                seconds, others = await _round(fleet, scope, only, reached)
                times.append(seconds)
                woken += others
            progress(f"round {number}: narrow {narrow[-1]:.3f} s, plain {plain[-1]:.3f} s")
        await fleet.settle()
        started = time.perf_counter()
        await asyncio.to_thread(server.get, "/reconciliation", scope=SCOPE)
        reading = time.perf_counter() - started
    detail = f"{median(narrow):.3f} s and {median(plain):.3f} s"
    measure = f"{reached:,} of {fleet.count:,} hear a narrow pause beside {IN_FORCE} others, over a plain one"
    return [
        at_most(measure, median(narrow) / median(plain), 1.25, detail),
        Figure("other workers woken", str(woken), "0", woken == 0),
        Figure("/reconciliation with those halts in force", f"{reading:.2f} s"),
    ]


async def _round(fleet, scope, only, reached):
    """The seconds until all that it reaches have heard, and how many more answers came than that."""
    await fleet.settle()
    started, before = time.perf_counter(), sum(map(len, fleet.heard.values()))
    epoch = (await asyncio.to_thread(fleet.server.publish, scope, only=only))["stop_epoch"]
    await asyncio.to_thread(eventually, lambda: len(fleet.acknowledged[epoch]) >= reached, 120)
    await fleet.settle()
    others = sum(map(len, fleet.heard.values())) - before - reached
    await asyncio.to_thread(fleet.server.publish, scope, "run", only=only, seen_epoch=epoch)
    return max(fleet.heard[epoch]) - started, others
