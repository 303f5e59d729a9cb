"""Where the guard gets into a run of OpenAI Agents.

The SDK's hooks are not told when a call fails, and its own retries skip them. So each model, function tool and handoff
is wrapped in place as the run meets it. Outside a guarded run the wrappers only pass calls on.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

import agents
from agents import FunctionTool, Model, ModelProvider, RunHooks

from fleetcontrol.guard._errors import Stopped
from fleetcontrol.guard._tasks import Call
from fleetcontrol.guard.integrations._boundaries import Boundaries

RUN: ContextVar[Boundaries | None] = ContextVar("fleetcontrol_openai_run", default=None)
_LOCAL_TOOLS = (FunctionTool, agents.CustomTool, agents.ComputerTool, agents.ApplyPatchTool, agents.LocalShellTool)


class _Gated:
    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if boundaries := RUN.get():
            return self._around(boundaries, lambda: self.__wrapped__(*args, **kwargs), args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _gate(owner: Any, attribute: str, around: Callable[..., Any]) -> None:
    if not isinstance(original := getattr(owner, attribute), _Gated):
        setattr(owner, attribute, _Gated(original, around))


def gate_model(model: object) -> None:
    if isinstance(model, Model):
        _gate(model, "get_response", _respond)
        _gate(model, "stream_response", _stream)


def _gate_tool(tool: FunctionTool) -> None:
    name = tool.name
    _gate(tool, "on_invoke_tool", lambda boundaries, call, *_: boundaries.tool(name).result_async(call))


def _gate_handoff(handoff: Any) -> None:
    name = handoff.agent_name
    _gate(handoff, "on_invoke_handoff", lambda run, call, *_: Call(run.guard, "handoff", name).result_async(call))


def _gate_what_is_offered(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the provider may run a tool."""
    given = inspect.signature(Model.get_response).bind_partial(None, *args, **kwargs).arguments
    for handoff in given["handoffs"]:
        _gate_handoff(handoff)
    for tool in given["tools"]:
        if isinstance(tool, FunctionTool):
            _gate_tool(tool)
    return any(not isinstance(tool, _LOCAL_TOOLS) and not getattr(tool, "executor", None) for tool in given["tools"])


async def _respond(boundaries: Boundaries, call: Callable[[], Awaitable[Any]], args: Any, kwargs: Any) -> Any:
    return await boundaries.model(hosted_tools=_gate_what_is_offered(args, kwargs)).result_async(call)


async def _stream(boundaries: Boundaries, call: Callable[[], Any], args: Any, kwargs: Any) -> AsyncIterator[Any]:
    action = boundaries.streamed_model(hosted_tools=_gate_what_is_offered(args, kwargs))
    async with action, aclosing(call()) as events:
        async for event in events:
            if isinstance(refusal := boundaries.guard._admission.refusal(), Stopped):
                raise refusal
            yield event


class Provider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        gate_model(model := self._provider.get_model(model_name))
        return model

    async def aclose(self) -> None:
        await self._provider.aclose()


class InputFilter:
    """Unlike hooks, it is handed down to an agent that runs as a tool."""

    def __init__(self, own: Any) -> None:
        self._own = own

    async def __call__(self, data: Any) -> Any:
        gate_model(data.agent.model)
        if boundaries := RUN.get():
            await boundaries.wait_async("spend")  # Before the call's own timeout starts.
        filtered = self._own(data) if self._own else data.model_data
        return await filtered if inspect.isawaitable(filtered) else filtered


class Hooks(RunHooks[Any]):
    """Tools that are not functions count as in flight from their start to their end, or failing that the turn's."""

    def __init__(self, boundaries: Boundaries, own: RunHooks[Any] | None) -> None:
        self._boundaries, self._own = boundaries, own or RunHooks()
        self._running: list[tuple[str, str]] = []
        for name in vars(RunHooks.__origin__):  # type: ignore[attr-defined]
            if name.startswith("on_") and name not in vars(Hooks):
                setattr(self, name, getattr(self._own, name))

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        if isinstance(tool, FunctionTool):
            _gate_tool(tool)  # A run that is resumed after an approval gets here before any model call.
            await self._boundaries.wait_async("write")  # Before the tool's own timeout starts.
        else:
            async with self._boundaries.guard.action("write", tool.name, wait=True):
                self._running.append(("write", tool.name))
                self._boundaries.guard._admission.hold(self._running[-1])
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        if not isinstance(tool, FunctionTool) and (label := ("write", tool.name)) in self._running:
            self._running.remove(label)
            self._boundaries.guard._admission.leave(label, True)
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_llm_start(self, *args: Any, **kwargs: Any) -> None:
        self.release()
        await self._own.on_llm_start(*args, **kwargs)

    def release(self) -> None:
        while self._running:
            self._boundaries.guard._admission.leave(self._running.pop(), False)
