"""A guarded A2A client that delegates to a guarded agent on loopback: python a2a_agents.py (needs uvicorn)"""

import asyncio
import socket

import uvicorn
from a2a.client import create_client
from a2a.helpers import get_stream_response_text, new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Role, SendMessageRequest
from starlette.applications import Starlette

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.a2a import GuardedClient, GuardedRequestHandler


class Billing(AgentExecutor):
    def __init__(self, guard):
        self.guard = guard

    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        async with self.guard.action("send", "invoice 1"):
            await updater.add_artifact([new_text_part("Sent invoice 1.")])
        await updater.complete()

    async def cancel(self, context, event_queue):
        """Nothing to tidy up. The guard says how the task ended."""


async def main(guard, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    card = AgentCard(
        name="billing",
        description="Sends invoices.",
        version="1",
        capabilities={"streaming": True},
        supported_interfaces=[{"url": url, "protocol_binding": "JSONRPC", "protocol_version": "1.0"}],
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[{"id": "invoice", "name": "invoice", "description": "Sends an invoice.", "tags": ["billing"]}],
    )
    handler = GuardedRequestHandler(guard, Billing(guard), InMemoryTaskStore(), card, all_effects_guarded=True)
    server = uvicorn.Server(uvicorn.Config(Starlette(routes=create_jsonrpc_routes(handler, "/")), log_level="error"))
    serving = asyncio.create_task(server.serve([listener]))

    async with GuardedClient(guard, await create_client(card)) as client:
        message = new_text_message("Send invoice 1.", role=Role.ROLE_USER)
        async for event in client.send_message(SendMessageRequest(message=message)):
            if text := get_stream_response_text(event):
                print(text)

    server.should_exit = True
    await serving


with Guard() as guard:
    asyncio.run(main(guard, socket.create_server(("127.0.0.1", 0))))
