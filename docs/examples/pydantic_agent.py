"""Pydantic AI: python pydantic_agent.py [PROVIDER:MODEL]. With no model, a scripted one answers."""

import sys

from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.pydantic_ai import GuardCapability


def send_invoice(number: int) -> str:
    """Send an invoice to its customer."""
    print(f"Sent invoice {number}.")
    return "sent"


model = sys.argv[1] if sys.argv[1:] else TestModel(seed=1, custom_output_text="Done.")

with Guard() as guard:
    agent = Agent(model, tools=[send_invoice], capabilities=[GuardCapability(guard)])
    print(agent.run_sync("Send invoice 1.").output)
