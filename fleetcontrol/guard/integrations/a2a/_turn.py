"""One call of an executor, as a task of the guard's."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from a2a.helpers import get_message_text, new_data_part, new_task, new_text_part
from a2a.server.agent_execution import RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Message, TaskArtifactUpdateEvent, TaskState, TaskStatusUpdateEvent
from a2a.types import Task as RemoteTask
from a2a.utils.errors import A2AError
from google.protobuf.json_format import ParseError

from fleetcontrol.guard import Guard, Halted, Outcome
from fleetcontrol.guard.adapter import AdapterTask
from fleetcontrol.guard.integrations.a2a._extension import AT_REST, STATES, TERMINAL, URI, call_id, effects

HOW_TO_ANSWER = 'Answer "keep" or "discard".'
PUBLISHED = "the artifacts published so far"


class Turn(AdapterTask, EventQueue):
    """One call of an executor. It is also that call's event queue, and so decides whose word on the state counts."""

    def __init__(self, guard: Guard, context: RequestContext, queue: EventQueue, *, opaque: bool) -> None:
        earlier = context.current_task
        self._exists = self._is_follow_up = earlier is not None
        super().__init__(
            guard,
            str(context.task_id),
            opaque=opaque,
            effect=opaque,
            wait=self._is_follow_up,
            earlier_effects=effects(earlier) if earlier else (),
        )
        self.identify(ref=context.task_id, call=call_id(context.message, self.name))
        self._guard, self._context, self._queue = guard, context, queue
        self._updater = TaskUpdater(queue, self.name, str(context.context_id))
        self._sending: asyncio.Future[None] | None = None
        self._said = ""
        self.started = False
        self.state: int | None = None  # The state of rest that was published.
        self.reply: Message | None = None
        if earlier and earlier.artifacts:
            self.keep(PUBLISHED)

    @property
    def protocol_error(self) -> A2AError | None:
        """What the executor raised for the client to see. The SDK sends it, and stores the task as failed."""
        error = self.outcome and self.outcome.error
        return error if isinstance(error, A2AError) else None

    async def enqueue_event(self, event: Any) -> None:
        state = event.status.state if isinstance(event, RemoteTask | TaskStatusUpdateEvent) else None
        ends = state in AT_REST or isinstance(event, Message)
        if self.state in TERMINAL or self.outcome or (ends and self.refusal):
            return  # Work that was cut short does not get to say how it ended.
        if isinstance(event, TaskStatusUpdateEvent) and not ends and not self.refusal:
            await self._guard.check_async("transition", effect=False)
        self._note(event, state)
        # Shielded, since what was noted must be published.
        self._sending = asyncio.ensure_future(self._queue.enqueue_event(event))
        await asyncio.shield(self._sending)

    async def publish(self) -> None:
        """Say how the task ended, unless its executor got there first."""
        if self._sending:
            await self._sending
        if not (outcome := self.outcome) or not outcome.error or self.state is not None or self.reply:
            return
        if self.protocol_error:
            return
        if not self._exists:
            history = [self._context.message] if self._context.message else []
            submitted = new_task(self.name, self._updater.context_id, TaskState.TASK_STATE_SUBMITTED, history=history)
            await self._queue.enqueue_event(submitted)
        if outcome.partial and outcome.result is not PUBLISHED:
            await self._attach(outcome.result)
        state, text = self._ending_of(outcome)
        told = {"epoch": self._guard.epoch, "effects": list(outcome.effects), "partial": outcome.partial}
        asking = {"asking": str(outcome.error)} if outcome.state == "input_required" else {}
        self.state = state
        message = self._updater.new_agent_message([new_text_part(text)])
        await self._updater.update_status(state, message, metadata={URI: told | asking})

    def take_answer(self, cause: str, answer: str) -> None:
        """Go on from the question that an earlier turn asked, perhaps in another process."""
        asking = Outcome(self.name, "input_required", f"{cause}.", (), PUBLISHED, True, _EarlierHalt(0, cause))
        self.restore(asking)
        if (word := answer.strip().strip(".!\"'").lower()) in {"keep", "discard"}:
            self.answer(keep=word == "keep")

    def _note(self, event: Any, state: int | None) -> None:
        if isinstance(event, Message):
            self.reply = event
            return
        self._exists = True
        if not self.has_partial_result and (
            isinstance(event, TaskArtifactUpdateEvent) or getattr(event, "artifacts", None)
        ):
            self.keep(PUBLISHED)
        if state is not None:
            self.state = state if state in AT_REST else None
            self._said = get_message_text(event.status.message)
            # The task store carries the effects to the task's next turn.
            event.metadata.update({URI: {"effects": list(self.effects)}})

    async def _attach(self, result: Any) -> None:
        part = new_text_part(str(result))
        if not isinstance(result, str):
            with suppress(ParseError):
                part = new_data_part(result)
        await self._updater.add_artifact([part], name="partial result", metadata={URI: {"partial": True}})

    def _ending_of(self, outcome: Outcome) -> tuple[TaskState, str]:
        if self._rejected():
            return TaskState.TASK_STATE_REJECTED, f"{outcome.reason}. Nothing ran. Do not retry until it is resumed."
        # An exception's text is for the operator.
        sentences = [outcome.reason.rstrip(".") if isinstance(outcome.error, Halted) else "The agent failed"]
        if outcome.effects:
            sentences.append(f"These ran, or may have: {'; '.join(outcome.effects)}")
        if outcome.partial and outcome.state != "input_required":
            sentences.append("The result is partial")
        text = ". ".join(sentences)
        text += "" if text.endswith("?") else "."
        return STATES[outcome.state], f"{text} {HOW_TO_ANSWER}" if outcome.state == "input_required" else text

    def _rejected(self) -> bool:
        return not self.started and not self._is_follow_up and self.refusal is not None

    def adjust(self, outcome: Outcome) -> Outcome:
        if self.state is not None or self.reply:
            state = "completed" if self.state is None else AT_REST[self.state]
            return Outcome(self.name, state, "" if state == "completed" else self._said, outcome.effects)
        if not outcome.error:
            return replace(outcome, state="working", reason="The executor returned without ending its task.")
        return outcome

    def should_report(self, outcome: Outcome) -> bool:
        if self._rejected() and self.refusal:
            self.report_refusal(self.refusal)
        return not self._rejected()


class _EarlierHalt(Halted):
    def __str__(self) -> str:
        return self.reason
