import json
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic

HANG = "hang"


@dataclass
class Received:
    headers: dict
    body: bytes
    status: int | str
    at: float

    def __getitem__(self, name):
        return json.loads(self.body)[name]


class Receiver:
    """Takes webhooks at `url(name)`. `answers[name]` is the status that it gives there, or `HANG`."""

    def __init__(self):
        self.answers, self.redirects = {}, {}
        self.received = defaultdict(list)
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.receiver = self
        self.port = self._server.server_port

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def url(self, name="hook"):
        return f"http://127.0.0.1:{self.port}/{name}"

    def taken(self, name="hook", event=None):
        """The messages that it answered with 200."""
        return [each for each in self.received[name] if each.status == 200 and (not event or each["type"] == event)]

    def events(self, name="hook"):
        return [each["type"] for each in self.taken(name)]

    def pages(self, name="hook"):
        return self.taken(name, "escalation.paged")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, name = self.server.receiver, self.path.removeprefix("/")
        body, status = self.rfile.read(int(self.headers["content-length"])), receiver.answers.get(name, 200)
        receiver.received[name].append(Received(dict(self.headers), body, status, monotonic()))
        if status == HANG:
            receiver._closing.wait(120)
            return
        with suppress(OSError):
            self.send_response(307 if name in receiver.redirects else status)
            if name in receiver.redirects:
                self.send_header("location", receiver.redirects[name])
            self.send_header("content-length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

    def log_message(self, *_):
        pass
