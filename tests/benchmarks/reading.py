"""The board, `/reconciliation` and a pause, for a large fleet or a long history, beside a small and new one."""

import time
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
    small, large = _measure(100, options.rounds), _measure(largest, options.rounds)
    yield from _compared(small, large, f"at {largest:,} workers, over 100", 5)
    for name in PAGES:
        (few, _), (many, _) = small[name], large[name]
        yield Figure(f"{name}, queries", f"{many} and {few}", "the same", many == few)


def year(options):
    halts = options.workers[-1] // 10
    new, old = _measure(100, options.rounds), _measure(100, options.rounds, past_halts=halts)
    yield from _compared(new, old, f"after {halts:,} halts and {100 * halts:,} departed workers, over none", 1.25)


def _compared(first, second, how, limit):
    for name in first:
        (_, short), (_, long) = first[name], second[name]
        yield at_most(f"{name} {how}", long / short, limit, f"{long * 1000:.0f} ms and {short * 1000:.0f} ms")


def _measure(count, rounds, past_halts=0):
    progress(f"storing {count * 100:,} acknowledgements of {count:,} workers, after {past_halts:,} halts")
    with folder() as path:
        server = Installation(path)
        queries, cookie = filled(server, f"long_pause({SCOPE!r}, {count}, {list(PAGES.values())}, {past_halts=})")
        headers = {"Authorization": f"Bearer {server.token}", "Cookie": cookie}

        def show(page):
            server.http.get(server.url + page, headers=headers).raise_for_status()

        with server:
            found = {
                name: (queries[page], _seconds(server, partial(show, page), rounds)) for name, page in PAGES.items()
            }
            return found | {"a pause": (None, _seconds(server, partial(server.publish, SCOPE), rounds))}


def _seconds(server, call, rounds):
    times = []
    for _ in range(2 * rounds):
        until_idle(server.processes())
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return median(times)
