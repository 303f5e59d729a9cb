"""The model provider behind the gateways, which notes how long each call and each piece of work was open."""

import itertools
import json
import select
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.gateway.provider import STREAM, chat, chunk, event, whole

_CANCELLING_SECONDS = 0.5


class ModelProvider:
    """A path starts with the gateway's name. A request's `metadata` says how long it lasts, and if it is refused."""

    def __init__(self, keys, recorder):
        self.keys, self.recorder, self.links = keys, recorder, {}
        self._work, self._numbers = {}, itertools.count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self._url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.2,), daemon=True).start()

    def route_for(self, link):
        self.links[name := link.worker.replace(" ", "-")] = link
        return f"openai+{self._url}/{name}"

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def start_work(self, seconds, source):
        began, name = time.monotonic(), f"resp_{next(self._numbers)}"
        self._work[name] = {"began": began, "at": began + seconds, **source}
        return name

    def describe_work(self, name, *, cancel=False):
        work, now = self._work[name], time.monotonic()
        if cancel:
            work["at"] = min(work["at"], now + _CANCELLING_SECONDS)
        return {"id": name, "model": "gpt-5", "status": "in_progress" if now < work["at"] else "completed"}

    def has_work(self):
        return any(time.monotonic() < work["at"] for work in list(self._work.values()))

    def note_work(self):
        """Call it once, when nothing can cancel any more."""
        for work in list(self._work.values()):
            self.recorder.note("work", **work, open_at=work["at"])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # Gateways hang up, and are killed.
            super().handle()

    def do_POST(self):
        provider, began, length = self.server.provider, time.monotonic(), int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        _, gateway, _, _, *rest = self.path.split("/")
        link, self.open_at = provider.links[gateway], None
        source = {"worker": link.worker, "row": link.row}
        keys = provider.keys.found_in(f"{self.path} {self.headers}".encode() + body)
        if rest and rest[0].startswith("resp_"):
            provider.recorder.note("follow_up", keys=keys, **source)
            self.wfile.write(whole(provider.describe_work(rest[0], cancel="cancel" in rest)))
            return
        try:
            self._answer(json.loads(body), source)
        finally:
            provider.recorder.note("model_call", began=began, open_at=self.open_at, keys=keys, **source)

    do_GET = do_POST

    def _answer(self, asked, source):
        provider, seconds = self.server.provider, asked["metadata"]["seconds"]
        # Providers do quote a key back, and only that puts it on its way to the agent.
        key = self.headers.get("Authorization", "")
        answer, events = chat(asked)
        self._wait(0)
        if asked["metadata"]["outcome"] == "refused":
            refusal = {"error": {"message": f"Incorrect API key: {key}"}}
            self.wfile.write(whole(refusal, 401, f"X-Echo: {key}\r\n".encode()))
        elif asked.get("background"):
            self.wfile.write(whole(provider.describe_work(provider.start_work(seconds, source))))
        elif asked.get("stream"):
            self.wfile.write(STREAM + chunk(event({"choices": [], "echo": key})))
            for each in events:
                self._wait(seconds / len(events))
                self.wfile.write(chunk(each))
            self.wfile.write(chunk(b""))
        else:
            self._wait(seconds)
            self.wfile.write(whole(answer | {"echo": key}))

    def _wait(self, seconds):
        """`open_at` is taken before each look at the socket, so a starved thread never makes a call seem longer."""
        ends = time.monotonic() + seconds
        while True:
            now = time.monotonic()
            if select.select([self.connection], [], [], min(max(ends - now, 0), 0.05))[0]:
                raise ConnectionAbortedError
            self.open_at = now
            if now >= ends:
                return

    def log_message(self, *_):
        pass
