"""The benchmark's clients, which must really be heard by each server. Nothing here is timed."""

import asyncio

import pytest

from tests.benchmarks.etcd_fleet import Etcd, EtcdFleet
from tests.benchmarks.light_grpc import message
from tests.benchmarks.our_fleet import OurFleet


async def stored_after_two_records(fleet):
    for state in ("pause", "stop"):
        await fleet.accounted_for(await asyncio.to_thread(fleet.publish, state))
    return fleet.stored()


def test_every_light_worker_is_accounted_for_by_fleetcontrol(server):
    async def run():
        async with OurFleet(150, server) as fleet:
            return await stored_after_two_records(fleet)

    assert asyncio.run(run()) == 150


def test_every_light_worker_is_accounted_for_by_etcd_which_checks_its_token():
    async def run(etcd):
        async with EtcdFleet(20, etcd) as fleet:
            with pytest.raises(ConnectionError):
                await fleet.workers[0].connection.call(b"KV/Put", message((1, b"stop/all"), (2, b"run")))
            return await stored_after_two_records(fleet)

    with Etcd() as etcd:
        assert asyncio.run(run(etcd)) == 20
