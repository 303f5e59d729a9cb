"""Relaying MCP between a client and a stdio server, with tool calls going through a guard."""

import json
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

import psutil

from fleetcontrol.guard._call import Call
from fleetcontrol.guard._errors import Halted
from fleetcontrol.guard.integrations._boundaries import Boundaries
from fleetcontrol.guard.integrations._mcp_messages import EPOCH_KEY, peer_epoch, refusal, tool_name

LOOK_SECONDS = 0.05
PARSE_ERROR, INVALID_REQUEST = -32700, -32600


class Outlet:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._lock = stream, threading.Lock()

    def write(self, line: bytes) -> None:
        with self._lock, suppress(OSError, ValueError):  # The other side has gone, which its reader will notice.
            self._stream.write(line)
            self._stream.flush()

    def send(self, **message: Any) -> None:
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._stream.close()


@dataclass
class Request:
    message: dict[str, Any]
    dispatched: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)  # The server has replied, or is dead.
    answer: threading.Lock = field(default_factory=threading.Lock)  # Whoever takes it answers the client.
    replied: bool = False


class Proxy:
    """A server need not confirm a cancellation, so a call is in flight until it is answered or the server is dead."""

    def __init__(
        self, boundaries: Boundaries, server: subprocess.Popen[bytes], client: IO[bytes], grace: float
    ) -> None:
        assert server.stdin
        self._boundaries, self._server, self._grace = boundaries, server, grace
        self._to_client, self._to_server = Outlet(client), Outlet(server.stdin)
        self._requests: dict[str | float, Request] = {}
        self._ending = threading.Lock()
        self._dead = False
        self._family: set[psutil.Process] = set()
        self.killed_by: Halted | None = None

    def run(self, client: IO[bytes]) -> int:
        """Until the server ends. Returns its exit status."""
        replies = threading.Thread(target=self._read_server, daemon=True)
        replies.start()
        threading.Thread(target=self._read_client, args=(client,), daemon=True).start()
        try:
            status = self._server.wait()
            replies.join(self._grace)
            return status
        finally:
            self.end_server()

    def end_server(self) -> None:
        with self._ending:
            self._note_family()
            for process in self._family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._server.kill()
            self._server.wait()
            self._dead = True
            for request in list(self._requests.values()):
                request.over.set()

    def _note_family(self) -> None:
        """A launcher's children are no longer its descendants once it has gone."""
        if self._server.returncode is None:
            with suppress(psutil.NoSuchProcess):
                self._family = {each for each in self._family if each.is_running()}
                self._family |= set(psutil.Process(self._server.pid).children(recursive=True))

    def _read_client(self, client: IO[bytes]) -> None:
        for line in client:
            if line.strip():
                self._from_client(line)
        self._note_family()
        self._to_server.close()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(self._grace)
        self.end_server()

    def _from_client(self, line: bytes) -> None:
        match _parsed(line):
            case {"method": "tools/call", "id": str() | int() | float() as key, "params": dict()} as message if (
                key not in self._requests
            ):
                request = self._requests[key] = Request(message)
                threading.Thread(target=self._call, args=(request,), daemon=True).start()
                request.dispatched.wait()  # So that what follows it, such as its cancellation, stays behind it.
            case {"method": "tools/call"} as message:
                self._reject(message.get("id"), INVALID_REQUEST, "A tool call needs params, and an id of its own.")
            case dict():
                self._to_server.write(line)
            case list():
                self._reject(None, INVALID_REQUEST, "Batches are not relayed. Send one message a line.")
            case _:
                # A more lenient server might find a tool call in it.
                self._reject(None, PARSE_ERROR, "This line is not a JSON-RPC message.")

    def _reject(self, key: object, code: int, message: str) -> None:
        self._to_client.send(id=key, error={"code": code, "message": message})

    def _read_server(self) -> None:
        assert self._server.stdout
        for line in self._server.stdout:
            match _parsed(line):
                case {"id": str() | int() | float() as key} as message if "method" not in message and (
                    request := self._requests.pop(key, None)
                ):
                    if request.answer.acquire(blocking=False):
                        self._to_client.write(line)
                    request.replied = True
                    request.over.set()
                case _:
                    self._to_client.write(line)

    def _call(self, request: Request) -> None:
        key, params = request.message["id"], request.message["params"]
        try:
            self._boundaries.guard._admission.peers.catch_up(peer_epoch(params))
            call = self._boundaries.tool(tool_name(params), wait=False)
            with suppress(ChildProcessError):
                call.result(lambda: self._relay(request, call))
        except Halted as halt:
            if not call.started:
                del self._requests[key]
                self._to_client.send(id=key, result=refusal(halt, started=False))
        finally:
            request.dispatched.set()

    def _relay(self, request: Request, call: Call) -> None:
        params = request.message["params"]
        meta = params["_meta"] if isinstance(params.get("_meta"), dict) else {}
        params["_meta"] = {**meta, EPOCH_KEY: self._boundaries.guard.epoch}
        self._to_server.send(**request.message)
        request.dispatched.set()
        while not request.over.wait(LOOK_SECONDS) and not self._dead:
            if (halt := call.interruption()) and request.answer.acquire(blocking=False):
                self._cancel(request, halt)
                raise halt
        if not request.replied:
            raise ChildProcessError("The server ended without answering.")

    def _cancel(self, request: Request, halt: Halted) -> None:
        key = request.message["id"]
        self._note_family()
        self._to_client.send(id=key, result=refusal(halt, started=True))
        # On a thread, because a server that has stopped reading must still be ended.
        notice = {"method": "notifications/cancelled", "params": {"requestId": key, "reason": str(halt)}}
        threading.Thread(target=self._to_server.send, kwargs=notice, daemon=True).start()
        if not request.over.wait(self._grace):
            self.killed_by = halt
            self.end_server()


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
