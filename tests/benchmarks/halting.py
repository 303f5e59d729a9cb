"""Rounds of a pause: how long until the workers hold it, and until their acknowledgements are durable."""

import asyncio
import math
import time
from dataclasses import dataclass
from statistics import median

from tests.benchmarks.figures import progress


@dataclass
class Halting:
    """Medians, in seconds and megabytes."""

    hear: float
    account: float
    publish: float
    memory: float


def timed_publish(fleet, state):
    sent = time.perf_counter()
    return sent, fleet.publish(state), time.perf_counter() - sent


async def one_round(fleet, state="pause"):
    await fleet.settle()
    sent, epoch, publishing = await asyncio.to_thread(timed_publish, fleet, state)
    await fleet.accounted_for(epoch)
    heard = sorted(fleet.heard[epoch])[math.ceil(0.99 * fleet.count) - 1]
    return heard - sent, max(fleet.acknowledged[epoch]) - sent, publishing, fleet.memory()


async def halting(fleet, rounds):
    """A resume, which is not timed, comes before each pause."""
    results = []
    for number in range(1, rounds + 1):
        await one_round(fleet, "run")
        results.append(await one_round(fleet))
        assert await asyncio.to_thread(fleet.stored) == fleet.count
        hear, account, _, memory = results[-1]
        label = f"{fleet.name}, {fleet.count:,} workers, round {number}"
        progress(f"{label}: hear {hear:.3f} s, account {account:.3f} s, {memory:.0f} MB")
    return Halting(*map(median, zip(*results, strict=True)))


async def second_publish(fleet, rounds):
    """The median seconds for a stop that is sent when half the fleet has sent its acknowledgement of a pause."""

    def stop_in_the_burst(pause):
        while len(fleet.heard[pause]) < fleet.count / 2:
            time.sleep(0.002)
        return timed_publish(fleet, "stop")

    results = []
    for number in range(1, rounds + 1):
        await one_round(fleet, "run")
        await fleet.settle()
        stopping = asyncio.create_task(asyncio.to_thread(stop_in_the_burst, fleet.epoch + 1))
        await asyncio.to_thread(fleet.publish, "pause")
        _, epoch, seconds = await stopping
        await fleet.accounted_for(epoch)
        results.append(seconds)
        progress(f"{fleet.name}, a second publish, round {number}: {seconds:.3f} s")
    return median(results)
