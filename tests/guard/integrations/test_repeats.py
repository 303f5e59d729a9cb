"""Each framework's adapter gives the guard a tool's arguments, so that a loop is told from progress."""

import pytest

from tests.guard.integrations.scripted import langchain_model, openai_model
from tests.guard.test_counting import counted

STEPS = ["first", "second"]


def step(name: str) -> str:
    """Take one step."""
    return f"did {name}"


def with_langchain(guard):
    from langchain.agents import create_agent

    from fleetcontrol.guard.integrations.langchain import GuardMiddleware

    create_agent(langchain_model(STEPS), [step], middleware=[GuardMiddleware(guard)]).invoke({"messages": "Go."})


def with_openai_agents(guard):
    from agents import Agent, function_tool

    from fleetcontrol.guard.integrations.openai_agents import GuardedRunner

    GuardedRunner(guard).run_sync(Agent("stepper", model=openai_model(STEPS), tools=[function_tool(step)]), "Go.")


def with_pydantic_ai(guard):
    from pydantic_ai import Agent

    from fleetcontrol.guard.integrations.pydantic_ai import GuardCapability
    from tests.guard.integrations.scripted import pydantic_model

    Agent(pydantic_model(STEPS), tools=[step], capabilities=[GuardCapability(guard)]).run_sync("Go.")


@pytest.mark.parametrize("run", [with_langchain, with_openai_agents, with_pydantic_ai])
def test_a_tool_call_with_the_same_arguments_is_a_repeat(guard, run):
    run(guard)
    run(guard)
    counts = counted(guard._admission.meter.report())
    assert counts == {"actions:spend": 6, "actions:write": 4, "calls": 4, "repeats:step": 2}


def test_each_framework_takes_the_alarm_as_a_tool_that_asks_for_a_reason(guard):
    from agents import function_tool
    from langchain_core.tools import tool
    from pydantic_ai import Tool

    alarm = guard.alarm_tool()
    schemas = [function_tool(alarm).params_json_schema, Tool(alarm).tool_def.parameters_json_schema]
    assert [each["required"] for each in schemas] == [["reason"]] * 2
    assert "paused" in tool(alarm).invoke({"reason": "looping"})
    assert (guard.alarms, guard.state) == (["looping"], "pause")
