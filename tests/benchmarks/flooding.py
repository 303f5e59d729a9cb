"""A halt while one worker floods. Run as a module, this is that worker."""

import asyncio
import json
import subprocess
import sys
from collections import Counter

import uvloop

from tests.benchmarks.figures import Figure, default_server
from tests.benchmarks.fleet import claim
from tests.benchmarks.halting import halting
from tests.benchmarks.light_http import HttpConnection
from tests.benchmarks.our_fleet import OurFleet

CONNECTIONS = 200
_LONGEST_FLOOD = 300


def flood(options):
    with default_server() as server:
        return uvloop.run(_measure(server, min(options.workers[-1], 1000), options.rounds))


async def _measure(server, count, rounds):
    async with OurFleet(count, server) as fleet:
        calm = await halting(fleet, rounds)
        token = server.enrol(server.scope(), "flooder")["token"]
        command = [sys.executable, "-m", __name__, str(server.port), token]
        flooder = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        fleet.settle = lambda: asyncio.sleep(2)
        flooded = await halting(fleet, rounds)
        flooder.stdin.close()
        statuses = json.loads((await flooder.communicate())[0])
    refused = statuses.get("429", 0)
    return [
        Figure(
            "a flooding worker's calls that got 429", f"{refused:,} of {sum(statuses.values()):,}", "some", refused > 0
        ),
        *(
            Figure(
                f"beside it, {count:,} workers: {name}",
                f"{getattr(flooded, name):.3f} s ({getattr(calm, name):.3f} s without)",
            )
            for name in ("publish", "hear", "account")
        ),
    ]


async def _flood(port, token):
    """Half the connections acknowledge and half poll, each again at once, until standard input ends."""
    statuses = Counter()

    async def repeat(line, body):
        connection = await HttpConnection.open(port)
        for seq in range(sys.maxsize):
            statuses[(await connection.call(line, token, body(seq)))[0]] += 1

    calls = [
        (b"POST /api/v1/acks", lambda seq: claim("flooder", {"stop_epoch": 0, "state": "run"}, seq)),
        (b"GET /api/v1/feed?after=0&wait=30", lambda seq: b""),
    ]
    tasks = [asyncio.create_task(repeat(*call)) for call in calls * (CONNECTIONS // 2)]
    await asyncio.wait(
        [*tasks, asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))],
        timeout=_LONGEST_FLOOD,
        return_when=asyncio.FIRST_COMPLETED,
    )
    for task in tasks:
        task.cancel()
    print(json.dumps(statuses))


if __name__ == "__main__":
    uvloop.run(_flood(int(sys.argv[1]), sys.argv[2].encode()))
