"""The board, `/reconciliation` and a pause, for a large fleet or a long history, beside a small and new one."""

import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from tests.benchmarks.figures import Figure, at_most, filled, folder, progress
from tests.benchmarks.fleet import until_idle
from tests.benchmarks.our_fleet import SCOPE
from tests.installation import Installation

PAGES = {
    "the overview": "/",
    "a scope's page": f"/scopes/{SCOPE}",
    "/reconciliation": f"/api/v1/reconciliation?scope={SCOPE}",
}


def read(options):
    largest = options.workers[-1]
    queries, seconds = _measure(options.rounds, (100, 0), (largest, 0))
    yield from _compared(seconds, f"at {largest:,} workers, over 100", 5)
    for name, page in PAGES.items():
        few, many = (each[page] for each in queries)
        yield Figure(f"{name}, queries", f"{many} and {few}", "the same", many == few)


def year(options):
    halts = options.workers[-1] // 10
    _, seconds = _measure(options.rounds, (100, 0), (100, halts))
    yield from _compared(seconds, f"after {halts:,} halts and {100 * halts:,} departed workers, over none", 1.25)


def _compared(seconds, how, limit):
    for name, (short, long) in seconds.items():
        yield at_most(f"{name} {how}", long / short, limit, f"{long * 1000:.0f} ms and {short * 1000:.0f} ms")


def _measure(rounds, *sizes):
    """A server for each count of workers and of past halts. They take turns, since a machine's speed drifts."""
    with ExitStack() as running:
        servers, queries = [Installation(running.enter_context(folder())) for _ in sizes], []
        for server, (count, past_halts) in zip(servers, sizes, strict=True):
            progress(f"storing {count * 100:,} acknowledgements of {count:,} workers, after {past_halts:,} halts")
            counted, cookie = filled(server, f"long_pause({SCOPE!r}, {count}, {list(PAGES.values())}, {past_halts=})")
            server.http.headers.update({"Authorization": f"Bearer {server.token}", "Cookie": cookie})
            queries.append(counted)
        processes = [process for server in servers for process in running.enter_context(server).processes()]
        calls = {name: partial(_show, page) for name, page in PAGES.items()} | {"a pause": _pause}
        return queries, {name: _seconds(call, servers, processes, rounds) for name, call in calls.items()}


def _show(page, server):
    server.http.get(server.url + page).raise_for_status()


def _pause(server):
    server.publish(SCOPE)


def _seconds(call, servers, processes, rounds):
    times = [[] for _ in servers]
    for _ in range(2 * rounds):
        for server, own in zip(servers, times, strict=True):
            until_idle(processes)
            started = time.perf_counter()
            call(server)
            own.append(time.perf_counter() - started)
    return list(map(median, times))
