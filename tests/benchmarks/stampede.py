"""A whole fleet enrolling at once, and coming back at once after `kill -9` of the server."""

import asyncio
import time
from collections import Counter

import uvloop

from fleetcontrol.guard.connection import Backoff
from tests.benchmarks.figures import Figure, default_server, progress
from tests.benchmarks.light_http import HttpConnection
from tests.benchmarks.our_fleet import OurWorker

LEASE = 60


class PatientWorker(OurWorker):
    """A light client with the guard's own back-off, time limits and reckoning of the lease."""

    def __init__(self, number):
        super().__init__(None, f"worker-{number}")
        self.asked_at, self.longest_gap, self.failures = None, 0, Counter()

    async def follow(self, port, join_token):
        backoff, wait = Backoff(), 0
        while True:
            try:
                async with asyncio.timeout(wait + LEASE / 6):
                    await self._read(port, join_token, wait)
            except OSError as failure:
                self.failures[type(failure).__name__] += 1
                self.close()
                # The light client raises a plain ConnectionError for a refusal, which comes with Retry-After.
                retry_after, wait = int(type(failure) is ConnectionError), 0
                await asyncio.sleep(backoff.next_delay(at_most=5, retry_after=retry_after))
            else:
                backoff.reset()
                wait = LEASE // 4 if time.monotonic() - self.asked_at < LEASE / 2 else 0

    async def _read(self, port, join_token, wait):
        self.connection = self.connection or await HttpConnection.open(port)
        if not self.token:
            await self.enrol(join_token)
        asking = time.monotonic()
        await self.poll(wait)
        self.longest_gap = max(self.longest_gap, time.monotonic() - (self.asked_at or asking))
        self.asked_at = asking

    def close(self):
        if self.connection:
            self.connection.close()
        self.connection = None


def stampede(options):
    with default_server() as server:
        return uvloop.run(asyncio.wait_for(_measure(server, options.workers[-1]), 600))


async def _measure(server, count):
    workers, token = list(map(PatientWorker, range(count))), server.join_token(scope := server.scope())
    started = time.monotonic()
    following = asyncio.gather(*(worker.follow(server.port, token) for worker in workers))
    try:
        enrolling = await _until_all_have_heard(workers, started)
        rows = server.get("/reconciliation", scope=scope, limit=1)["counts"]["running"]
        retries = sum(worker.failures.total() for worker in workers)
        # By then the oldest lease is as old as one gets.
        await asyncio.sleep(LEASE / 2 - enrolling % (LEASE / 4) - 1)
        progress("killing the server")
        killed = time.monotonic()
        await asyncio.to_thread(server.kill)
        await asyncio.to_thread(server.start)
        down = time.monotonic() - killed
        returning = await _until_all_have_heard(workers, killed) - down
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)
        for worker in workers:
            worker.close()
    leaving = await _sign_off(server.port, workers[::5])
    longest = max(worker.longest_gap for worker in workers)
    return [
        Figure(
            f"{count:,} enrol at once",
            f"{enrolling:.1f} s, {retries} retries, {rows:,} rows",
            "a row each",
            rows == count,
        ),
        Figure("all are back after a restart", f"{returning:.1f} s after it, which took {down:.1f} s"),
        Figure(f"{count // 5:,} sign off at once", f"{leaving:.1f} s", "within the guard's 3 s", leaving < 3),
        Figure("the most of a lease that was used", f"{longest:.1f} s", f"under {LEASE} s", longest < LEASE),
    ]


async def _sign_off(port, workers):
    connections = [await HttpConnection.open(port) for _ in workers]
    started = time.monotonic()
    calls = (
        each.call(b"DELETE /api/v1/workers/me", worker.token) for each, worker in zip(connections, workers, strict=True)
    )
    assert {status for status, _ in await asyncio.gather(*calls)} == {204}
    return time.monotonic() - started


async def _until_all_have_heard(workers, since):
    said = time.monotonic()
    while left := sum((worker.asked_at or 0) < since for worker in workers):
        if time.monotonic() > said + 2:
            said = time.monotonic()
            progress(f"{left:,} have yet to hear the server")
        await asyncio.sleep(0.2)
    return time.monotonic() - since
