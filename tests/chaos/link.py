"""One worker's way to the servers: a load balancer that notes each call, and can cut, lose, delay and replay."""

import json
import random
import socket
import threading
import time
from collections import namedtuple
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

Answer = namedtuple("Answer", "status headers body")
NO_ANSWER = Answer(0, {}, b"")
NONCE = "fleetcontrol-nonce"
LONGEST_DELAY = 2.5


class Link:
    """`trouble` is None, "cut", "lose", "delay" or "replay". `life` counts the worker's processes."""

    ack_kind = "ack"

    def __init__(self, worker, ports, recorder, seed):
        self.worker, self.ports, self.recorder = worker, ports, recorder
        self.trouble, self.life, self.chance = None, 0, random.Random(f"{seed} {worker}")
        self.row, self.rows, self.old_answers, self.connections = None, {}, {}, set()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.link = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.2,), daemon=True).start()

    def hang_up(self):
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.trouble = "cut"
        self.hang_up()
        threading.Thread(target=lambda: (self._server.shutdown(), self._server.server_close())).start()

    def overhear(self, life, head, body):
        """Called with each request."""

    def epoch_known(self, life, query):
        """An epoch that the process which sends this poll has surely read."""
        return int(query["after"])

    def remember(self, answer, said):
        self.old_answers.setdefault((said["stop_epoch"], said["state"]), answer)

    def old_answer(self, after, nonce):
        """Mostly a `run`. One from a lower epoch may even echo the nonce, as a server that has lost data would."""
        runs = [key for key in list(self.old_answers) if key[1] == "run"]
        key = self.chance.choice(runs[-3:] if runs and self.chance.random() < 0.8 else list(self.old_answers))
        old = self.old_answers[key]
        echoes = key[0] < after and self.chance.random() < 0.5
        return old._replace(headers=old.headers | {NONCE: nonce}) if echoes else old


class GatewayLink(Link):
    """It replays by the agent's epoch and state, and searches each request for keys."""

    # The server stores no acknowledgement for a report that repeats the gateway's claim.
    ack_kind = "report"

    def __init__(self, worker, ports, recorder, seed, keys):
        self._keys, self._enforced = keys, {}
        super().__init__(worker, ports, recorder, seed)

    def overhear(self, life, head, body):
        self._keys.search(f"a call of the {self.worker} to the server", head.encode() + body)
        for agent in json.loads(body or "{}").get("agents", ()):
            self._enforced[life] = agent["enforced_epoch"]

    def epoch_known(self, life, query):
        return self._enforced.get(life, 0)

    def remember(self, answer, said):
        for agent in said["agents"]:
            super().remember(answer, agent)


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        with suppress(OSError):  # Workers hang up, and are killed.
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.link, self.life = self.server.link, self.server.link.life
        self.upstreams = {port: HTTPConnection("127.0.0.1", port, timeout=30) for port in self.link.ports}
        self.link.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.link.connections.discard(self.connection)
            for upstream in self.upstreams.values():
                upstream.close()

    def do_GET(self):
        link, url, asked = self.link, urlsplit(self.path), time.monotonic()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = url.path.removeprefix("/api/v1/").removeprefix("gateway/")
        query, trouble = dict(parse_qsl(url.query)), link.trouble
        link.overhear(self.life, f"{self.path} {self.headers}", body)
        after = link.epoch_known(self.life, query) if route == "feed" else None
        self._dawdle()
        began, replayed = time.monotonic(), trouble == "replay" and route == "feed" and bool(link.old_answers)
        if replayed:
            answer = link.old_answer(after, query["nonce"])
        else:
            answer = NO_ANSWER if trouble == "cut" else self._forward(body)
        facts = {"worker": link.worker, "life": self.life, "asked": asked, "began": began, "at": time.monotonic()}
        kind, details = self._describe(route, after, json.loads(body or "{}"), answer, replayed)
        self._dawdle()
        arrives = answer.status and link.trouble not in ("cut", "lose")
        link.recorder.note(
            kind, status=answer.status, delivered=time.monotonic() if arrives else None, **facts, **details
        )
        if arrives:
            self._answer(answer)
        else:
            self.close_connection = True
            if link.trouble == "lose":
                self.rfile.read(1)  # Until the worker gives up.

    do_POST = do_DELETE = do_GET

    def _dawdle(self):
        if self.link.trouble == "delay":
            time.sleep(self.link.chance.uniform(0, LONGEST_DELAY) * self.link.chance.randint(0, 1))

    def _forward(self, body):
        for upstream in self.link.chance.sample(list(self.upstreams.values()), len(self.upstreams)):
            try:
                upstream.request(self.command, self.path, body, dict(self.headers))
                with upstream.getresponse() as response:
                    headers = {name.lower(): value for name, value in response.getheaders()}
                    return Answer(response.status, headers, response.read())
            except ConnectionRefusedError:
                upstream.close()
            except (OSError, HTTPException):
                break
        return NO_ANSWER

    def _describe(self, route, after, sent, answer, replayed):
        said = json.loads(answer.body) if answer.status in (200, 201) and route in ("feed", "workers") else {}
        row = self.link.rows.get(self.headers["Authorization"].removeprefix("Bearer "))
        match route:
            case "feed":
                epoch, state = said.get("stop_epoch"), said.get("state")
                if said:
                    self.link.remember(answer, said)
                facts = {"row": row, "after": after, "epoch": epoch, "state": state}
                return "replay" if replayed else "feed", facts | {"lease": said.get("lease_seconds")}
            case "acks":
                claim = {"epoch": sent["enforced_epoch"], "stopped": sent["believes_stopped"], "seq": sent["seq"]}
                return self.link.ack_kind, {"row": row, **claim}
            case "workers":
                if said:
                    self.link.row = self.link.rows[said["token"]] = said["id"]
                return "enrol", {"row": said.get("id")}
        if route.endswith("/ended"):
            return "end", {"row": int(route.split("/")[1])}
        return {"workers/me": "sign_off", "gate": "gate", "usage": "usage"}[route], {"row": row}

    def _answer(self, answer):
        headers = {name: answer.headers[name] for name in (NONCE, "retry-after") if name in answer.headers}
        lines = [f"{name}: {value}\r\n" for name, value in (headers | {"content-length": len(answer.body)}).items()]
        self.wfile.write(f"HTTP/1.1 {answer.status} Relayed\r\n{''.join(lines)}\r\n".encode() + answer.body)
