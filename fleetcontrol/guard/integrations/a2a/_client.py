"""The client's side: delegating under the guard."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, Self

from a2a.client import Client, ClientCallContext
from a2a.client.service_parameters import ServiceParametersFactory, with_a2a_extensions
from a2a.types import SendMessageRequest, StreamResponse

from fleetcontrol.guard import Guard, Halted, Outcome
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.integrations.a2a._delegation import Delegation
from fleetcontrol.guard.integrations.a2a._extension import PARKED, URI


class GuardedClient:
    """Wraps an A2A client. Messages wait out a pause and carry the epoch; a stop cancels its open remote tasks.

    Everything else, such as `get_task` and `cancel_task`, is the client's own, and works during a halt.
    """

    def __init__(self, guard: Guard, client: Client) -> None:
        self._adapter, self._client = Adapter(guard), client
        self._open: dict[Delegation, asyncio.Task[None]] = {}
        self._outcomes: deque[Outcome] = deque(maxlen=1000)

    @property
    def outcomes(self) -> list[Outcome]:
        """What has become of the remote tasks that a stop or a cancel met, with each task as its `result`."""
        return list(self._outcomes)

    async def send_message(
        self, request: SendMessageRequest, *, context: ClientCallContext | None = None
    ) -> AsyncIterator[StreamResponse]:
        """As the client's. After a stop it raises `Stopped`, once it has tried to cancel the remote task."""
        delegation = await self._delegate(request, context or ClientCallContext())
        while (event := await self._next(delegation)) is not None:
            if isinstance(event, Exception):
                raise event
            yield event

    async def close(self) -> None:
        """Lets the cancels that a stop began have their first try. Other remote tasks are left running."""
        for delegation in list(self._open):
            if delegation.work.interruption:
                await delegation.reported.wait()
        for running in self._open.values():
            running.cancel()
        await asyncio.gather(*self._open.values(), return_exceptions=True)
        await self._client.close()

    async def _delegate(self, request: SendMessageRequest, context: ClientCallContext) -> Delegation:
        # The SDK has no public way to ask a client these.
        card, config = self._client._card, self._client._config  # type: ignore[attr-defined]  # noqa: SLF001
        work = self._adapter.work("message" if request.message.task_id else "delegate", card.name)
        await work.start_when_running()
        for parked, running in self._open.items():
            if parked.state in PARKED and parked.task_id == request.message.task_id:
                running.cancel()
        parameters = ServiceParametersFactory.create_from(context.service_parameters, [with_a2a_extensions([URI])])
        context = context.model_copy(update={"service_parameters": parameters})
        delegation = Delegation(self._client, self._adapter, work, context, self._outcomes.append)
        following = delegation.run(
            self._stamped(request),
            streaming=config.streaming and card.capabilities.streaming,
            to_the_end=not (config.polling or request.configuration.return_immediately),
        )
        self._open[delegation] = asyncio.create_task(following)
        self._open[delegation].add_done_callback(lambda _: self._forget(delegation))
        return delegation

    def _forget(self, delegation: Delegation) -> None:
        delegation.work.end()  # One that is cancelled before its first step runs none of its own code.
        del self._open[delegation]

    async def _next(self, delegation: Delegation) -> StreamResponse | Exception | None:
        delegation.caller_is_waiting = True
        try:
            event = await delegation.events.get()
        finally:
            delegation.caller_is_waiting = False
        if isinstance(event, Halted):
            delegation.work.note_refusal(event)
        elif delegation.parked_caller:
            delegation.parked_caller = False
            await self._adapter.wait_async("transition")
        return event

    def _stamped(self, request: SendMessageRequest) -> SendMessageRequest:
        stamped = SendMessageRequest()
        stamped.CopyFrom(request)
        stamped.message.metadata.update({URI: {"epoch": self._adapter.guard.epoch}})
        if URI not in stamped.message.extensions:
            stamped.message.extensions.append(URI)
        # A blocking call would name its task only when it is too late to cancel it.
        stamped.configuration.return_immediately = True
        return stamped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
