import asyncio

import pytest
from agents import Agent, ModelProvider, ModelSettings, RunConfig, RunHooks, Runner, ShellTool, function_tool
from agents.retry import ModelRetrySettings
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from fleetcontrol.guard import Stopped
from fleetcontrol.guard.integrations.openai_agents import GuardedRunner
from tests.guard.integrations.scripted import openai_model
from tests.guard.integrations.waiting import until

pytestmark = pytest.mark.anyio
MODEL = ("spend", "model call")


def stepper(work, **options):
    async def step(name: str) -> str:
        await work()
        return f"did {name}"

    return Agent("stepper", model=openai_model(["first"]), tools=[function_tool(step, **options)])


async def run(guard, agent, streamed=False, **options):
    if not streamed:
        return await GuardedRunner(guard).run(agent, "Go.", **options)
    result = GuardedRunner(guard).run_streamed(agent, "Go.", **options)
    async for _ in result.stream_events():
        pass
    return result


@pytest.mark.parametrize("streamed", [False, True])
async def test_named_models_handoffs_and_tools_are_boundaries_and_the_callers_hooks_still_run(guard, streamed):
    class Models(ModelProvider):
        def get_model(self, name):
            return ScriptedModel([[function_call("transfer_to_stepper", {}, call_id="1")]])

    class Hooks(RunHooks):
        async def on_handoff(self, context, from_agent, to_agent):
            heard.append(to_agent.name)

    heard, agent = [], Agent("triage", model="named", handoffs=[stepper(lambda: asyncio.sleep(0))])
    result = await run(guard, agent, streamed, run_config=RunConfig(model_provider=Models()), hooks=Hooks())
    assert (result.final_output, heard) == ("done", ["stepper"])
    assert guard.actions == [MODEL, ("handoff", "stepper"), MODEL, ("write", "step"), MODEL]


async def test_a_stop_reaches_the_tool_of_an_agent_that_is_itself_a_tool(guard):
    inner = stepper(lambda: (guard.stop(), asyncio.sleep(600))[1])
    model = ScriptedModel([[function_call("inner", {"input": "Go."}, call_id="1")]])
    with pytest.raises(Stopped):
        await run(guard, Agent("outer", model=model, tools=[inner.as_tool("inner", "Steps.")]))
    await until(lambda: guard.believes_stopped)
    assert ("write: inner", "write: step") in [outcome.effects for outcome in guard.outcomes]


async def test_the_sdks_retry_of_a_model_call_waits_out_a_pause(guard):
    def fail(call):
        guard.pause()
        raise ConnectionError

    model = ScriptedModel([ModelStep(responder=fail), [assistant_message("done")]])
    retry = ModelRetrySettings(max_retries=1, backoff={"initial_delay": 0}, policy=lambda context: True)
    running = asyncio.ensure_future(run(guard, Agent("agent", model=model, model_settings=ModelSettings(retry=retry))))
    await until(lambda: guard.believes_stopped)
    await asyncio.sleep(0.1)
    assert len(model.calls) == 1
    guard.resume()
    assert (await running).final_output == "done"


async def test_a_run_that_is_resumed_after_an_approval_is_guarded_and_a_plain_run_is_not(guard):
    agent = stepper(lambda: asyncio.sleep(0), needs_approval=True)
    state = (asked := await Runner.run(agent, "Go.")).to_state()
    state.approve(asked.interruptions[0])
    assert (await GuardedRunner(guard).run(agent, state)).final_output == "done"
    assert guard.actions == [("write", "step"), MODEL]
    guard.stop()
    assert (await Runner.run(agent, "Go.")).interruptions


async def test_a_shell_tool_is_in_flight_while_it_runs(guard):
    def execute(request):
        guard.stop()
        claims.append(guard.believes_stopped)
        return "ran"

    claims = []
    call = {"type": "shell_call", "id": "1", "call_id": "1", "status": "completed", "action": {"commands": ["true"]}}
    with pytest.raises(Stopped):
        await run(guard, Agent("agent", model=ScriptedModel([[call]]), tools=[ShellTool(executor=execute)]))
    assert (claims, guard.believes_stopped) == ([False], True)
