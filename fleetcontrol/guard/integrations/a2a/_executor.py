"""The wrapper around an agent's executor."""

import asyncio
import logging
from collections import OrderedDict
from typing import Any

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.types import Message
from a2a.utils.errors import A2AError, TaskNotCancelableError

from fleetcontrol.guard import Guard, Task
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.integrations.a2a._extension import notes
from fleetcontrol.guard.integrations.a2a._turn import Turn

CANCEL, TURN = "fleetcontrol.cancel", "fleetcontrol.task"
CANCEL_REASON = "the client asked"
REMEMBERED = 1000

log = logging.getLogger("fleetcontrol.guard")


def task_of(context: RequestContext) -> Task:
    """Inside `execute`: the guard's task, for `keep` and `action`."""
    task: Task = context.call_context.state[TURN]
    return task


class GuardedExecutor(AgentExecutor):
    """Runs an executor as a guard's task. Only `execute` publishes the ending, so a cancel cannot disagree with it."""

    def __init__(self, guard: Guard, executor: AgentExecutor, *, opaque: bool) -> None:
        self._guard, self._executor, self._opaque = guard, executor, opaque
        self.running: dict[str, Turn] = {}
        # By task: the state of rest that its last turn published, or the message or error that was its whole answer.
        self.endings: OrderedDict[str, int | Message | A2AError | None] = OrderedDict()

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        turn = Turn(self._guard, context, event_queue, opaque=self._opaque)
        self.running[turn.name] = context.call_context.state[TURN] = turn
        try:
            await self._take(turn, context)
            if turn.protocol_error:
                raise turn.protocol_error
        finally:
            try:
                await turn.publish()
            finally:
                del self.running[turn.name]
                self.endings.pop(turn.name, None)
                self.endings[turn.name] = turn.reply or turn.protocol_error or turn.state
                if len(self.endings) > REMEMBERED:
                    self.endings.popitem(last=False)

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        raise TaskNotCancelableError("A guarded task is cancelled through its request handler.")

    async def _take(self, turn: Turn, context: RequestContext) -> None:
        cancelling = context.call_context.state.get(CANCEL)
        if context.current_task and (cause := notes(context.current_task).get("asking")):
            turn.take_answer(cause, "discard" if cancelling else context.get_user_input())
        elif cancelling:
            turn.cancel(CANCEL_REASON)
            await self._let_it_tidy_up(context)
        else:
            await Adapter(self._guard).catch_up_async(notes(context.message).get("epoch"))
            await turn.run_async(lambda _: self._work(turn, context))

    async def _work(self, turn: Turn, context: RequestContext) -> None:
        turn.started = True
        try:
            await self._executor.execute(context, turn)
        except asyncio.CancelledError:
            if turn.state is None and not turn.reply:
                await self._let_it_tidy_up(context)
            raise

    async def _let_it_tidy_up(self, context: RequestContext) -> None:
        try:
            await self._executor.cancel(context, _DiscardingQueue())
        except Exception as error:
            log.info("The executor's own cancel() raised %r.", error)  # Many say only that they cannot.


class _DiscardingQueue(EventQueue):
    async def enqueue_event(self, event: Any) -> None:
        pass
