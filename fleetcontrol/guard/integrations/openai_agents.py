"""OpenAI Agents: `await GuardedRunner(guard).run(agent, input)`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from agents import Agent, RunConfig, Runner, RunResult, RunResultStreaming, UserError

from fleetcontrol.guard._errors import Halted
from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard.integrations._boundaries import Boundaries
from fleetcontrol.guard.integrations._openai_seams import RUN, Hooks, InputFilter, Provider, gate_model

__all__ = ["GuardedRunner"]


class GuardedRunner:
    """Takes `Runner`'s arguments. Model calls, tools and handoffs wait out a pause; a stop raises `Stopped`."""

    def __init__(self, guard: Guard, *, read_only: Iterable[str] = ()) -> None:
        self._boundaries = Boundaries(guard, read_only)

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
    def _guarding(self, options: dict[str, Any]) -> Iterator[Hooks]:
        config = options.get("run_config") or RunConfig()
        config = RunConfig(**config) if isinstance(config, dict) else config
        gate_model(config.model)
        options["run_config"] = replace(
            config,
            model_provider=Provider(config.model_provider),
            call_model_input_filter=InputFilter(config.call_model_input_filter),
        )
        hooks = options["hooks"] = Hooks(self._boundaries, options.get("hooks"))
        token = RUN.set(self._boundaries)
        try:
            yield hooks
        except BaseException as error:
            hooks.release()
            if isinstance(error, UserError) and isinstance(error.__cause__, Halted):
                raise error.__cause__ from None
            raise
        finally:
            RUN.reset(token)
