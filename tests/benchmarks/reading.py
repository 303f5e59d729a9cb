"""The board and `/reconciliation`, for a large fleet with a long history and for a small one."""

import json
import time
from statistics import median

from tests.benchmarks.figures import Figure, at_most, folder, progress
from tests.benchmarks.fleet import until_idle
from tests.benchmarks.our_fleet import SCOPE
from tests.installation import Installation

PAGES = {
    "the overview": "/",
    "a scope's page": f"/scopes/{SCOPE}",
    "/reconciliation": f"/api/v1/reconciliation?scope={SCOPE}",
}
_PREPARE = """
import json, os
from tests.benchmarks.history import count_queries, fill
fill({scope!r}, {count})
print(json.dumps(count_queries({paths!r}, os.environ["FLEETCONTROL_TOKEN"])))
"""


def read(options):
    largest = options.workers[-1]
    small, large = _measure(100, options.rounds), _measure(largest, options.rounds)
    for name in PAGES:
        (few, short), (many, long) = small[name], large[name]
        detail = f"{long * 1000:.0f} ms and {short * 1000:.0f} ms"
        yield at_most(f"{name} at {largest:,} workers, over 100", long / short, 5, detail)
        yield Figure(f"{name}, queries", f"{many} and {few}", "the same", many == few)


def _measure(count, rounds):
    progress(f"storing {count * 100:,} acknowledgements of {count:,} workers")
    with folder() as path:
        server, source = Installation(path), _PREPARE.format(scope=SCOPE, count=count, paths=list(PAGES.values()))
        prepared = server.command("shell", "--no-imports", "--command", source, timeout=900)
        assert prepared.returncode == 0, prepared.stderr
        queries, cookies = json.loads(prepared.stdout)
        with server:
            server.http.cookies.update(cookies)
            until_idle(server.processes())
            return {name: (queries[page], _seconds(server, page, 4 * rounds)) for name, page in PAGES.items()}


def _seconds(server, page, times):
    def once():
        started = time.perf_counter()
        server.http.get(server.url + page, headers={"Authorization": f"Bearer {server.token}"}).raise_for_status()
        return time.perf_counter() - started

    return median(once() for _ in range(times))
