"""What stands between a worker under test and its server: it sees its calls and actions, and spoils its feed."""

import json
import threading
import time
from contextlib import suppress
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx

from fleetcontrol.demo.throwaway import HOST

ACTION_PATH = "/action"
_NONCE = "Fleetcontrol-Nonce"
_ACTION_SECONDS = 0.05


class Feed(Enum):
    PASSES = auto()
    # No answer comes, as over a link that was cut.
    HANGS = auto()
    # The last `run` comes again under the poll's own nonce, as from a restored backup.
    GOES_BACK = auto()
    # The last `run` comes again under its old nonce, as from a caching proxy.
    IS_CACHED = auto()


class Relay(ThreadingHTTPServer):
    """Its times are those of `time.monotonic`."""

    daemon_threads = True

    def __init__(self, server: httpx.Client) -> None:
        super().__init__((HOST, 0), _Handler)
        self.url, self.upstream = f"http://{HOST}:{self.server_port}", server
        self.feed = Feed.HANGS
        self.last_run: httpx.Response | None = None
        # When each action began, and each poll arrived. Clear `actions_end` to keep new actions in flight.
        self.actions, self.polls, self.in_flight = list[float](), list[float](), set[object]()
        self.actions_end = threading.Event()
        self.actions_end.set()
        # By epoch, when the worker was first sent it. And when the last poll that was truly answered had arrived.
        self.served, self.lease_began = dict[int, float](), 0.0
        # When each came, its epoch, and whether it says that the worker stopped. Signing off does, with no epoch.
        self.claims: list[tuple[float, int | None, bool]] = []

    def __enter__(self) -> "Relay":
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.feed = Feed.PASSES
        self.actions_end.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A worker may hang up at any time."""


class _Handler(BaseHTTPRequestHandler):
    server: Relay
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        arrived, url = time.monotonic(), httpx.URL(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (path := url.path.rstrip("/")) == ACTION_PATH:
            return self._act(arrived)
        if path.endswith("/feed"):
            return self._poll(arrived, url.params.get("nonce", ""))
        answer = self._pass_on(body)
        if answer.is_success and path.endswith("/acks"):
            claim = json.loads(body)
            self.server.claims.append((arrived, claim["enforced_epoch"], claim["believes_stopped"]))
        elif answer.is_success and self.command == "DELETE":
            self.server.claims.append((arrived, None, True))
        return self._answer(answer)

    do_POST = do_DELETE = do_GET

    def _act(self, arrived: float) -> None:
        relay = self.server
        relay.actions.append(arrived)
        if not relay.actions_end.is_set():
            relay.in_flight.add(self)
            relay.actions_end.wait()
            relay.in_flight.discard(self)
        time.sleep(_ACTION_SECONDS)
        self._answer(httpx.Response(200, json={}))

    def _poll(self, arrived: float, nonce: str) -> None:
        relay = self.server
        relay.polls.append(arrived)
        answer = self._pass_on(b"") if relay.feed is Feed.PASSES else None
        while relay.feed is Feed.HANGS:
            answer = None
            time.sleep(_ACTION_SECONDS)
        if relay.feed is not Feed.PASSES and (old := relay.last_run):
            time.sleep(_ACTION_SECONDS)
            echoed = nonce if relay.feed is Feed.GOES_BACK else "of-an-earlier-poll"
            return self._answer(httpx.Response(200, content=old.content, headers={_NONCE: echoed}))
        if answer is None:
            return self._answer(httpx.Response(503, json={"detail": "The check held this poll back.", "errors": {}}))
        if answer.is_success:
            relay.served.setdefault((feed := answer.json())["stop_epoch"], time.monotonic())
            relay.lease_began = max(relay.lease_began, arrived)
            relay.last_run = answer if feed["state"] == "run" else relay.last_run
        return self._answer(answer)

    def _pass_on(self, body: bytes) -> httpx.Response:
        headers = {"Authorization": self.headers.get("Authorization", "none")}
        return self.server.upstream.request(self.command, self.path, content=body, headers=headers)

    def _answer(self, answer: httpx.Response) -> None:
        with suppress(OSError):
            self.send_response(answer.status_code)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer.content)))
            for name in {_NONCE, "Retry-After"} & {*map(str.title, answer.headers)}:
                self.send_header(name, answer.headers[name])
            self.end_headers()
            self.wfile.write(answer.content)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
