"""Light workers on a real `serve`."""

import http.client

import msgspec

from tests.benchmarks.fleet import Fleet, claim
from tests.benchmarks.light_http import HttpConnection

SCOPE = "fleet:bench"


class OurWorker:
    def __init__(self, connection, worker_id, token=b""):
        self.connection, self.worker_id, self.token, self.epoch = connection, worker_id, token, 0

    async def enrol(self, join_token, **fields):
        body = msgspec.json.encode({"worker_id": self.worker_id, "instance": f"instance-of-{self.worker_id}", **fields})
        self.token = (await self._call(b"POST /api/v1/workers", join_token.encode(), body))["token"].encode()

    async def poll(self, wait=15):
        line = b"GET /api/v1/feed?after=%d&wait=%d&nonce=0123456789abcdef" % (self.epoch, wait)
        return await self._call(line, self.token)

    async def hear(self):
        while (feed := await self.poll())["stop_epoch"] == self.epoch:
            pass
        self.epoch = feed["stop_epoch"]
        return feed

    async def acknowledge(self, record):
        await self._call(b"POST /api/v1/acks", self.token, claim(self.worker_id, record))

    async def _call(self, line, token, body=b""):
        status, answer = await self.connection.call(line, token, body)
        if status >= 300:
            raise ConnectionError(status, answer)
        return msgspec.json.decode(answer)


class OurFleet(Fleet):
    """The workers are shared out among `installations`, which have one database."""

    name = "fleetcontrol"

    def __init__(self, count, *installations):
        super().__init__(count)
        self.installations, self.server, self.epoch = installations, installations[0], 0
        self.join_token = self.server.join_token(self.server.scope(SCOPE))

    async def open(self, number):
        return await HttpConnection.open(self.installations[number % len(self.installations)].port)

    async def connect(self, number):
        worker = OurWorker(await self.open(number), f"worker-{number}")
        await worker.enrol(self.join_token)
        return worker

    def publish(self, state):
        body = {"scope": SCOPE, "state": state, "reason": "a benchmark", "seen_epoch": self.epoch}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=60)
        headers = {"Authorization": f"Bearer {self.server.token}"}
        connection.request("POST", "/api/v1/epochs", msgspec.json.encode(body), headers)
        self.epoch = msgspec.json.decode(connection.getresponse().read())["stop_epoch"]
        connection.close()
        return self.epoch

    def stored(self):
        """How many the server itself says have claimed."""
        return self.server.get("/reconciliation", scope=SCOPE, limit=1)["counts"]["claimed"]

    def servers(self):
        return [process for installation in self.installations for process in installation.processes()]
