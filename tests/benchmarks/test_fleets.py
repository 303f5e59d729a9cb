"""The benchmark's clients, which must really be heard by each server. Nothing here is timed."""

import asyncio

import pytest

from tests.benchmarks.etcd_fleet import Etcd, EtcdFleet
from tests.benchmarks.nats_fleet import Nats, NatsFleet
from tests.benchmarks.our_fleet import OurFleet


async def stored_after_two_records(fleet):
    for state in ("pause", "stop"):
        await fleet.accounted_for(await asyncio.to_thread(fleet.publish, state))
    return await asyncio.to_thread(fleet.stored)


def test_every_light_worker_is_accounted_for_by_fleetcontrol(server):
    async def run():
        async with OurFleet(150, server) as fleet:
            return await stored_after_two_records(fleet)

    assert asyncio.run(run()) == 150


@pytest.mark.parametrize(("peer", "side"), [(Etcd, EtcdFleet), (Nats, NatsFleet)])
def test_every_light_worker_is_accounted_for_by_a_peer(peer, side):
    async def run(server):
        async with side(20, server) as fleet:
            return await stored_after_two_records(fleet)

    with peer() as server:
        assert asyncio.run(run(server)) == 20
