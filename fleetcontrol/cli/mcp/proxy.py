"""Relaying MCP between a client and a stdio server, with tool calls going through a guard."""

import json
import logging
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import IO, Any

from fleetcontrol.cli import Failure
from fleetcontrol.cli.mcp.calls import Calls, ToolCall
from fleetcontrol.cli.mcp.server import LineWriter, Server
from fleetcontrol.guard import Halted, Paused
from fleetcontrol.guard.adapter import ANY_TOOL, Adapter, OutcomeState, Work
from fleetcontrol.guard.integrations._mcp_messages import (
    GUARDED,
    TASK_ENDINGS,
    error_for,
    identity_of,
    peer_epoch,
    protocol_meta,
    refusal,
    task_in,
    tool_arguments,
    tool_name,
    tools_in,
)

LOOK_SECONDS = 0.25
PARSE_ERROR, INVALID_REQUEST = -32700, -32600
ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# Requests whose effect lasts for the session, and which a new server must therefore be sent too.
SETUP = ("initialize", "logging/setLevel", "resources/subscribe")

Key = str | float

log = logging.getLogger("fleetcontrol.mcp")


@dataclass
class Request:
    key: Key
    method: str
    params: dict[str, Any]
    call: ToolCall | None = None
    awaited: bool = True  # By the client, which does not know the proxy's own requests and is answered only once.

    @property
    def subject(self) -> tuple[str, str]:
        return self.method, str(self.params.get("cursor") or self.params.get("taskId") or self.params.get("uri"))


class Proxy:
    """Relays each line as it came. It outlasts a server that a stop has killed, since clients restart none.

    Threads only read and write. Everything is decided on the thread that calls `run`.
    """

    def __init__(self, adapter: Adapter, grace: float, child: str | None) -> None:
        self._guard, self._adapter, self._calls = adapter.guard, adapter, Calls(adapter, grace)
        self._grace, self._child = grace, child
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._open: dict[Key, Request] = {}
        self._asked_of_client: set[Key] = set()
        self._setup: dict[tuple[str, str], Request] = {}
        self._last_answers: dict[tuple[str, str], object] = {}
        self._input_ended = self._output_ended = False
        self._signal, self._kill_at, self._poll_at = 0, inf, -inf

    def run(self, start: Callable[[dict[str, str]], Server]) -> int:
        """Serves standard input and output. Returns the exit status, or minus the signal to die of."""
        if (environment := self._environment()) is None:
            return -self._signal
        self._start = partial(start, environment)
        self._start_server()
        self._client = LineWriter(sys.stdout.buffer)
        threading.Thread(target=self._read_client, args=(sys.stdin.buffer,), daemon=True).start()
        try:
            with self._adapter.on_change(self.wake):
                while (code := self._ending()) is None:
                    self._follow()
                    with suppress(Empty):
                        self._events.get(timeout=LOOK_SECONDS)()
            return code
        finally:
            self._server.kill()
            for call in self._calls:
                self._calls.end(call, dying=True)
            self._client.close(wait=True)

    def wake(self) -> None:
        self._events.put(lambda: None)

    def take_signal(self, number: int) -> None:
        """Queue a signal for the server, from any thread or a signal handler."""
        if number in (*ENDING_SIGNALS, signal.SIGKILL):
            self._signal = number
        self._events.put(partial(self._pass_on, number))

    # The server's life.

    @property
    def _serving(self) -> bool:
        return not (self._server.frozen or self._server.killed)

    def _environment(self) -> dict[str, str] | None:
        """The server's environment, without our token, which a tool could show. None if a signal came first."""
        if not self._child:
            return {name: value for name, value in os.environ.items() if not name.startswith("FLEETCONTROL_")}
        if (environment := self._enrol(self._child)) is None:
            log.warning("Waiting to start the server. %s", self._adapter.refusal)
        while environment is None and not self._signal:
            if self._guard.wait_until_running(LOOK_SECONDS):
                environment = self._enrol(self._child)
        return environment

    def _enrol(self, child: str) -> dict[str, str] | None:
        try:
            return self._guard.child_env(child)
        except (Halted, ValueError) as error:
            if self._guard.state == "run" and not isinstance(error, Paused):
                raise Failure(f"Cannot put the child {child!r} on the roster. {error}") from None
        return None

    def _ending(self) -> int | None:
        code = self._server.poll()
        if time.monotonic() >= self._kill_at:
            return -self._signal
        if code is not None and not self._signal and self._calls.outlast_a_stop():  # Some die of a cancellation.
            self._kill()
        if self._server.killed:
            return 0 if self._input_ended else None
        if code is not None and self._signal and self._server.tree.members():
            return None
        if code is not None:
            self._server.kill()  # What it left behind may be holding its output open.
        return code if self._output_ended else None

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGKILL or (number in ENDING_SIGNALS and not self._serving):
            self._kill_at = -inf
        elif number in ENDING_SIGNALS:
            self._kill_at = min(self._kill_at, time.monotonic() + self._grace)
            self._server.send_signal(number)
        elif self._serving:
            self._server.send_signal(number)

    def _follow(self) -> None:
        for call in self._calls.cancel_for_stop():
            self._cancel(call)
        halt = self._adapter.halt
        if self._refusal() is None:
            self._serve()
        elif self._calls.outlast_a_stop() and (self._server.frozen or self._calls.will_not_end()):
            self._kill()
        elif halt and halt.state == "pause" and (self._server.frozen or self._calls.will_not_end()):
            self._freeze()
        elif self._serving:
            self._poll_tasks()

    def _refusal(self) -> Halted | None:
        """What holds the server as a whole. A narrow pause does so only through a call that it names."""
        if self._guard.state != "run":
            return self._adapter.refusal
        return next(filter(None, (call.work.refusal for call in self._calls)), None)

    def _serve(self) -> None:
        if self._calls.outlast_a_stop():  # The resume came within the grace, and new calls must not die with these.
            self._kill()
        self._calls.count(True)
        if self._server.frozen:
            self._server.frozen = False
            self._server.tree.thaw()
        if self._server.killed and not self._input_ended:
            log.warning("Starting the server again.")
            self._start_server()
            self._restore_session()

    def _freeze(self) -> None:
        if not self._server.frozen:
            log.warning("Freezing the server, which may still be working on a call. %s", self._adapter.refusal)
        self._server.frozen = True
        if not self._server.tree.is_frozen():
            self._calls.count(True)  # Takes back the claim, if something has woken the server.
            self._calls.count(not self._server.tree.freeze())

    def _kill(self) -> None:
        stop = next(call.stop for call in self._calls if call.stop)
        log.warning("Killing the server, which did not confirm that its calls had ended. %s", stop)
        self._server.kill()
        self._server.killed, self._server.frozen = True, False
        for call in self._calls:
            self._calls.end(call)
        for request in [each for each in self._open.values() if each.method != "subscriptions/listen"]:
            if self._open.pop(request.key).awaited:
                self._client.send(id=request.key, error=error_for(stop))
        while self._asked_of_client:
            self._client.send(method="notifications/cancelled", params={"requestId": self._asked_of_client.pop()})

    def _start_server(self) -> None:
        self._server, self._output_ended = self._start(), False
        threading.Thread(target=self._read_server, args=(self._server,), daemon=True).start()

    def _restore_session(self) -> None:
        subscriptions = list(self._open.values())
        for request in self._setup.values():
            self._ask(request.method, request.params)
            if request.method == "initialize":
                self._server.input.hold_until(self._server.initialized)
                self._server.input.send(method="notifications/initialized")
        for request in subscriptions:
            self._server.input.send(id=request.key, method=request.method, params=request.params)

    # The proxy's own messages.

    def _cancel(self, call: ToolCall) -> None:
        assert call.stop
        if call.task_id and call.task_status != "cancelled":
            self._ask("tasks/cancel", {"taskId": call.task_id, "_meta": call.meta})
        for request in self._open.values():
            if request.call is call and call.cancelled_by_stop:
                request.awaited = False
                self._client.send(id=request.key, result=refusal(call.stop, request.params, started=True))
                notice = {"requestId": request.key, "reason": str(call.stop)}
                self._server.input.send(method="notifications/cancelled", params=notice)
        self._leave_to_child(call)

    def _poll_tasks(self) -> None:
        if (now := time.monotonic()) < self._poll_at:
            return
        self._poll_at = now + LOOK_SECONDS
        polled = {request.subject for request in self._open.values()}
        for call in self._calls:
            if call.task_id and ("tasks/get", call.task_id) not in polled:
                self._ask("tasks/get", {"taskId": call.task_id, "_meta": call.meta})

    def _ask(self, method: str, params: dict[str, Any]) -> None:
        key = f"fleetcontrol-{uuid.uuid4()}"
        self._open[key] = Request(key, method, params, awaited=False)
        self._server.input.send(id=key, method=method, params=params)

    def _leave_to_child(self, call: ToolCall) -> None:
        """Stop counting a call if the server has a guard of its own, which answers for it unless frozen or killed."""
        if self._child:
            self._calls.leave(call)

    # From the client.

    def _read_client(self, lines: IO[bytes]) -> None:
        for line in lines:
            if not line.strip():
                continue
            if isinstance(message := _parsed(line), dict) and message.get("method") in GUARDED:
                self._adapter.catch_up(peer_epoch(message.get("params")))
                with suppress(Halted):
                    self._guard.check("write", effect=False)  # Waits for the guard's first answer.
            self._hand_over(partial(self._from_client, message, line))
            self._server.input.flush()
        self._hand_over(self._end_input)

    def _hand_over(self, event: Callable[[], object]) -> None:
        """Queue an event and wait until it is handled, so that a reader takes in no more than the other side does."""
        handled = threading.Event()
        self._events.put(event)
        self._events.put(handled.set)
        handled.wait()

    def _end_input(self) -> None:
        self._input_ended = True
        self._server.input.close()

    def _from_client(self, message: Any, line: bytes) -> None:
        match message:
            case {"method": str(), "id": str() | int() | float() as key} if key in self._open:
                self._reject(key, INVALID_REQUEST, "A request needs an id of its own.")
            case {"method": str(method), "id": str() | int() | float() as key, "params": dict(params)}:
                self._relay(Request(key, method, params), line)
            case {"method": method} if method in GUARDED:
                self._reject(message.get("id"), INVALID_REQUEST, f"{method} needs params and an id.")
            case {"method": str(method), "id": str() | int() | float() as key}:
                self._relay(Request(key, method, {}), line)
            case dict():
                self._note_from_client(message)
                self._server.input.write(line)
            case list():
                self._reject(None, INVALID_REQUEST, "Batches are not relayed. Send one message a line.")
            case _:
                # A more lenient server might find a tool call in it.
                self._reject(None, PARSE_ERROR, "This line is not a JSON-RPC message.")

    def _reject(self, key: object, code: int, message: str) -> None:
        self._client.send(id=key, error={"code": code, "message": message})

    def _relay(self, request: Request, line: bytes) -> None:
        if (request.method in GUARDED or not self._serving) and (halt := self._admit(request)):
            return self._answer_in_halt(request, halt)
        if request.method == "tasks/update" and (call := self._calls.with_task(request.params.get("taskId"))):
            call.task_status = "working"
        self._open[request.key] = request
        return self._server.input.write(line)

    def _admit(self, request: Request) -> Halted | None:
        if not self._serving and (halt := self._refusal()):  # Thawing would wake the call that it is frozen for.
            return halt
        if request.method != "tools/call":
            call = self._calls.with_task(request.params.get("taskId"))
            tool = (call and call.work.name) or ANY_TOOL
            if request.method in GUARDED and (halt := self._adapter.refusal_of("write", tool=tool)):
                return halt
            self._serve()
            return None
        try:
            (work := self._work_of(request)).start()
        except Halted as halt:
            return halt
        self._serve()
        request.call = ToolCall(work, protocol_meta(request.params))
        self._calls.add(request.call)
        return None

    def _work_of(self, request: Request) -> Work:
        work = self._adapter.tool_work(tool_name(request.params), arguments=tool_arguments(request.params))
        return work.identify(**identity_of(request.params))

    def _answer_in_halt(self, request: Request, halt: Halted) -> None:
        if request.method == "tools/call":
            self._work_of(request).report_refusal(halt)
            self._client.send(id=request.key, result=refusal(halt, request.params, started=False))
        elif request.method == "ping" or request.subject in self._last_answers:
            # Clients drop a server that fails these.
            self._client.send(id=request.key, result=self._last_answers.get(request.subject, {}))
        else:
            self._client.send(id=request.key, error=error_for(halt))

    def _note_from_client(self, message: dict[str, Any]) -> None:
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": str() | int() | float() as key}}:
                if (request := self._open.get(key)) and request.call:
                    request.params = {}  # It may stay for days, and its arguments may be large.
                    self._calls.cancel(request.call)
                    self._leave_to_child(request.call)
                else:
                    self._open.pop(key, None)
            case {"id": str() | int() | float() as key}:
                self._asked_of_client.discard(key)

    # From the server.

    def _read_server(self, server: Server) -> None:
        with server.output as lines:
            for line in lines:
                self._hand_over(partial(self._from_server, server, _parsed(line), line))
                self._client.flush()
        self._hand_over(partial(self._end_output, server))

    def _end_output(self, server: Server) -> None:
        self._output_ended |= server is self._server

    def _from_server(self, server: Server, message: Any, line: bytes) -> None:
        if server.killed:
            return
        match message:
            case {"method": _, "id": str() | int() | float() as key}:
                self._asked_of_client.add(key)
            case {"method": "notifications/tasks" | "notifications/tasks/status", "params": params}:
                self._note_task(params)
            case {"id": str() | int() | float() as key} if request := self._open.pop(key, None):
                self._note_answer(request, message.get("result"))
                if not request.awaited:
                    return
        self._client.write(line)

    def _note_answer(self, request: Request, result: object) -> None:
        if request.call:
            self._note_result(request.call, result)
        elif request.method.startswith("tasks/") and (call := self._calls.with_task(request.params.get("taskId"))):
            self._note_answer_about(call, request, result)
        elif request.method == "resources/unsubscribe":
            self._setup.pop(("resources/subscribe", request.subject[1]), None)
        elif result is not None and request.method in SETUP:
            self._setup[request.subject] = request
        elif result is not None and request.method.endswith(("/list", "/discover", "ping")):
            self._last_answers[request.subject] = result
            self._adapter.note_tools(tools_in(result))
        if request.method == "initialize":
            self._server.initialized.set()

    def _note_result(self, call: ToolCall, result: object) -> None:
        if task := task_in(result):
            call.task_id = task.id
            call.work.identify(ref=task.id)
            self._note_task(result)
            if call.stop:
                self._cancel(call)
            self._leave_to_child(call)
        elif result is not None or call.cancelled_at == inf:
            # Older SDKs answer a cancellation with an error at once, while the tool's thread goes on.
            self._calls.end(call, _state_of(result))

    def _note_answer_about(self, call: ToolCall, request: Request, result: object) -> None:
        if request.method == "tasks/result" and result is not None:
            self._calls.end(call, _state_of(result))
        elif request.method == "tasks/get" and result is None:  # It has expired, and nothing more will be heard of it.
            self._calls.cancel(call)
        elif request.method == "tasks/get":
            self._last_answers[request.subject] = result
        self._note_task(result)

    def _note_task(self, carrier: object) -> None:
        if (task := task_in(carrier)) and (call := self._calls.with_task(task.id)):
            call.task_status = task.status
            if task.status == "cancelled":  # A server says so even if the work goes on.
                self._calls.cancel(call)
            elif task.status in TASK_ENDINGS:
                self._last_answers.pop(("tasks/get", task.id), None)
                self._calls.end(call, TASK_ENDINGS[task.status])


def _state_of(result: object) -> OutcomeState:
    if not isinstance(result, dict) or result.get("isError"):
        return "failed"
    return "input_required" if result.get("resultType") == "input_required" else "completed"


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
