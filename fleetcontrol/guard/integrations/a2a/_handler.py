"""The server's side: merging duplicates, and answering a cancel with what really happened."""

import asyncio
import inspect
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from a2a.helpers import new_text_message
from a2a.server.agent_execution import AgentExecutor, RequestContext, RequestContextBuilder
from a2a.server.agent_execution import SimpleRequestContextBuilder as DefaultBuilder
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    Message,
    Role,
    SendMessageRequest,
    Task,
    TaskArtifactUpdateEvent,
    TaskStatusUpdateEvent,
)
from a2a.utils.errors import (
    A2AError,
    InvalidParamsError,
    TaskNotCancelableError,
    TaskNotFoundError,
    UnsupportedOperationError,
)
from a2a.utils.task import apply_history_length

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.a2a._executor import CANCEL, CANCEL_REASON, GuardedExecutor
from fleetcontrol.guard.integrations.a2a._extension import AT_REST, PARKED, TERMINAL

CANCEL_SECONDS = 3.0  # Below the SDK client's own timeout.
NAMESPACE = uuid.UUID("6f1d3c0e-52b7-4a59-9d0b-0c8e7a4f21d6")


class GuardedRequestHandler(DefaultRequestHandler):
    """Takes the default handler's arguments after `guard`, and runs the executor as a task of the guard's.

    Pass `all_effects_guarded=True` if each side effect of the executor is inside an action or an adapter. Otherwise
    an executor that has started may have had one, and counts as in flight until it ends.
    """

    def __init__(
        self, guard: Guard, agent_executor: AgentExecutor, *args: Any, all_effects_guarded: bool = False, **options: Any
    ) -> None:
        self._guarded = GuardedExecutor(guard, agent_executor, opaque=not all_effects_guarded)
        self._submitting: set[str] = set()
        options["request_context_builder"] = _IdsFromMessages(
            options.get("request_context_builder") or DefaultBuilder()
        )
        super().__init__(self._guarded, *args, **options)
        given = inspect.signature(DefaultRequestHandler).bind(self._guarded, *args, **options).arguments
        self._push_store, self._is_safe_push_url = given.get("push_config_store"), given.get("push_url_validator")

    async def on_message_send(self, params: SendMessageRequest, context: ServerCallContext) -> Message | Task:
        async with self._merging(params.message, context) as earlier:
            if earlier is None:
                first: Message | Task = await super().on_message_send(params, context)
                return first
        await self._keep_push_configuration(earlier, params, context)
        if isinstance(earlier, Message):
            return earlier
        task = earlier if params.configuration.return_immediately else await self._at_rest(earlier.id, context)
        return apply_history_length(task, params.configuration)

    async def on_message_send_stream(
        self, params: SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any, None]:
        async with self._merging(params.message, context) as earlier:
            if earlier is None:
                async with aclosing(super().on_message_send_stream(params, context)) as events:
                    async for event in events:
                        yield event
                return
        await self._keep_push_configuration(earlier, params, context)
        yield earlier
        if isinstance(earlier, Task) and earlier.status.state not in AT_REST:
            task = await self._at_rest(earlier.id, context)
            for artifact in task.artifacts:
                yield TaskArtifactUpdateEvent(task_id=task.id, context_id=task.context_id, artifact=artifact)
            yield TaskStatusUpdateEvent(
                task_id=task.id, context_id=task.context_id, status=task.status, metadata=task.metadata
            )

    async def on_cancel_task(self, params: CancelTaskRequest, context: ServerCallContext) -> Task:
        """Cancel a task, and return what became of its work. The default handler stores CANCELED regardless."""
        task = await self._stored(params.id, context)
        if task.status.state in TERMINAL:
            raise TaskNotCancelableError
        if turn := self._guarded.running.get(task.id):
            turn.cancel(CANCEL_REASON)
        task = await self._after_its_turn(task.id, context)
        just_asked = turn and turn.outcome and turn.outcome.error
        if task.status.state in PARKED and not just_asked and task.id not in self._guarded.running:
            return await self._cancel_parked(task, context)
        if task.status.state not in AT_REST and not turn:
            raise TaskNotCancelableError("This process is not running the task, so it cannot end its work.")
        return task

    async def _keep_push_configuration(
        self, earlier: Message | Task, params: SendMessageRequest, context: ServerCallContext
    ) -> None:
        """Store a duplicate's push configuration, as the default handler does a first message's."""
        given = params.configuration.HasField("task_push_notification_config")
        if given and self._push_store and isinstance(earlier, Task):
            push = params.configuration.task_push_notification_config
            if self._is_safe_push_url and not await self._is_safe_push_url(push.url):
                raise InvalidParamsError("Invalid push notification URL")
            await self._push_store.set_info(earlier.id, push, context)

    async def _cancel_parked(self, task: Task, context: ServerCallContext) -> Task:
        """Cancel a task that waits for input, in a turn of its own, which the SDK orders against other messages."""
        context.state[CANCEL] = True
        message = new_text_message("Cancel.", context_id=task.context_id, task_id=task.id, role=Role.ROLE_USER)
        with suppress(UnsupportedOperationError):  # It has just ended.
            await super().on_message_send(SendMessageRequest(message=message), context)
        return await self._stored(task.id, context)

    async def _after_its_turn(self, task_id: str, context: ServerCallContext) -> Task:
        """The task once the store has caught up, or as it stands if its work will not end."""
        deadline = time.monotonic() + CANCEL_SECONDS
        async for _ in _polling():
            running, ending = task_id in self._guarded.running, self._guarded.endings.get(task_id)
            task = await self._stored(task_id, context)
            caught_up = task.status.state in TERMINAL or (not running and ending in (None, task.status.state))
            if caught_up or time.monotonic() > deadline:
                break
        return task

    async def _at_rest(self, task_id: str, context: ServerCallContext) -> Task:
        async for _ in _polling():
            running = task_id in self._guarded.running
            task = await self._stored(task_id, context)
            if task.status.state in (TERMINAL if running else AT_REST):
                break
        return task

    @asynccontextmanager
    async def _merging(self, message: Message, context: ServerCallContext) -> AsyncIterator[Message | Task | None]:
        """Gives what an earlier copy of the message led to, or else keeps later copies waiting for this one."""
        key = _key(message, context)
        async for _ in _polling():
            if key not in self._submitting and key not in self._guarded.running:
                break
            if earlier := await self._earlier(key, message, context):
                yield earlier
                return
        self._submitting.add(key)
        try:
            yield await self._earlier(key, message, context)
        finally:
            self._submitting.discard(key)

    async def _earlier(self, key: str, message: Message, context: ServerCallContext) -> Message | Task | None:
        if isinstance(reply := self._guarded.endings.get(key), Message):
            return reply
        if isinstance(reply, A2AError):
            raise reply
        with suppress(TaskNotFoundError):
            task = await self._stored(message.task_id or key, context)
            if not message.task_id or any(each.message_id == message.message_id for each in task.history):
                return task
        return None

    async def _stored(self, task_id: str, context: ServerCallContext) -> Task:
        task: Task = await super().on_get_task(GetTaskRequest(id=task_id), context)
        return task


class _IdsFromMessages(RequestContextBuilder):
    """Derives a task's id from its first message, so that the task store can tell a duplicate after a restart."""

    def __init__(self, builder: RequestContextBuilder) -> None:
        self._builder = builder

    async def build(
        self,
        context: ServerCallContext,
        params: SendMessageRequest | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        task: Task | None = None,
    ) -> RequestContext:
        if context.state.get(CANCEL):  # With no message, which would go into the task's history.
            return RequestContext(context, CancelTaskRequest(id=task_id), task_id, context_id, task)
        task_id = task_id or (_key(params.message, context) if params else None)
        return await self._builder.build(context, params, task_id, context_id, task)


def _key(message: Message, context: ServerCallContext) -> str:
    caller = context.user.user_name
    # Callers with no name may choose the same id, and must not be given each other's tasks.
    parts = [part.SerializeToString(deterministic=True).hex() for part in message.parts]
    content = [] if caller else [*parts, *filter(None, [message.context_id])]
    return str(
        uuid.uuid5(NAMESPACE, json.dumps([context.tenant, caller, message.task_id, message.message_id, content]))
    )


async def _polling() -> AsyncIterator[None]:
    """Yield again and again, ever more slowly, since a task store tells nobody of changes."""
    delay = 0.0005
    while True:
        yield
        await asyncio.sleep(delay := min(delay * 2, 0.25))
