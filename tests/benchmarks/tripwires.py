"""A busy fleet, whose every worker acts and spends all the time, with and without tripwires."""

import asyncio
import json
import random
import time
from contextlib import suppress

import uvloop

from fleetcontrol.guard.counting import RECEIPT_HEADER, REPORT_HEADER
from tests.benchmarks.figures import Figure, at_most, default_server, progress
from tests.benchmarks.fleet import cpu_seconds
from tests.benchmarks.light_http import HttpConnection
from tests.benchmarks.our_fleet import SCOPE, OurFleet, OurWorker

POLL_SECONDS, WARM_SECONDS = 15, 75
# A second's use of one worker.
RATES = {"actions:send": 1, "requests": 1, "tokens": 2000, "usd_micros": 5000}
_REPORT, _RECEIPT = REPORT_HEADER.encode() + b": %b\r\n", RECEIPT_HEADER.lower().encode() + b": "


class BusyWorker(OurWorker):
    """It reports when a guard would: on a poll once the server's pace allows that, and until then by a call."""

    def __init__(self, connection, worker_id, port):
        super().__init__(connection, worker_id)
        self.port, self.within, self.confirmed, self.calls = port, 0.25, 0, 0
        self.began = self.sent_at = time.monotonic()

    def report(self):
        self.sent_at = time.monotonic()
        reached = int(self.sent_at - self.began) + 1
        counts = {name: [self.confirmed * rate, reached * rate] for name, rate in RATES.items()}
        return reached, json.dumps({"instance": "0123456789abcdef01234567", "age": 0, "counts": counts}).encode()

    def take(self, reached, receipt):
        self.confirmed, self.within = max(self.confirmed, reached), json.loads(receipt)["within_seconds"]

    async def poll(self, wait=POLL_SECONDS):
        if not (wait <= self.within and self.sent_at + self.within < time.monotonic() + wait + 1):
            return await super().poll(wait)
        reached, report = self.report()
        line = b"GET /api/v1/feed?after=%d&wait=%d&nonce=0123456789abcdef" % (self.epoch, wait)
        _, answer = await self.connection.call(line, self.token, headers=_REPORT % report)
        if receipt := self.connection.head.partition(_RECEIPT)[2].partition(b"\r")[0]:
            self.take(reached, receipt)
        return json.loads(answer)

    async def call_when_due(self):
        while True:
            await asyncio.sleep(self.sent_at + self.within + random.uniform(0, 0.25) - time.monotonic())
            if time.monotonic() >= self.sent_at + self.within:
                reached, report = self.report()
                connection = await HttpConnection.open(self.port)
                status, receipt = await connection.call(b"POST /api/v1/usage", self.token, report)
                connection.close()
                assert status == 201, receipt
                self.calls += 1
                self.take(reached, receipt)


class BusyFleet(OurFleet):
    async def connect(self, number):
        worker = BusyWorker(await HttpConnection.open(self.server.port), f"worker-{number}", self.server.port)
        await worker.enrol(self.join_token)
        self._tasks.append(asyncio.create_task(worker.call_when_due()))
        return worker


def tripwires(options):
    count, seconds, cores = options.workers[-1], 60 * options.minutes, {}
    for name, fleet, wired in (
        ("uncounted", OurFleet, False),
        ("without", BusyFleet, False),
        ("with", BusyFleet, True),
    ):
        with default_server() as server:
            cores[name] = uvloop.run(_measure(fleet(count, server), seconds, wired=wired))
            progress(f"{name}: {cores[name]:.1%} of a core")
    label = f"{count:,} busy workers under four tripwires: the server's CPU"
    return [
        at_most(
            f"{label}, over that with none", cores["with"] / cores["without"], 1.1, f"{cores['with']:.1%} of a core"
        ),
        at_most(f"{label}, over that for workers that count nothing", cores["with"] / cores["uncounted"], 1.1),
        Figure(f"{count:,} workers that count nothing", f"{cores['uncounted']:.1%} of a core"),
    ]


async def _measure(fleet, seconds, *, wired):
    server, count = fleet.server, fleet.count
    # Each limit is four times the steady use.
    wires = [("actions", 240, 60, "worker"), ("usd", 72, 3600, "worker")]
    wires += [("tokens", 480_000 * count, 60, "scope"), ("requests", 14_400 * count, 3600, "scope")]
    for measure, limit, per_seconds, each in wires if wired else ():
        server.post("/tripwires", scope=SCOPE, measure=measure, limit=limit, per_seconds=per_seconds, each=each)
    async with fleet:
        await asyncio.sleep(WARM_SECONDS)
        before = cpu_seconds(fleet.servers())
        await asyncio.sleep(seconds)
        used = cpu_seconds(fleet.servers()) - before
        for task in fleet._tasks:
            with suppress(asyncio.InvalidStateError):
                task.result()
        if wired:
            figures = [each["figure"] for each in (await asyncio.to_thread(server.get, "/tripwires"))["results"]]
            confirmed = sum(worker.confirmed for worker in fleet.workers)
            assert figures[-1] >= confirmed >= count * seconds, (figures, confirmed)
            assert server.get("/epochs")["results"] == []
            progress(f"{confirmed:,} requests counted; {sum(each.calls for each in fleet.workers):,} calls to report")
    return used / seconds
