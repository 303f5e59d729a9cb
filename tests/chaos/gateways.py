"""Gateways' processes, and the agent that keeps calling through them."""

import random
from contextlib import suppress

import httpx

from tests.gateway.process import Gateway

_PLAIN, _STREAM = ("chat/completions", {}), ("chat/completions", {"stream": True})
_WORK = ("responses", {"background": True})


class GatewayProcess(Gateway):
    def __init__(self, server, part, link, route, folder):
        settings = {"url": link.url, "worker_id": link.worker, "state_dir": "state" if part.remembers else ""}
        settings |= {"hold_seconds": 1, "drain_seconds": 0.5}
        super().__init__(server, part.scope, {"openai": route}, waits_for_server=False, **settings)
        self.link, self.folder, self._lost = link, folder / link.worker, 0
        self.folder.mkdir()

    def start(self):
        self.link.life += 1
        super().start()

    def kill(self):
        if self.process:
            super().kill()
            self.link.hang_up()

    def forget_lost_work(self):
        """As an operator who has looked at the provider. Work whose id a kill lost would count as open for an hour."""
        if (lost := self.log.count("cannot be followed or cancelled")) > self._lost:
            self.kill()
            self._lost = lost
            (self.folder / "state/gateway.json").unlink(missing_ok=True)
            self.start()


class Agent:
    """It knows nothing of halts, and asks again whatever the answer."""

    def __init__(self, key, keys, seed):
        self._headers, self._keys = {"Authorization": f"Bearer {key}"}, keys
        self._chance, self.served_by = random.Random(f"{seed} agent"), set()

    def call(self, gateway, longest):
        """A plain call, a stream or background work, which lasts for up to `longest` seconds."""
        [request] = self._chance.choices([_PLAIN, _STREAM, _WORK], [2, 2, 1])
        outcome = "refused" if self._chance.random() < 0.1 else "answered"
        if self._ask(gateway, *request, seconds=self._chance.uniform(0, longest), outcome=outcome):
            self.served_by.add(gateway)

    def leave_work(self, gateway):
        """Start work that only a cancellation ends. Returns whether it was taken."""
        return self._ask(gateway, *_WORK, seconds=3600, outcome="answered")

    def _ask(self, gateway, path, kind, **metadata):
        body, heard, served = {"model": "gpt-5", "metadata": metadata, **kind}, b"", False
        with (
            suppress(httpx.TransportError),
            gateway.http.stream("POST", f"/openai/v1/{path}", json=body, headers=self._headers) as answer,
        ):
            heard, served = f"{answer.reason_phrase} {answer.headers.raw}".encode(), answer.is_success
            for piece in answer.iter_bytes():
                heard += piece
        if heard:
            self._keys.search(f"an answer of the {gateway.link.worker}", heard)
        return served
