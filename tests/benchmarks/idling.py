"""A fleet with nothing to hear."""

import asyncio
import sqlite3
from contextlib import closing

import uvloop

from tests.benchmarks.figures import Figure, at_most, default_server, progress
from tests.benchmarks.fleet import cpu_seconds
from tests.benchmarks.our_fleet import OurFleet


def idle(options):
    with default_server() as server:
        return uvloop.run(_measure(server, options.workers[-1], options.minutes))


async def _measure(server, count, minutes):
    samples = []
    async with OurFleet(count, server) as fleet:
        # The first minute is left out: in it, each worker's poll runs out for the first time.
        for minute in range(minutes + 1):
            await asyncio.sleep(60)
            samples.append((fleet.memory(), *_stored(server), cpu_seconds(fleet.servers())))
            progress("minute {}: {:.0f} MB; the database {:,} bytes, its log {:,}".format(minute, *samples[-1]))
        await fleet.accounted_for(await asyncio.to_thread(fleet.publish, "pause"))
    memory, size, log, cpu = zip(*samples, strict=True)
    label = f"{minutes} idle minutes with {count:,} workers"
    return [
        at_most(
            f"{label}: memory, last over first",
            memory[-1] / memory[0],
            1.05,
            f"{min(memory):.0f} to {max(memory):.0f} MB",
        ),
        Figure(f"{label}: the database grew", f"{size[-1] - size[0]:,} bytes", "0", size[-1] == size[0]),
        Figure(f"{label}: its write-ahead log", f"{min(log) / 1e6:.1f} to {max(log) / 1e6:.1f} MB"),
        Figure(f"{label}: CPU", f"{(cpu[-1] - cpu[0]) / (60 * minutes):.0%} of a core"),
    ]


def _stored(server):
    file = server.folder / "data" / "fleetcontrol.sqlite3"
    with closing(sqlite3.connect(file)) as database:
        [(size,)] = database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    return size, file.with_name(f"{file.name}-wal").stat().st_size
