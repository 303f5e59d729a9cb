"""LangChain: python langchain_agent.py [PROVIDER:MODEL]. With no model, a scripted one answers."""

import sys

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langsmith import tracing_context

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.langchain import GuardMiddleware


def send_invoice(number: int) -> str:
    """Send an invoice to its customer."""
    print(f"Sent invoice {number}.")
    return "sent"


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


script = [AIMessage("", tool_calls=[{"name": "send_invoice", "args": {"number": 1}, "id": "1"}]), AIMessage("Done.")]
model = sys.argv[1] if sys.argv[1:] else Scripted(messages=iter(script))

with Guard() as guard, tracing_context(enabled=False):
    agent = create_agent(model, [send_invoice], middleware=[GuardMiddleware(guard)])
    print(agent.invoke({"messages": "Send invoice 1."})["messages"][-1].text)
