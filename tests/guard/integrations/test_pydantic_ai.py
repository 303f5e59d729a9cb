import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from fleetcontrol.guard import Stopped
from fleetcontrol.guard.integrations.pydantic_ai import GuardCapability

pytestmark = pytest.mark.anyio


async def test_a_stop_cancels_a_model_call_which_is_no_side_effect(guard):
    async def think(messages, info):
        guard.stop()
        await asyncio.sleep(600)

    agent = Agent(FunctionModel(think), capabilities=[GuardCapability(guard)])
    assert (await guard.task("job").run_async(lambda task: agent.run("Go."))).state == "canceled"
    with pytest.raises(Stopped):
        await agent.run("Go.")
    await asyncio.sleep(0)
    assert guard.believes_stopped


async def test_a_streamed_run_and_its_output_function_are_guarded(guard):
    async def look() -> str:
        return "seen"

    async def publish(text: str) -> str:
        return "published"

    async def stream(task):
        async with agent.run_stream("Go.") as result:
            return await result.get_output()

    capabilities = [GuardCapability(guard, read_only="look")]
    agent = Agent(TestModel(), tools=[look], output_type=publish, capabilities=capabilities)
    outcome = await guard.task("job").run_async(stream)
    assert (outcome.result, outcome.effects) == ("published", ("write: publish",))
    assert guard.actions[1:4] == [("spend", "model call"), ("write", "look"), ("spend", "model call")]
