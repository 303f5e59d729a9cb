"""How long workers take to hear a pause and be accounted for: `python -m tests.benchmarks.hearing [WORKERS]`."""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import uvloop

from tests.crowd import LightWorker, declare_crowd
from tests.installation import Installation

ROUNDS = 5
SETTLING_SECONDS = 3


async def one_record(workers, after, publish):
    """The seconds from sending it until the last worker holds it, and until the last acknowledgement is durable."""

    async def follow(worker):
        while (feed := await worker.poll(after))["stop_epoch"] == after:
            pass
        heard = time.perf_counter()
        await worker.acknowledge(feed)
        return heard, time.perf_counter()

    following = asyncio.gather(*map(follow, workers))
    await asyncio.sleep(SETTLING_SECONDS)
    sent = time.perf_counter()
    await asyncio.to_thread(publish)
    return [max(times) - sent for times in zip(*await following, strict=True)]


async def measure(server, tokens):
    workers, rounds = [LightWorker(server.port, token) for token in tokens], []
    for number in range(ROUNDS):
        rounds.append(await one_record(workers, 2 * number, lambda: server.publish("crowd")))
        print("round {}: heard in {:.2f} s, accounted for in {:.2f} s".format(number + 1, *rounds[-1]), flush=True)
        assert server.get("/reconciliation", scope="crowd")["counts"]["claimed"] == len(workers)
        await one_record(workers, 2 * number + 1, lambda: server.resume("crowd"))
    print("median: heard in {:.2f} s, accounted for in {:.2f} s".format(*map(median, zip(*rounds, strict=True))))
    print(f"the server has {sum(process.num_threads() for process in server.processes())} threads")


def main(count=1000):
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    with tempfile.TemporaryDirectory() as folder, Installation(Path(folder)) as server:
        tokens = declare_crowd(server, server.scope("crowd"), int(count))
        uvloop.run(asyncio.wait_for(measure(server, tokens), 600))


if __name__ == "__main__":
    main(*sys.argv[1:])
