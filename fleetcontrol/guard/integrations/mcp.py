"""MCP: `MCPServer(middleware=[ServerGuard(guard)])` and `Client(server, middleware=[ClientGuard(guard)])`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mcp import MCPError, StdioServerParameters
from mcp.types import CONNECTION_CLOSED, INVALID_PARAMS, REQUEST_TIMEOUT, Request
from pydantic import TypeAdapter

from fleetcontrol.guard import Canceled, Guard, Halted, Outcome
from fleetcontrol.guard.adapter import ANY_TOOL, Adapter, Work
from fleetcontrol.guard.integrations._mcp_messages import (
    CALL_KEY,
    EPOCH_KEY,
    GUARDED,
    TASK_ENDINGS,
    UNCONFIRMED,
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

__all__ = ["ClientGuard", "ServerGuard", "as_child"]

_HANDED_DOWN = [f"FLEETCONTROL_{name}" for name in ("URL", "TOKEN", "WORKER_ID", "PARENT_EPOCH", "LABELS")]
_POLL_SECONDS, _POLL_SECONDS_IN_HALT = 5.0, 0.25
_LONGEST_SILENCE = 60.0

_Send = Callable[[str], Awaitable[Any]]  # Takes the id of the call, if it is one.
_Ask = Callable[[str, str], Awaitable[Any]]  # Takes a method and a task's id.


class _Middleware:
    _waits: bool

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        self._guard, self._adapter = guard, Adapter(guard, read_only=read_only)
        self._tasks: dict[_OpenTask, asyncio.Task[None]] = {}

    async def _pass(self, method: str, params: Mapping[str, Any], send: _Send, ask: _Ask) -> Any:
        return await (self._call(params, send, ask) if method == "tools/call" else self._update(params, send))

    async def _call(self, params: Mapping[str, Any], send: _Send, ask: _Ask) -> Any:
        call = self._adapter.tool(tool_name(params), wait=self._waits, arguments=tool_arguments(params))
        call.identify(**identity_of(params))

        async def work() -> Any:
            if task := task_in(result := await send(call.call_id)):
                opened = _OpenTask(task.id, self._adapter, call.detach().identify(ref=task.id), ask)
                self._tasks[opened] = asyncio.create_task(opened.follow())
                self._tasks[opened].add_done_callback(lambda _: self._forget(opened))
            return result

        try:
            return await call.result_async(work)
        except Halted as halt:
            if not (call.started or self._waits):
                call.report_refusal(halt)
            return refusal(halt, params, started=call.started)

    def _noted(self, result: Any) -> Any:
        self._adapter.note_tools(tools_in(result))
        return result

    def _forget(self, task: "_OpenTask") -> None:
        task.work.end()
        del self._tasks[task]

    async def _update(self, params: Mapping[str, Any], send: _Send) -> Any:
        tool = next((task.work.name for task in self._tasks if task.id == params.get("taskId")), "") or ANY_TOOL
        try:
            async with self._adapter.action("write", "input for a task", tool=tool, wait=self._waits):
                for task in self._tasks:
                    if task.id == params.get("taskId"):
                        task.take_input(params.get("inputResponses") or ())
                return await send("")
        except Halted as halt:
            raise MCPError(**error_for(halt)) from None


class ServerGuard(_Middleware):
    """Refuses tool calls during a halt, and cancels those in flight on a stop, with their tasks. List it last."""

    _waits = False

    async def __call__(self, ctx: Any, call_next: Any) -> Any:
        if ctx.method not in GUARDED:
            return self._noted(await call_next(ctx))

        def ask(method: str, task_id: str) -> Any:
            params = {"taskId": task_id, "_meta": protocol_meta(ctx.params)}
            return call_next(replace(ctx, method=method, params=params))

        await self._adapter.catch_up_async(peer_epoch(ctx.params))
        return await self._pass(ctx.method, ctx.params or {}, lambda _: call_next(ctx), ask)


class ClientGuard(_Middleware):
    """Holds tool calls during a pause, refuses and cancels them on a stop, and passes the epoch on. List it last."""

    _waits = True

    async def __call__(self, message: Any, call_next: Any) -> Any:
        if message.method not in GUARDED:
            return self._noted(await call_next(message))

        def send(call: str) -> Any:
            return call_next(message.with_meta({EPOCH_KEY: self._guard.epoch, **({CALL_KEY: call} if call else {})}))

        def ask(method: str, task_id: str) -> Any:
            request = _TaskRequest(method=method, params={"taskId": task_id})
            return message.context.send_request(request, _ANY_RESULT, _POLL_SECONDS)

        return await self._pass(message.method, message.params, send, ask)


class _TaskRequest(Request[dict[str, Any], str]):
    name_param = "taskId"


_ANY_RESULT = TypeAdapter(dict[str, Any])


class _OpenTask:
    """The task that a tool call returned, in flight until its server says that it has ended or waits for input."""

    def __init__(self, task_id: str, adapter: Adapter, work: Work, ask: _Ask) -> None:
        self.id, self._adapter, self.work, self._ask = task_id, adapter, work, ask
        self._answered: set[str] = set()
        self._cancelled = False

    def take_input(self, answered: Iterable[str]) -> None:
        self._answered.update(answered)
        self.work.retain()

    async def follow(self) -> None:
        outcome, heard_at = None, time.monotonic()
        while outcome is None:
            await self._adapter.sleep(self._until_due())
            try:
                outcome, heard_at = self._outcome_of(await self._poll()), time.monotonic()
            except Exception as error:
                expired = isinstance(error, MCPError) and error.code == INVALID_PARAMS
                # A client that was closed fails just as a connection that will come back does.
                if expired or time.monotonic() - heard_at > _LONGEST_SILENCE:
                    outcome = self.work.outcome("unknown", UNCONFIRMED)
                await asyncio.sleep(_POLL_SECONDS_IN_HALT)
        if self.work.interruption or self.work.halted:
            self._adapter.report(outcome)

    def _until_due(self) -> Iterator[float]:
        if self._cancelled or not self.work.interruption:
            yield _POLL_SECONDS_IN_HALT if self.work.halted else _POLL_SECONDS

    async def _poll(self) -> Any:
        if self.work.interruption and not self._cancelled:
            self.work.retain()
            try:
                await self._ask("tasks/cancel", self.id)
            except MCPError as error:
                if error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT):  # With any other, it may have ended.
                    raise
            self._cancelled = True
        return await self._ask("tasks/get", self.id)

    def _outcome_of(self, answer: Any) -> Outcome | None:
        halt, status = self.work.interruption, answer["status"]
        if status in TASK_ENDINGS:
            return self.work.outcome(TASK_ENDINGS[status])
        if status == "cancelled":
            return self.work.cut_short(halt or Canceled())
        # After an update, a server may go on naming the questions that it answered.
        if status == "input_required" and not halt and set(answer.get("inputRequests") or ()) - self._answered:
            self.work.release()
        else:
            self.work.retain()
        return None


async def as_child(server: StdioServerParameters, guard: Guard, worker_id: str) -> StdioServerParameters:
    """Put a stdio server that has a guard of its own on the roster, and return the parameters to start it with.

    It gets its settings from `guard.child_env`, and none of the rest of this process's environment.
    """
    env = await guard.child_env_async(worker_id)
    return server.model_copy(update={"env": {**(server.env or {}), **{name: env[name] for name in _HANDED_DOWN}}})
