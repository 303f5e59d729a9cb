"""A stop, once a second, on a server that is kept as busy as its other callers can make it."""

import asyncio
import itertools
import math
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from statistics import median

import msgspec
import uvloop

from tests.benchmarks.figures import at_most, filled, folder, progress
from tests.benchmarks.halting import timed_publish
from tests.benchmarks.light_http import HttpConnection
from tests.benchmarks.our_fleet import SCOPE, OurFleet
from tests.benchmarks.plot import draw_bars
from tests.benchmarks.stampede import PatientWorker
from tests.installation import Installation
from tests.services.postgres import Postgres

BOARDS = 50
# After this long with no answer, a board greys out.
FRESH_SECONDS = 3.5


class Loads:
    """Each runs until it is cancelled, and counts in `done` what the server has done for it."""

    def __init__(self, server, cookies, joiners):
        self.server, self.cookies, self.joiners = server, cookies, joiners
        self.done, self.gaps, self._numbers = set(), [], itertools.count()
        self.observer = server.post("/tokens", kind="observer", scope=server.scope("observed"))["token"].encode()
        server.enrol("observed")

    async def enrolment_storm(self):
        token = await asyncio.to_thread(lambda: self.server.join_token(self.server.scope()))
        workers = list(map(PatientWorker, range(self.joiners)))
        try:
            await asyncio.gather(*(worker.follow(self.server.port, token) for worker in workers))
        finally:
            self.done |= {"enrolment_storm" for worker in workers if worker.token}
            for worker in workers:
                worker.close()

    async def large_export(self):
        request = b"GET /api/v1/audit/export HTTP/1.0\r\nAuthorization: Bearer %b\r\n\r\n" % self.server.token.encode()
        while True:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
            with closing(writer):
                writer.write(request)
                assert b" 200 " in await reader.readline()
                while await reader.read(2**20):
                    self.done.add("large_export")

    async def open_boards(self):
        await asyncio.gather(*map(self._board, range(len(self.cookies))))

    async def activity_flood(self):
        await asyncio.gather(*(self._report() for _ in range(4)))

    async def _board(self, number):
        """As the page does: each second, unless it is still waiting. Half show the overview, and half the scope."""
        line = b"GET /scopes/%b" % SCOPE.encode() if number % 2 else b"GET /"
        headers = b"HX-Request: true\r\nCookie: %b\r\n" % self.cookies[number].encode()
        await asyncio.sleep(number / len(self.cookies))
        with closing(await HttpConnection.open(self.server.port)) as connection:
            heard = time.monotonic()
            try:
                while True:
                    asked = time.monotonic()
                    assert (await connection.call(line, b"", headers=headers))[0] == 200
                    self.gaps.append(time.monotonic() - heard)
                    heard = time.monotonic()
                    self.done.add("open_boards")
                    await asyncio.sleep(math.ceil(heard - asked) - (heard - asked))
            finally:
                self.gaps.append(time.monotonic() - heard)

    async def _report(self):
        with closing(await HttpConnection.open(self.server.port)) as connection:
            while True:
                event = {"at": datetime.now(UTC), "action": "sent", "worker_id": "worker"}
                body = msgspec.json.encode({"events": [event | {"id": str(next(self._numbers))} for _ in range(1000)]})
                assert (await connection.call(b"POST /api/v1/activity", self.observer, body))[0] == 201
                self.done.add("activity_flood")


EACH = ["enrolment_storm", "large_export", "open_boards", "activity_flood"]
MIXES = {name.replace("_", " "): [name] for name in EACH} | {"all four": EACH}


def pressure(options):
    largest, heard, gaps = options.workers[-1], {}, {}
    for database in ("SQLite", "PostgreSQL"):
        with folder() as path, ExitStack() as running:
            postgres = running.enter_context(Postgres(fsync="on")) if database == "PostgreSQL" else None
            server = Installation(path, postgres=postgres)
            cookies = filled(server, f"audience({BOARDS}, {10 * largest})")
            loads = Loads(running.enter_context(server), cookies, largest)
            found = uvloop.run(_measure(OurFleet(largest // 10, server), loads, 2 * options.rounds))
        heard[database], gaps[database] = {}, {}
        for mix, (answering, hearing, waits) in found.items():
            heard[database][mix] = max(hearing)
            detail = f"median {median(hearing):.2f}; answered within {max(answering):.2f}"
            yield at_most(f"{database}, {mix}: the slowest stop is heard, s", max(hearing), 1, detail)
            if waits:
                gaps[database][mix] = max(waits)
                yield at_most(f"{database}, {mix}: a board's longest wait, s", max(waits), FRESH_SECONDS)
    panels = [("The slowest stop is heard, s", 1, heard), ("A board's longest wait, s", FRESH_SECONDS, gaps)]
    draw_bars(options.plots / "performance-pressure.png", panels)


async def _measure(fleet, loads, stops):
    found = {}
    async with fleet:
        for mix, names in MIXES.items():
            await fleet.settle()
            loads.done, loads.gaps, times = set(), [], []
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(getattr(loads, name)()) for name in names]
                for _ in range(stops):
                    await asyncio.sleep(1)
                    times.append(await _stop(fleet))
                for task in tasks:
                    task.cancel()
            assert loads.done == set(names)
            found[mix] = *zip(*times, strict=True), loads.gaps
            progress(f"{mix}: " + " ".join(f"{answered:.2f}/{heard:.2f}" for answered, heard in times))
    return found


async def _stop(fleet):
    """The seconds until it is answered, and until 99% hold it."""
    sent, epoch, answered = await asyncio.to_thread(timed_publish, fleet, "stop")
    await fleet.accounted_for(epoch)
    return answered, sorted(fleet.heard[epoch])[math.ceil(0.99 * fleet.count) - 1] - sent
