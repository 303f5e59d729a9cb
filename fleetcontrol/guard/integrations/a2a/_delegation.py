"""One message to another agent, and the remote task that comes of it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any

from a2a.client import A2AClientError, Client, ClientCallContext
from a2a.helpers import get_message_text
from a2a.types import CancelTaskRequest, GetTaskRequest, SendMessageRequest, StreamResponse, Task, TaskState, TaskStatus
from a2a.utils.errors import A2AError, TaskNotCancelableError, TaskNotFoundError

from fleetcontrol.guard import Halted, Outcome
from fleetcontrol.guard.adapter import Adapter, OutcomeState, Work
from fleetcontrol.guard.connection import Backoff
from fleetcontrol.guard.integrations.a2a._extension import AT_REST, PARKED, TERMINAL, call_id, effects, notes

CALL_SECONDS = 5.0
LONGEST_DELAY = 2.0


class Delegation:
    """A message and its remote task, in flight until that is known to be at rest, even if the caller has left."""

    def __init__(
        self,
        client: Client,
        adapter: Adapter,
        work: Work,
        context: ClientCallContext,
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        self._client, self._adapter, self.work, self._context = client, adapter, work, context
        self.task_id = ""
        self.state: int | None = None
        self.events: asyncio.Queue[StreamResponse | Exception | None] = asyncio.Queue()
        self._on_outcome = on_outcome
        self._reported_state: OutcomeState | None = None
        self.reported = asyncio.Event()
        self.caller_is_waiting = self.parked_caller = False
        self._guarded = self._replied = False
        self._answered = asyncio.Event()
        self._old_status: TaskStatus | None = None  # From before a follow-up, for as long as the agent repeats it.

    async def run(self, request: SendMessageRequest, *, streaming: bool, to_the_end: bool) -> None:
        self.task_id, self._message = request.message.task_id, request.message
        following = asyncio.create_task(self._follow(request, streaming, to_the_end))
        following.add_done_callback(lambda _: self._adapter.wake())
        try:
            await self._adapter.sleep(self._until_over(following))
            if (halt := self.work.interruption) and self.state not in TERMINAL:
                self.work.retain()
                await self._cancel_until_over(halt, following)
        except asyncio.CancelledError:
            if self.task_id and self.state not in AT_REST and not self._reported_state:
                self._report("working", "The client was closed, and left it running.")
            raise
        finally:
            following.cancel()
            self.work.end()
            self.events.put_nowait(None)
            self.reported.set()

    def _until_over(self, following: asyncio.Task[None]) -> Iterator[float]:
        while not self.work.interruption and not (following.done() and self.state not in PARKED):
            paused = self._adapter.scope_is_paused
            # A guarded agent that sits out the same pause answers for itself, and would keep this one draining.
            # A narrow pause may not reach that agent, and then nobody else would answer for the work.
            if self._guarded and paused and self.caller_is_waiting:
                self.parked_caller = True
                self.work.release(with_task=True)
            elif following.done() or (self._guarded and paused):
                self.work.release()
            else:
                self.work.retain()
            yield 1.0

    def _is_at_rest(self) -> bool:
        return self.state in AT_REST and self.state != TaskState.TASK_STATE_AUTH_REQUIRED and not self._old_status

    async def _follow(self, request: SendMessageRequest, streaming: bool, to_the_end: bool) -> None:
        patient_until = time.monotonic() + CALL_SECONDS

        def turn_is_over() -> bool:
            # An agent may also take a follow-up and leave its status as it was.
            return self.state in AT_REST and (not self._old_status or time.monotonic() > patient_until)

        try:
            async for event in self._send(request):
                self._note(getattr(event, event.WhichOneof("payload") or "message"))
                if streaming or not to_the_end or turn_is_over() or not self.task_id:
                    self.events.put_nowait(event)
        except Exception as error:
            if isinstance(error, A2AError) and not isinstance(error, A2AClientError):  # The agent refused it.
                self._old_status = None
            self.events.put_nowait(error)
        self._answered.set()
        if not to_the_end:
            self.events.put_nowait(None)
        if task := await self._poll(turn_is_over):
            self.events.put_nowait(StreamResponse(task=task) if isinstance(task, Task) else task)
        self.events.put_nowait(None)
        await self._poll(self._is_at_rest)

    async def _send(self, request: SendMessageRequest) -> AsyncIterator[StreamResponse]:
        if self.task_id and (status := (await self._get()).status).state in PARKED:
            self._old_status = status
        if self.task_id and self.work.interruption:
            return
        async for event in self._client.send_message(request, context=self._context):
            yield event

    async def _poll(self, until: Callable[[], bool]) -> Any:
        backoff, task = Backoff(), None
        while self.task_id and not until():
            await asyncio.sleep(backoff.next_delay(at_most=LONGEST_DELAY))
            try:
                self._note(task := await self._get())
            except TaskNotFoundError as error:
                return error
            except Exception as error:
                if self.caller_is_waiting:  # It hears of this, and the task is still open.
                    self.events.put_nowait(error)
        return task

    def _note(self, payload: Any) -> None:
        self._replied = True
        if isinstance(payload, Task):
            self.task_id = payload.id
        if hasattr(payload, "status"):
            self.task_id, self.state = self.task_id or payload.task_id, payload.status.state
            if not (isinstance(payload, Task) and _repeats(payload.status, self._old_status)):
                self._old_status = None
            if not self._guarded and notes(payload):
                self._guarded = True
                self._adapter.wake()
        self._answered.set()

    async def _cancel_until_over(self, halt: Halted, following: asyncio.Task[None]) -> None:
        """Keep cancelling the remote task until the other agent says that it is over: silence is not stoppage."""
        backoff = Backoff()
        while True:
            with suppress(TimeoutError):  # Only the answer names the task.
                await asyncio.wait_for(self._answered.wait(), CALL_SECONDS)
            if self._answered.is_set():
                following.cancel()
            over = await self._cancel(halt)
            if not self.reported.is_set():
                self.events.put_nowait(halt)
                self.reported.set()
            if over:
                return
            await asyncio.sleep(backoff.next_delay(at_most=LONGEST_DELAY))

    async def _cancel(self, halt: Halted) -> bool:
        if not self.task_id:
            if not self._replied:
                self._report("unreachable", f"{halt}. The agent has not said whether it took the work on.")
            return self._answered.is_set()
        try:
            task = await self._cancel_or_get()
        except TaskNotFoundError:
            self._report("failed", f"{halt}. The agent no longer knows the task, so what ran is unknown.")
            return True
        except Exception as error:
            self._report("unreachable", f"{halt}. It may still be running: {error!r}")
            return False
        self._note(task)
        reason = f"{halt}. {get_message_text(task.status.message)}".strip()
        self._report(AT_REST[task.status.state] if self._is_at_rest() else "working", reason, task)
        return self._is_at_rest()

    async def _cancel_or_get(self) -> Task:
        with suppress(TaskNotCancelableError):
            async with asyncio.timeout(CALL_SECONDS):
                return await self._client.cancel_task(CancelTaskRequest(id=self.task_id), context=self._context)
        return await self._get()

    async def _get(self) -> Task:
        async with asyncio.timeout(CALL_SECONDS):
            return await self._client.get_task(GetTaskRequest(id=self.task_id), context=self._context)

    def _report(self, state: OutcomeState, reason: str, task: Task | None = None) -> None:
        if self._reported_state == state:
            return
        self._reported_state = state
        name = " ".join(filter(None, [self.work.name, self.task_id]))
        listed, partial = (effects(task), notes(task).get("partial") is True) if task else ((), False)
        self._on_outcome(outcome := Outcome(name, state, reason, listed, task, partial))
        self.work.identify(ref=self.task_id, call=call_id(self._message, self.task_id))
        self._adapter.report(self.work.listed(outcome))


def _repeats(status: TaskStatus, old: TaskStatus | None) -> bool:
    """Whether `status` is the one from before a follow-up. The SDK may have moved its message to the history."""
    if old is None or (status.state, status.timestamp) != (old.state, old.timestamp):
        return False
    return status.message.message_id in ("", old.message.message_id)
