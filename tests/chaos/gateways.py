"""Gateways' processes, and the agent that keeps calling through them."""

import random
import time
from contextlib import suppress

import httpx

from tests.gateway.process import Gateway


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
        self._chance, self.served_at = random.Random(f"{seed} agent"), {}

    def call(self, gateway, longest):
        """A plain call, a stream or background work, which lasts for up to `longest` seconds."""
        chance, began, heard = self._chance, time.monotonic(), b""
        path, kind = chance.choice(
            [("chat/completions", {}), ("chat/completions", {"stream": True})] * 2
            + [("responses", {"background": True})]
        )
        outcome = "refused" if chance.random() < 0.1 else "answered"
        body = {"model": "gpt-5", "metadata": {"seconds": str(chance.uniform(0, longest)), "outcome": outcome}, **kind}
        with (
            suppress(httpx.TransportError),
            gateway.http.stream("POST", f"/openai/v1/{path}", json=body, headers=self._headers) as answer,
        ):
            heard = f"{answer.reason_phrase} {answer.headers.raw}".encode()
            if answer.is_success:
                self.served_at[gateway.link.worker] = began
            for piece in answer.iter_bytes():
                heard += piece
        if heard:
            self._keys.search(f"an answer of the {gateway.link.worker}", heard)
