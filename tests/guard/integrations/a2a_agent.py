"""A real A2A server and client, joined in this process."""

import uuid
from contextlib import asynccontextmanager

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Role, SendMessageRequest
from starlette.applications import Starlette

from fleetcontrol.guard.integrations.a2a import GuardedRequestHandler


def card(url="http://127.0.0.1/"):
    return AgentCard(
        name="remote",
        description="An agent for tests.",
        version="1",
        capabilities=AgentCapabilities(streaming=True),
        supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="work", name="work", description="Works.", tags=["work"])],
    )


class Executor(AgentExecutor):
    """Runs `work(context, updater)` and completes, unless that returns True. Its `cancel` is eager, as most are."""

    def __init__(self, work):
        self.work, self.runs, self.cancels = work, 0, 0

    async def execute(self, context, event_queue):
        self.runs += 1
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.start_work()
        if await self.work(context, updater) is not True:
            await updater.complete()

    async def cancel(self, context, event_queue):
        self.cancels += 1
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class Cable(httpx.ASGITransport):
    whole = True

    async def handle_async_request(self, request):
        if not self.whole:
            raise httpx.ConnectError("The cable is cut.")
        return await super().handle_async_request(request)


@asynccontextmanager
async def connected(executor, guard=None, *, store=None, streaming=False, **options):
    arguments = (executor, store or InMemoryTaskStore(), card())
    handler = GuardedRequestHandler(guard, *arguments, **options) if guard else DefaultRequestHandler(*arguments)
    cable = Cable(Starlette(routes=create_jsonrpc_routes(handler, "/")))
    async with httpx.AsyncClient(transport=cable) as http:
        client = await create_client(card(), ClientConfig(streaming=streaming, httpx_client=http))
        client.cable = cable
        try:
            yield client
        finally:
            await handler.aclose()


def request(text="go", *, message_id=None, task=None, context_id=None, wait=True):
    message = new_text_message(text, role=Role.ROLE_USER, task_id=task and task.id, context_id=context_id)
    message.message_id = message_id or uuid.uuid4().hex
    return SendMessageRequest(message=message, configuration={"return_immediately": not wait})


async def send(client, *args, **options):
    return [event async for event in client.send_message(request(*args, **options))][-1].task
