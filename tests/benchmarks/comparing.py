"""fleetcontrol and etcd, one after the other, at each size."""

from statistics import median

import uvloop
from rich import print as show
from rich.table import Table

from tests.benchmarks.etcd_fleet import Etcd, EtcdFleet
from tests.benchmarks.figures import Figure, at_most, default_server, progress
from tests.benchmarks.halting import halting, second_publish
from tests.benchmarks.our_fleet import OurFleet
from tests.benchmarks.plot import draw

MEASURES = {"hear": "s", "account": "s", "memory": "MB"}


def compare(options):
    ours, etcd, largest = {}, {}, options.workers[-1]

    async def measure(fleet, results):
        async with fleet:
            results[fleet.count] = await halting(fleet, options.rounds)
            if results is ours and fleet.count == largest:
                return await second_publish(fleet, options.rounds, results[largest].account)
        return None

    for count in options.workers:
        with default_server() as server:
            second = uvloop.run(measure(OurFleet(count, server), ours))
        with Etcd() as peer:
            progress(f"etcd {peer.call('maintenance/status')['version']}")
            uvloop.run(measure(EtcdFleet(count, peer), etcd))
    sides = {OurFleet.name: ours, EtcdFleet.name: etcd}
    show(_table(sides, options.workers))
    draw(sides, MEASURES, options.plot)
    print(f"The plot is in {options.plot}")

    for name, limit in (("hear", 1), ("account", 1), ("memory", 0.25)):
        ratio = getattr(ours[largest], name) / getattr(etcd[largest], name)
        yield at_most(f"{name} at {largest:,} workers, over etcd's", ratio, limit)
    if (tenth := largest // 10) in ours:
        for name in MEASURES:
            growth = getattr(ours[largest], name) / getattr(ours[tenth], name)
            yield at_most(f"{name} at {largest:,} workers, over that at {tenth:,}", growth, 12)
    idle = ours[largest].publish
    limit = max(5 * idle, 0.25)
    value = f"{median(second):.3f} s (slowest {max(second):.3f} s, idle {idle:.3f} s)"
    yield Figure("a second publish", value, f"at most {limit:.3f} s", median(second) <= limit)


def _table(sides, sizes):
    table = Table("workers", "server", *(f"{name}, {unit}" for name, unit in MEASURES.items()))
    for count in sizes:
        for name, results in sides.items():
            each = results[count]
            table.add_row(f"{count:,}", name, f"{each.hear:.3f}", f"{each.account:.3f}", f"{each.memory:,.0f}")
    return table
