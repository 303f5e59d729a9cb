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


async def second_publish(fleet, rounds, burst):
    """The seconds for a stop that follows a pause. Each round sends it later in the `burst` seconds of answers."""

    def pause_then_stop(delay):
        sent, _, _ = timed_publish(fleet, "pause")
        time.sleep(max(sent + delay - time.perf_counter(), 0))
        return timed_publish(fleet, "stop")

    results = []
    for number in range(rounds):
        await one_round(fleet, "run")
        await fleet.settle()
        _, epoch, seconds = await asyncio.to_thread(pause_then_stop, delay := burst * (number + 0.5) / rounds)
        await fleet.accounted_for(epoch)
        results.append(seconds)
        progress(f"{fleet.name}, a second publish {delay:.2f} s after the first: {seconds:.3f} s")
    return results
