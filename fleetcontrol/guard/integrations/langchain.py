"""LangChain and LangGraph: `create_agent(model, tools, middleware=[GuardMiddleware(guard)])`."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar, cast

from langchain.agents.middleware import AgentMiddleware
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp

from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.adapter import Adapter, Call

__all__ = ["GuardMiddleware"]

Node = TypeVar("Node", bound=Callable[..., Any])


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """Model calls and tools wait out a pause. On a stop the run raises `Stopped`. List it last."""

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        super().__init__()
        self._adapter = Adapter(guard, read_only=read_only)

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        with _past_retries():
            return self._model(request).result(lambda: handler(request))

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        with _past_retries():
            return await self._model(request).result_async(lambda: handler(request))

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        with _past_retries():
            return self._tool(request).result(lambda: handler(self._checked(request)))

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        with _past_retries():
            call = self._tool(request)
            return await call.result_async(lambda: handler(self._checked(request)))

    def node(self, function: Node) -> Node:
        """Guard a function that is a node of your own graph, as a `transition` that may have side effects."""
        name = getattr(function, "__name__", "node")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A generator runs after its call has returned. Use guard.action inside it.")

        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with _past_retries():
                return self._node(name).result(lambda: function(*args, **kwargs))

        @wraps(function)
        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            with _past_retries():
                return await self._node(name).result_async(lambda: function(*args, **kwargs))

        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        return cast("Node", guarded_async if is_async else guarded)

    def _tool(self, request: Any) -> Call:
        return self._adapter.tool(request.tool_call["name"], arguments=request.tool_call["args"]).identify(
            ref=_run_id()
        )

    def _model(self, request: Any) -> Call:
        self._adapter.note_tools(getattr(tool, "name", None) for tool in request.tools)
        hosted_tools = any(isinstance(tool, dict) for tool in request.tools)
        return self._adapter.model(hosted_tools=hosted_tools).identify(ref=_run_id())

    def _node(self, name: str) -> Call:
        return self._adapter.call("transition", name).identify(ref=_run_id())

    def _checked(self, request: Any) -> Any:
        """The request with a tool that checks the guard itself, since a later retry middleware skips this one."""
        if (tool := request.tool) is None:
            return request

        def invoke(*args: Any, **kwargs: Any) -> Any:
            with _past_retries():
                self._adapter.wait("write", tool=tool.name)
            return tool.invoke(*args, **kwargs)

        async def ainvoke(*args: Any, **kwargs: Any) -> Any:
            with _past_retries():
                await self._adapter.wait_async("write", tool=tool.name)
            return await tool.ainvoke(*args, **kwargs)

        return request.override(tool=tool.model_copy(update={"invoke": invoke, "ainvoke": ainvoke}))


def _run_id() -> object:
    """The thread, by which a checkpointed run is resumed. Failing that, the step's run, which a trace shows."""
    try:
        config = get_config()
    except RuntimeError:  # A node that is called outside any graph.
        return ""
    return config.get("configurable", {}).get("thread_id") or getattr(config.get("callbacks"), "parent_run_id", "")


@contextmanager
def _past_retries() -> Iterator[None]:
    """Raise a refusal as one of LangGraph's signals, the only exceptions that retries and error handlers let by."""
    try:
        yield
    except GraphBubbleUp:
        raise
    except Halted as halt:
        kind: Any = type(halt)
        raise _signal(kind)(*halt.args) from None


@cache
def _signal(kind: Any) -> Any:
    return type(kind.__name__, (kind, GraphBubbleUp), {"__module__": __name__})
