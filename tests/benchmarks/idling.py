"""A server with nothing to do: empty, with halts that all have answered, and with a fleet that waits."""

import asyncio
import sqlite3
import time
from contextlib import closing

import uvloop

from tests.benchmarks.figures import Figure, at_most, default_server, filled, folder
from tests.benchmarks.fleet import cpu_seconds
from tests.benchmarks.our_fleet import OurFleet
from tests.benchmarks.plot import draw_bars
from tests.installation import Installation

# By then each worker's poll has run out once, and a new server has made its first sweeps.
WARM_SECONDS = 20


def idle(options):
    seconds, count = 60 * options.minutes, options.workers[-1]
    with default_server() as empty, folder() as path:
        filled(halted := Installation(path), "settled_halts(100)")
        with halted:
            time.sleep(WARM_SECONDS)
            shares = dict(zip(("empty", "100 settled halts"), _shares([empty, halted], seconds), strict=True))
            assert halted.reconciliation("*")["counts"]["claimed"] == 1000
    yield from (at_most(f"an idle server, {name}: % of a core", share, 2) for name, share in shares.items())
    with default_server() as server:
        share, memory, size = uvloop.run(_with_a_fleet(OurFleet(count, server), seconds))
    yield at_most(f"{count:,} idle workers: % of a core", share, 10)
    yield at_most("meanwhile memory, last over first", memory[1] / memory[0], 1.05, f"{memory[1]:.0f} MB")
    yield Figure("meanwhile the database grew", f"{size[1] - size[0]:,} bytes", "0", size[1] == size[0])
    panels = [
        ("An idle server, % of a core", 2, {"": shares}),
        ("% of a core", 10, {"": {f"{count:,} workers": share}}),
    ]
    draw_bars(options.plots / "performance-idle.png", panels)


def _shares(servers, seconds):
    before = [cpu_seconds(server.processes()) for server in servers]
    time.sleep(seconds)
    return [100 * (cpu_seconds(each.processes()) - used) / seconds for each, used in zip(servers, before, strict=True)]


async def _with_a_fleet(fleet, seconds):
    async with fleet:
        await asyncio.sleep(2 * WARM_SECONDS)
        first = fleet.memory(), _stored(fleet.server)
        (share,) = await asyncio.to_thread(_shares, [fleet.server], seconds)
        last = fleet.memory(), _stored(fleet.server)
        await fleet.accounted_for(await asyncio.to_thread(fleet.publish, "pause"))
    return share, *zip(first, last, strict=True)


def _stored(server):
    file = server.folder / "data" / "fleetcontrol.sqlite3"
    with closing(sqlite3.connect(file)) as database:
        [(size,)] = database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    return size
