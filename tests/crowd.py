"""Many light workers in one process: a connection each, and no guard."""

import asyncio
import json

_DECLARE = """
from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.workers.enrolment import declare
for start in range(0, {count}, 100):
    with write():
        for number in range(start, min(start + 100, {count})):
            print(declare(actor=SYSTEM, worker_id="light", scope="{scope}").secret)
"""


def declare_crowd(server, scope, count):
    """Their tokens."""
    return server.command(
        "shell", "--no-imports", "--command", _DECLARE.format(count=count, scope=scope)
    ).stdout.split()


class LightWorker:
    def __init__(self, port, token):
        self.port, self.token, self.streams = port, token, None

    async def poll(self, after):
        return await self._call(f"GET /api/v1/feed?after={after}&wait=30")

    async def acknowledge(self, feed):
        claim = {"worker_id": "light", "enforced_epoch": feed["stop_epoch"], "believes_stopped": feed["state"] != "run"}
        await self._call("POST /api/v1/acks", json.dumps(claim))

    def close(self):
        self.streams[1].close()

    async def _call(self, line, body=""):
        reader, writer = self.streams = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
        headers = f"Host: test\r\nAuthorization: Bearer {self.token}\r\nContent-Length: {len(body)}"
        writer.write(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
        assert head.startswith(b"HTTP/1.1 20"), answer
        return json.loads(answer)
