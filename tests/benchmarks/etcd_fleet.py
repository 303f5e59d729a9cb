"""The peer: each worker watches one key of etcd, and puts its acknowledgement under a key of its own."""

import asyncio
import json
from base64 import b64decode, b64encode
from contextlib import suppress

import httpx
import msgspec
import psutil

from tests.benchmarks.fleet import Fleet, claim, feed
from tests.benchmarks.light_grpc import GrpcConnection, message
from tests.needs import free_port, program
from tests.services.service import Service

KEY = b"stop/fleet:bench"


class Etcd(Service):
    """Its defaults, so it checks no password or token."""

    def command(self):
        client, peer = (f"http://127.0.0.1:{port}" for port in (self.port, free_port()))
        return [
            *(program("etcd"), "--data-dir=data", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        ]

    def answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}/health", trust_env=False).is_success

    def call(self, path, **body):
        """Through its JSON gateway, for what is not timed."""
        url = f"http://127.0.0.1:{self.port}/v3/{path}"
        return httpx.post(url, json=body, trust_env=False, timeout=60).raise_for_status().json()


def _below(prefix):
    return {"key": b64encode(prefix + b"/").decode(), "range_end": b64encode(prefix + b"0").decode()}


class EtcdWorker:
    def __init__(self, connection, worker_id):
        self.connection, self.worker_id = connection, worker_id

    async def hear(self):
        event = await self.connection.event()
        return msgspec.json.decode(event[event.index(b'{"stop_epoch"') : event.rindex(b"}") + 1])

    async def acknowledge(self, record):
        put = message((1, b"acks/" + self.worker_id.encode()), (2, claim(self.worker_id, record)))
        while True:
            try:
                return await self.connection.call(b"KV/Put", put)
            except ConnectionError:
                # etcd says "too many requests" when it is 5,000 writes behind.
                await asyncio.sleep(0.1)


class EtcdFleet(Fleet):
    name = "etcd"

    def __init__(self, count, etcd):
        super().__init__(count)
        self.etcd, self.epoch = etcd, 0

    async def __aenter__(self):
        self._loop, self._owner = asyncio.get_running_loop(), await GrpcConnection.open(self.etcd.port)
        return await super().__aenter__()

    async def connect(self, number):
        connection = await GrpcConnection.open(self.etcd.port)
        await connection.watch(message((1, message((1, KEY)))))
        return EtcdWorker(connection, f"worker-{number}")

    def publish(self, state):
        self.epoch += 1

        async def put():
            await self._owner.call(b"KV/Put", message((1, KEY), (2, feed(self.epoch, state))))

        asyncio.run_coroutine_threadsafe(put(), self._loop).result()
        return self.epoch

    def stored(self):
        found = self.etcd.call("kv/range", **_below(b"acks"))["kvs"]
        return sum(json.loads(b64decode(each["value"]))["enforced_epoch"] == self.epoch for each in found)

    def servers(self):
        return [psutil.Process(self.etcd.process.pid)]
