"""Pydantic AI: `Agent(model, capabilities=[GuardCapability(guard)])`."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

from fleetcontrol.guard import Guard
from fleetcontrol.guard.adapter import Adapter

__all__ = ["GuardCapability"]


class GuardCapability(AbstractCapability[Any]):
    """Model calls, tools and output functions wait out a pause. A stop cancels them, and the run raises `Stopped`."""

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        self._adapter = Adapter(guard, read_only=read_only)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """Innermost, so that another capability's retry comes through here again."""
        return CapabilityOrdering(position="innermost")

    async def wrap_model_request(self, ctx: Any, *, request_context: Any, handler: Any) -> Any:
        offered = request_context.model_request_parameters
        self._adapter.note_tools(tool.name for tool in offered.function_tools)
        call = self._adapter.model(hosted_tools=bool(offered.native_tools)).identify(ref=ctx.run_id)
        return await call.result_async(lambda: handler(request_context))

    async def wrap_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any) -> Any:
        tool = self._adapter.tool(call.tool_name, arguments=call.args or {}).identify(ref=ctx.run_id)
        return await tool.result_async(lambda: handler(args))

    async def wrap_output_process(self, ctx: Any, *, output_context: Any, output: Any, handler: Any) -> Any:
        if not output_context.has_function:
            return await handler(output)
        call = self._adapter.tool(output_context.function_name or "output function").identify(ref=ctx.run_id)
        return await call.result_async(lambda: handler(output))
