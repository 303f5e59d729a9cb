"""fleetcontrol, etcd and NATS, one after the other, at each size."""

from statistics import median

import uvloop
from rich import print as show
from rich.table import Table

from tests.benchmarks.etcd_fleet import Etcd, EtcdFleet
from tests.benchmarks.figures import Figure, at_most, default_server
from tests.benchmarks.halting import halting, second_publish
from tests.benchmarks.nats_fleet import Nats, NatsFleet
from tests.benchmarks.our_fleet import OurFleet
from tests.benchmarks.plot import draw_comparison

MEASURES = {"hear": "s", "account": "s", "memory": "MB"}
SIDES = {OurFleet: default_server, EtcdFleet: Etcd, NatsFleet: Nats}


def compare(options):
    sides, largest, second = {side.name: {} for side in SIDES}, options.workers[-1], []

    async def measure(fleet):
        async with fleet:
            found = sides[fleet.name][fleet.count] = await halting(fleet, options.rounds)
            if isinstance(fleet, OurFleet) and fleet.count == largest:
                second.extend(await second_publish(fleet, 2 * options.rounds, found.account))

    for count in options.workers:
        for side, start in SIDES.items():
            with start() as server:
                uvloop.run(measure(side(count, server)))
    show(_table(sides, options.workers))
    draw_comparison(sides, MEASURES, options.plots / "performance.png")

    def over_etcds(name, count, limit):
        ours, theirs = (getattr(sides[side.name][count], name) for side in (OurFleet, EtcdFleet))
        return at_most(f"{name} at {count:,} workers, over etcd's", ours / theirs, limit)

    for count in options.workers:
        yield from (over_etcds(name, count, 3 if count < 1000 else 1) for name in ("hear", "account"))
    yield over_etcds("memory", largest, 0.25)
    yield at_most("the slowest second publish, s", max(second), 0.25, f"median {median(second):.3f}")
    yield Figure("a publish at rest", f"{sides[OurFleet.name][largest].publish:.3f} s")


def _table(sides, sizes):
    table = Table("workers", "server", *(f"{name}, {unit}" for name, unit in MEASURES.items()))
    for count in sizes:
        for name, results in sides.items():
            each = results[count]
            table.add_row(f"{count:,}", name, f"{each.hear:.4f}", f"{each.account:.4f}", f"{each.memory:,.0f}")
    return table
