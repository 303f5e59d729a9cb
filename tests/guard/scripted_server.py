"""A loopback stand-in for the worker's routes, which can also misbehave as the real server never does."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from fleetcontrol.guard.narrowing import ACTION_KEYS

JOIN_TOKEN = "fcj_join"
SCOPE = "fleet:test"


@dataclass
class Request:
    route: str
    path: str
    token: str
    query: dict
    body: dict
    headers: object
    at: float = field(default_factory=time.monotonic)


@dataclass
class Reply:
    """`body` is JSON, bytes, or an iterator of bytes that make up the whole response."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Row:
    worker_id: str
    token: str
    instance: str | None
    enrolled_with: str
    parent: "Row | None" = None
    standing: str = "on"  # Or "signed off", "forgotten" or "retired".
    acks: list = field(default_factory=list)

    @property
    def claim(self):
        return self.acks and (self.acks[-1]["enforced_epoch"], self.acks[-1]["believes_stopped"])


def feed_body(state, epoch, lease_seconds=60, scope=SCOPE):
    records = [{"stop_epoch": epoch, "state": state, "reason": f"reason {epoch}"}] if epoch else []
    return {"scope": scope, "stop_epoch": epoch, "state": state, "lease_seconds": lease_seconds, "records": records}


def echoing(request, body):
    return Reply(200, body, {"Fleetcontrol-Nonce": request.query["nonce"]})


class ScriptedServer:
    def __init__(self):
        self.state, self.epoch, self.lease_seconds, self.scope = "run", 0, 60, SCOPE
        self.rows, self.requests, self.also_fed = [], [], {}
        self.narrow = []
        self.marks = True  # Those that ask to continue. Release 0.1.0 does not.
        self.join_tokens = {JOIN_TOKEN}
        self.ended = threading.Event()
        self._scripts = {}
        self._changed = threading.Condition()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.script = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.ended.set()
        self.wake()
        self._http.shutdown()
        self._http.server_close()

    def publish(self, state, epoch=None):
        self.state, self.epoch = state, self.epoch + 1 if epoch is None else epoch
        self.wake()

    def narrow_to(self, *onlys, state="pause"):
        """Put these narrow halts in force, in place of any others, at the next epoch."""
        epoch = self.epoch + 1
        self.narrow = [{"stop_epoch": epoch, "state": state, "reason": f"only {each}", "only": each} for each in onlys]
        self.publish(self.state)

    def script(self, route, reply):
        """Answer a route with a `Reply`, or a function of the request; None for the ordinary answer."""
        self._scripts[route] = reply
        if route == "feed":
            self.wake()

    def hang(self, request):
        self.ended.wait()

    def wake(self):
        with self._changed:
            self._changed.notify_all()

    def seen(self, route):
        return [request for request in self.requests if request.route == route]

    def answer(self, request):
        self.requests.append(request)
        if request.route == "feed":
            self._hold(request)
        script = self._scripts.get(request.route)
        return (script(request) if callable(script) else script) or self.ordinary(request)

    def ordinary(self, request):
        row = next((row for row in self.rows if row.token == request.token), None)
        if request.route == "workers":
            return self._enrol(request, row)
        if row is None or row.standing != "on":
            return Reply(401, {"detail": "Unknown token."})
        if request.route == "feed":
            return echoing(request, self._feed(request) | self.also_fed)
        if request.route in ("processes", "ended"):
            return Reply(404, {"detail": "No such route."})
        if request.route == "me":
            row.standing = "signed off"
            return Reply(204)
        if request.route == "usage":
            return Reply(201, {"stored": True, "within_seconds": 2, "sooner_at": {}})
        if request.body["enforced_epoch"] > self.epoch:
            return Reply(409, {"detail": "That epoch was never published."})
        row.acks.append(request.body)
        return Reply(201, {})

    def _feed(self, request):
        body = feed_body(self.state, self.epoch, self.lease_seconds, self.scope)
        for record in self.narrow:
            body["records"].append(record)
            of_actions = request.query.get("understands") == "actions" and set(record["only"]) & set(ACTION_KEYS)
            if body["state"] == "run" and not of_actions:
                body["state"] = record["state"]
        return body

    def _hold(self, request):
        with self._changed:
            ordinary = not self._scripts.get("feed") and self.ordinary(request).status == 200
            if ordinary and int(request.query["after"]) == self.epoch and not self.ended.is_set():
                self._changed.wait(min(int(request.query["wait"]), self.lease_seconds / 3))

    def _enrol(self, request, own):
        if request.token not in self.join_tokens and (own is None or own.standing == "retired"):
            return Reply(401, {"detail": "Unknown token."})
        instance = request.body.get("instance")
        with self._changed:
            theirs = [row for row in self.rows if request.token in (row.token, row.enrolled_with)]
            row = next((row for row in theirs if instance and row.instance == instance), None)
            if row is None and own and instance and (own.instance is None or own.standing == "signed off"):
                row = own
            if row is None:
                row = Row(request.body["worker_id"], f"fcw_{len(self.rows)}", instance, request.token, own)
                self.rows.append(row)
            row.instance, row.standing = instance, "on"
        seq = max((ack["seq"] for ack in row.acks), default=0)
        body = {"id": 1, "worker_id": row.worker_id, "scope": self.scope, "token": row.token, "seq": seq}
        return Reply(201, body | ({"out_of_contact": request.body.get("out_of_contact")} if self.marks else {}))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        token = self.headers["Authorization"].removeprefix("Bearer ")
        request = Request(url.path.rpartition("/")[2], url.path, token, dict(parse_qsl(url.query)), body, self.headers)
        self._send(self.server.script.answer(request))

    do_POST = do_DELETE = do_GET

    def _send(self, reply):
        if hasattr(reply.body, "__next__"):
            self.close_connection = True
            for chunk in reply.body:
                self.wfile.write(chunk)
            return
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
