"""OpenAI Agents: python openai_agent.py [MODEL]. With no model, a scripted one answers."""

import sys

from agents import Agent, RunConfig, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.openai_agents import GuardedRunner


@function_tool
def send_invoice(number: int) -> str:
    """Send an invoice to its customer."""
    print(f"Sent invoice {number}.")
    return "sent"


script = [[function_call("send_invoice", {"number": 1}, call_id="1")], [assistant_message("Done.")]]
agent = Agent("billing", model=sys.argv[1] if sys.argv[1:] else ScriptedModel(script), tools=[send_invoice])

with Guard() as guard:
    result = GuardedRunner(guard).run_sync(agent, "Send invoice 1.", run_config=RunConfig(tracing_disabled=True))
    print(result.final_output)
