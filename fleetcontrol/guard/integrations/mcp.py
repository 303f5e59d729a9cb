"""MCP: `MCPServer(middleware=[ServerGuard(guard)])` and `Client(server, middleware=[ClientGuard(guard)])`."""

from collections.abc import Iterable
from typing import Any

from mcp import StdioServerParameters

from fleetcontrol.guard._errors import Halted
from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard.integrations._boundaries import Boundaries
from fleetcontrol.guard.integrations._mcp_messages import EPOCH_KEY, peer_epoch, refusal, tool_name

__all__ = ["ClientGuard", "ServerGuard", "as_child"]

_HANDED_DOWN = [f"FLEETCONTROL_{name}" for name in ("URL", "TOKEN", "WORKER_ID", "PARENT_EPOCH")]


class ServerGuard:
    """Refuses tool calls during a halt, and cancels those in flight on a stop. List it last."""

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        self._boundaries = Boundaries(guard, read_only)

    async def __call__(self, ctx: Any, call_next: Any) -> Any:
        if ctx.method != "tools/call":
            return await call_next(ctx)
        await self._boundaries.guard._admission.peers.catch_up_async(peer_epoch(ctx.params))
        call = self._boundaries.tool(tool_name(ctx.params), wait=False)
        try:
            return await call.result_async(lambda: call_next(ctx))
        except Halted as halt:
            return refusal(halt, started=call.started)


class ClientGuard:
    """Holds tool calls during a pause, refuses and cancels them on a stop, and passes the epoch on. List it last."""

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        self._boundaries = Boundaries(guard, read_only)

    async def __call__(self, message: Any, call_next: Any) -> Any:
        if message.method != "tools/call":
            return await call_next(message)
        guard, call = self._boundaries.guard, self._boundaries.tool(tool_name(message.params))
        try:
            return await call.result_async(lambda: call_next(message.with_meta({EPOCH_KEY: guard.epoch})))
        except Halted as halt:
            return refusal(halt, started=call.started)


async def as_child(server: StdioServerParameters, guard: Guard, worker_id: str) -> StdioServerParameters:
    """Put a stdio server that has a guard of its own on the roster, and return the parameters to start it with.

    It gets its settings from `guard.child_env`, and none of the rest of this process's environment.
    """
    env = await guard.child_env_async(worker_id)
    return server.model_copy(update={"env": {**(server.env or {}), **{name: env[name] for name in _HANDED_DOWN}}})
