"""The peer: each worker watches one key of etcd, and puts its acknowledgement under a key of its own."""

import asyncio
import json
import re
from base64 import b64decode, b64encode
from contextlib import suppress

import httpx
import msgspec
import psutil

from tests.benchmarks.fleet import Fleet, claim
from tests.benchmarks.light_grpc import GrpcConnection, message
from tests.needs import free_port, program
from tests.services.service import Service

KEY = b"stop/fleet:bench"
PASSWORD = "only-for-a-benchmark"
_RECORD = {
    "scope": "fleet:bench",
    **dict.fromkeys(["issued_at", "effective_at", "ack_required_by", "escalate_at"], "2026-11-03T10:00:00.000000Z"),
    "stop_owner": "ops-lead",
    "reason": "a benchmark",
    "authority_ref": "role:owner@*",
    "revocation_ref": "stop-epoch-1",
    "decision_ref": "",
    "source": "local",
}


class Etcd(Service):
    """Its defaults, with authentication on. Cheap password hashes only shorten connecting, which is not timed."""

    def command(self):
        client, peer = (f"http://127.0.0.1:{port}" for port in (self.port, free_port()))
        return [
            *(program("etcd"), "--data-dir=data", "--bcrypt-cost=4", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        ]

    def answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}/health", trust_env=False).is_success

    def start(self):
        super().start()
        self.call("auth/role/add", name="worker")
        for kind, prefix in (("READ", b"stop"), ("WRITE", b"acks")):
            self.call("auth/role/grant", name="worker", perm={"permType": kind, **_below(prefix)})
        for name in ("root", "worker"):
            self.call("auth/user/add", name=name, password=PASSWORD)
            self.call("auth/user/grant", user=name, role=name)
        self.call("auth/enable")

    def call(self, path, token="", **body):
        """Through its JSON gateway, for what is not timed."""
        url, headers = f"http://127.0.0.1:{self.port}/v3/{path}", {"Authorization": token} if token else {}
        return httpx.post(url, json=body, headers=headers, trust_env=False, timeout=60).raise_for_status().json()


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
        self._loop, self._owner = asyncio.get_running_loop(), await self._log_in(b"root")
        return await super().__aenter__()

    async def connect(self, number):
        connection = await self._log_in(b"worker")
        await connection.watch(message((1, message((1, KEY)))))
        return EtcdWorker(connection, f"worker-{number}")

    def publish(self, state):
        self.epoch += 1
        record = {"stop_epoch": self.epoch, "state": state}
        feed = record | {"scope": "fleet:bench", "lease_seconds": 60, "records": [record | _RECORD]}

        async def put():
            await self._owner.call(b"KV/Put", message((1, KEY), (2, msgspec.json.encode(feed))))

        asyncio.run_coroutine_threadsafe(put(), self._loop).result()
        return self.epoch

    def stored(self):
        found = self.etcd.call("kv/range", self._owner.token.decode(), **_below(b"acks"))["kvs"]
        return sum(json.loads(b64decode(each["value"]))["enforced_epoch"] == self.epoch for each in found)

    def servers(self):
        return [psutil.Process(self.etcd.process.pid)]

    async def _log_in(self, user):
        connection = await GrpcConnection.open(self.etcd.port)
        answer = await connection.call(b"Auth/Authenticate", message((1, user), (2, PASSWORD.encode())))
        connection.token = re.search(rb"[A-Za-z]{16}\.\d+$", answer)[0]
        return connection
