"""OpenAI Agents: `await GuardedRunner(guard).run(agent, input)`.

The SDK's hooks are not told when a call fails, and its own retries skip them. So each model, function tool and handoff
is wrapped in place as the run meets it. Outside a guarded run the wrappers only pass calls on.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, get_origin

import agents
from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelProvider,
    RunConfig,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    UserError,
)

from fleetcontrol.guard import Guard, Halted, Stopped
from fleetcontrol.guard.adapter import Adapter, Call, Work

__all__ = ["GuardedRunner"]
_RUN: ContextVar[Adapter | None] = ContextVar("fleetcontrol_openai_run", default=None)
_LOCAL_TOOLS = (FunctionTool, agents.CustomTool, agents.ComputerTool, agents.ApplyPatchTool, agents.LocalShellTool)


class GuardedRunner:
    """Takes `Runner`'s arguments. Model calls, tools and handoffs wait out a pause; a stop raises `Stopped`."""

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        self._adapter = Adapter(guard, read_only=read_only)

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        with self._guarding(options) as hooks:
            result = await Runner.run(starting_agent, input, **options)
        hooks.release()
        return result

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        with self._guarding(options) as hooks:
            result = Runner.run_sync(starting_agent, input, **options)
        hooks.release()
        return result

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        with self._guarding(options) as hooks:
            result = Runner.run_streamed(starting_agent, input, **options)
        assert result.run_loop_task
        result.run_loop_task.add_done_callback(lambda _: hooks.release())
        return result

    @contextmanager
    def _guarding(self, options: dict[str, Any]) -> Iterator["_Hooks"]:
        config = options.get("run_config") or RunConfig()
        config = RunConfig(**config) if isinstance(config, dict) else config
        _gate_model(config.model)
        options["run_config"] = replace(
            config,
            model_provider=_Provider(config.model_provider),
            call_model_input_filter=_InputFilter(config.call_model_input_filter),
        )
        hooks = options["hooks"] = _Hooks(self._adapter, options.get("hooks"))
        token = _RUN.set(self._adapter)
        try:
            yield hooks
        except BaseException as error:
            hooks.release()
            if isinstance(error, UserError) and isinstance(error.__cause__, Halted):
                raise error.__cause__ from None
            raise
        finally:
            _RUN.reset(token)


class _Gated:
    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if adapter := _RUN.get():
            return self._around(adapter, lambda: self.__wrapped__(*args, **kwargs), args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _gate(owner: Any, attribute: str, around: Callable[..., Any]) -> None:
    if not isinstance(original := getattr(owner, attribute), _Gated):
        setattr(owner, attribute, _Gated(original, around))


def _gate_model(model: object) -> None:
    if isinstance(model, Model):
        _gate(model, "get_response", _respond)
        _gate(model, "stream_response", _stream)


def _trace_id() -> str:
    """Nothing while tracing is off."""
    trace = agents.get_current_trace()
    return trace.trace_id if trace and trace.trace_id != "no-op" else ""


def _traced(call: Call) -> Call:
    return call.identify(ref=_trace_id())


def _gate_tool(tool: FunctionTool) -> None:
    name = tool.name

    def around(adapter: Adapter, call: Callable[[], Awaitable[Any]], args: Any, kwargs: Any) -> Awaitable[Any]:
        # After the context come the model's arguments, as text.
        return _traced(adapter.tool(name, arguments=next(iter(args[1:]), None))).result_async(call)

    _gate(tool, "on_invoke_tool", around)


@contextmanager
def _listed_if_refused(work: Work) -> Iterator[None]:
    try:
        yield
    except Halted as refusal:
        work.identify(ref=_trace_id()).report_refusal(refusal)
        raise


def _gate_handoff(handoff: Any) -> None:
    name, tool = handoff.agent_name, handoff.tool_name
    _gate(
        handoff,
        "on_invoke_handoff",
        lambda run, call, *_: _traced(run.call("handoff", name, tool=tool)).result_async(call),
    )


def _gate_what_is_offered(adapter: Adapter, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Wrap the tools and handoffs that a model call offers. Returns whether the provider may run one of the tools."""
    given = inspect.signature(Model.get_response).bind_partial(None, *args, **kwargs).arguments
    adapter.note_tools(tool.name for tool in given["tools"])
    for handoff in given["handoffs"]:
        _gate_handoff(handoff)
    for tool in given["tools"]:
        if isinstance(tool, FunctionTool):
            _gate_tool(tool)
    return any(not isinstance(tool, _LOCAL_TOOLS) and not getattr(tool, "executor", None) for tool in given["tools"])


async def _respond(adapter: Adapter, call: Callable[[], Awaitable[Any]], args: Any, kwargs: Any) -> Any:
    return await _traced(adapter.model(hosted_tools=_gate_what_is_offered(adapter, args, kwargs))).result_async(call)


async def _stream(adapter: Adapter, call: Callable[[], Any], args: Any, kwargs: Any) -> AsyncIterator[Any]:
    action = adapter.streamed_model(hosted_tools=_gate_what_is_offered(adapter, args, kwargs))
    async with action, aclosing(call()) as events:
        async for event in events:
            if isinstance(refusal := adapter.refusal, Stopped):
                raise refusal
            yield event


class _Provider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        _gate_model(model := self._provider.get_model(model_name))
        return model

    async def aclose(self) -> None:
        await self._provider.aclose()


class _InputFilter:
    """Wraps each agent's model before it is called. Unlike hooks, a filter reaches agents that run as tools."""

    def __init__(self, own: Any) -> None:
        self._own = own

    async def __call__(self, data: Any) -> Any:
        _gate_model(data.agent.model)
        if adapter := _RUN.get():
            # Before the call's own timeout starts.
            with _listed_if_refused(adapter.work("spend", "model call", tool="", effect=False)):
                await adapter.wait_async("spend", tool="", effect=False)
        filtered = self._own(data) if self._own else data.model_data
        return await filtered if inspect.isawaitable(filtered) else filtered


class _Hooks(RunHooks[Any]):
    """Tools that are not functions count as in flight from their start to their end, or failing that the turn's."""

    def __init__(self, adapter: Adapter, own: RunHooks[Any] | None) -> None:
        self._adapter, self._own = adapter, own or RunHooks()
        self._running: list[Work] = []
        for name in vars(get_origin(RunHooks)):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(self._own, name))

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        if isinstance(tool, FunctionTool):
            _gate_tool(tool)  # A run that is resumed after an approval gets here before any model call.
            # Before the tool's own timeout starts.
            with _listed_if_refused(self._adapter.tool_work(tool.name)):
                await self._adapter.wait_async("write", tool=tool.name)
        else:
            async with self._adapter.action("write", tool.name, tool=tool.name, wait=True):
                self._running.append(work := self._adapter.tool_work(tool.name).identify(ref=_trace_id()))
                work.retain()
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        work = next((each for each in self._running if each.name == tool.name), None)
        if work and not isinstance(tool, FunctionTool):
            self._running.remove(work)
            if work.interruption:
                self._adapter.report(work.outcome("completed"))
            work.end(completed=True)
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_llm_start(self, *args: Any, **kwargs: Any) -> None:
        self.release()
        await self._own.on_llm_start(*args, **kwargs)

    def release(self) -> None:
        while self._running:
            if (work := self._running.pop()).interruption:
                self._adapter.report(work.cut_short(work.interruption))
            work.end()
