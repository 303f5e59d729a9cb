"""A real `fleetcontrol gateway` process, and the agents that it serves."""

import json
import os
import re
import socket
import sys
from contextlib import suppress
from http.client import HTTPResponse

import httpx

from tests.services.service import Service

KEYS = {name: f"real-{name}-key/0123456789" for name in ("openai", "anthropic", "gemini", "tasks", "web")}


class Gateway(Service):
    """`routes` are KIND+URL by name, and `settings` are variables without their FLEETCONTROL_."""

    def __init__(self, server, scope, routes, *, env=None, waits_for_server=True, **settings):
        super().__init__()
        self.url, self._waits_for_server = f"http://127.0.0.1:{self.port}", waits_for_server
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=30)
        token = server.post("/tokens", kind="gateway", scope=scope)["token"]
        settings = {"url": server.url, "token": token, "worker_id": f"gateway-{self.port}", **settings}
        settings = {"state_dir": "state", "drain_seconds": 0, **settings}
        settings |= {f"route_{name}": route for name, route in routes.items()}
        settings |= {f"key_{name}": key for name, key in KEYS.items() if name in routes}
        self.env = {f"FLEETCONTROL_{name.upper()}": str(value) for name, value in settings.items()} | (env or {})
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.popen_options = {"env": inherited | self.env}

    def command(self):
        return [sys.executable, "-m", "fleetcontrol", "gateway", "--port", self.port]

    def answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success or not self._waits_for_server

    def metric(self, name):
        """Summed over its labels."""
        pattern = rf"(?m)^fleetcontrol_gateway_{name}(?:_total)?(?:{{.*}})? (.+)"
        return sum(map(float, re.findall(pattern, self.http.get("/metrics").text)))

    def connect(self, request=b""):
        """A bare socket, on which this much has been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        connection.sendall(request)
        return connection

    @property
    def log(self):
        return (self.folder / "log").read_text()


def routes_to(provider):
    routes = {kind: f"{kind}+{provider.url}" for kind in ("openai", "anthropic", "gemini")}
    return routes | {"tasks": f"mcp+{provider.url}/tasks", "web": f"http+{provider.url}/site"}


class Agent:
    """An agent alone in its scope."""

    def __init__(self, server, scope, gateway, **fields):
        self.server, self.scope, self.gateway = server, server.scope(scope), gateway
        self.made = server.post("/tokens", kind="agent", scope=self.scope, worker_id="agent", **fields)
        self.key = self.made["token"]
        self.headers = {"Authorization": f"Bearer {self.key}"}

    def call(self, path, body=None, method="POST", headers=None, through=None, **options):
        http = (through or self.gateway).http
        return http.request(method, path, json=body, headers=self.headers | (headers or {}), **options)

    def stream(self, path, body, through=None, headers=None):
        http = (through or self.gateway).http
        return http.stream("POST", path, json=body | {"stream": True}, headers=self.headers | (headers or {}))

    def request(self, path, body=b"", method="POST", headers=""):
        """The bytes of a request."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {self.key}\r\n{headers}"
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode("latin-1") + body

    def publish(self, state):
        return self.server.publish(self.scope, state, reason="the budget is gone")["stop_epoch"]

    def resume(self):
        self.server.resume(self.scope)

    def interruptions(self):
        return self.server.get("/interruptions", scope=self.scope)["results"]

    @property
    def verdict(self):
        return self.server.verdicts(self.scope)["agent"]


def answer_on(connection):
    """The status and body of the next answer on a bare socket."""
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


def read_until(connection, marker):
    received = b""
    while marker not in received:
        more = connection.recv(65536)
        assert more, received
        received += more
    return received
