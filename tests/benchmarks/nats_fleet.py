"""A second peer: each worker subscribes to one subject of NATS, and has JetStream store its acknowledgement."""

import asyncio
import socket

import msgspec
import psutil

from tests.benchmarks.fleet import Fleet, claim, feed
from tests.needs import program
from tests.services.service import Service


class Nats(Service):
    """Its defaults, with JetStream on. That answers once a message is written, and syncs it to disk later."""

    def command(self):
        return [program("nats-server"), "--addr=127.0.0.1", f"--port={self.port}", "--jetstream", "--store_dir=data"]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class NatsConnection(asyncio.Protocol):
    """As little of its protocol as a worker needs: subscription 1 is for answers, and 2 for records."""

    @classmethod
    async def open(cls, port, name):
        return (await asyncio.get_running_loop().create_connection(lambda: cls(name), "127.0.0.1", port))[1]

    def __init__(self, name):
        self._inbox, self._received, self._records = b"inbox." + name.encode(), b"", []
        self._future, self._waiting = asyncio.get_running_loop().create_future, {}

    def connection_made(self, transport):
        self.transport = transport
        transport.write(b'CONNECT {"verbose":false}\r\nSUB %b 1\r\n' % self._inbox)

    def request(self, subject, body=b""):
        self.transport.write(b"PUB %b %b %d\r\n%b\r\n" % (subject, self._inbox, len(body), body))
        self._waiting[b"1"] = answer = self._future()
        return answer

    def subscribe(self, subject):
        self.transport.write(b"SUB %b 2\r\nPING\r\n" % subject)
        self._waiting[b"PONG"] = answer = self._future()
        return answer

    async def record(self):
        if self._records:
            return self._records.pop(0)
        self._waiting[b"2"] = answer = self._future()
        return await answer

    def data_received(self, data):
        self._received += data
        while (parts := self._received.partition(b"\r\n"))[1]:
            words, rest = parts[0].split(), parts[2]
            if words[0] == b"MSG":
                if len(rest) < (size := int(words[-1])) + 2:
                    return
                waiting = self._waiting.pop(words[2], None)
                waiting.set_result(rest[:size]) if waiting else self._records.append(rest[:size])
                rest = rest[size + 2 :]
            elif words[0] == b"PING":
                self.transport.write(b"PONG\r\n")
            elif words[0] == b"PONG":
                self._waiting.pop(b"PONG").set_result(None)
            self._received = rest

    def close(self):
        self.transport.close()


class NatsWorker:
    def __init__(self, connection, worker_id):
        self.connection, self.worker_id = connection, worker_id

    async def hear(self):
        return msgspec.json.decode(await self.connection.record())

    async def acknowledge(self, record):
        subject = b"acks.%d.%b" % (record["stop_epoch"], self.worker_id.encode())
        answer = await self.connection.request(subject, claim(self.worker_id, record))
        assert b'"error"' not in answer, answer


class NatsFleet(Fleet):
    name = "NATS"

    def __init__(self, count, nats):
        super().__init__(count)
        self.nats, self.epoch = nats, 0

    async def __aenter__(self):
        self._loop, self._owner = asyncio.get_running_loop(), await NatsConnection.open(self.nats.port, "owner")
        stream = {"name": "fleet", "subjects": ["stop", "acks.>"]}
        await self._owner.request(b"$JS.API.STREAM.CREATE.fleet", msgspec.json.encode(stream))
        return await super().__aenter__()

    async def connect(self, number):
        connection = await NatsConnection.open(self.nats.port, worker_id := f"worker-{number}")
        await connection.subscribe(b"stop")
        return NatsWorker(connection, worker_id)

    def publish(self, state):
        self.epoch += 1
        self._ask(b"stop", feed(self.epoch, state))
        return self.epoch

    def stored(self):
        asked = msgspec.json.encode({"subjects_filter": f"acks.{self.epoch}.*"})
        return len(self._ask(b"$JS.API.STREAM.INFO.fleet", asked)["state"]["subjects"])

    def servers(self):
        return [psutil.Process(self.nats.process.pid)]

    def _ask(self, subject, body):
        async def ask():
            return msgspec.json.decode(await self._owner.request(subject, body))

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result()
