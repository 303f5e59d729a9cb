"""The tool calls that the server may still be working on."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from fleetcontrol.guard import Halted, Outcome
from fleetcontrol.guard.adapter import Adapter, OutcomeState, Work
from fleetcontrol.guard.integrations._mcp_messages import UNCONFIRMED


@dataclass(eq=False)
class ToolCall:
    work: Work
    meta: dict[str, Any]  # What a request about its task must carry.
    task_id: str = ""
    task_status: str = ""
    cancelled_at: float = inf
    stop: Halted | None = None
    cancelled_by_stop: bool = False


class Calls:
    """The calls in flight. A server need not confirm a cancel, so each counts until it ends or cannot go on."""

    def __init__(self, adapter: Adapter, grace: float) -> None:
        self._adapter, self._grace = adapter, grace
        self._calls: list[ToolCall] = []
        self._counted = True

    def __iter__(self) -> Iterator[ToolCall]:
        return iter(self._calls.copy())

    def add(self, call: ToolCall) -> None:
        """Take over a call whose work has started."""
        self._calls.append(call)

    def with_task(self, task_id: object) -> ToolCall | None:
        return next((call for call in self._calls if call.task_id and call.task_id == task_id), None)

    def cancel(self, call: ToolCall) -> None:
        call.cancelled_at = min(call.cancelled_at, time.monotonic())

    def cancel_for_stop(self) -> list[ToolCall]:
        """The calls that a new stop has met, even if a resume has followed it."""
        met = [call for call in self._calls if not call.stop and call.work.interruption]
        for call in met:
            call.stop, call.cancelled_by_stop = call.work.interruption, call.cancelled_at == inf
            self.cancel(call)
        return met

    def outlast_a_stop(self) -> bool:
        return any(call.stop for call in self._calls)

    def will_not_end(self) -> bool:
        """Whether there are calls, and each was cancelled a grace ago or waits for input that a halt refuses."""
        since = time.monotonic() - self._grace
        return bool(self._calls) and all(
            call.cancelled_at <= since or (call.task_status == "input_required" and not call.stop)
            for call in self._calls
        )

    def count(self, in_flight: bool) -> None:
        """Count all the calls as in flight, or none of them, as while the server is frozen."""
        if in_flight != self._counted:
            for call in self._calls:
                if in_flight:
                    call.work.retain()
                else:
                    call.work.release()
        self._counted = in_flight

    def end(self, call: ToolCall, state: OutcomeState | None = None, *, dying: bool = False) -> None:
        """End a call, with the state that the server gave if it gave one, and report it if it was cut short."""
        if call not in self._calls:
            return
        self._calls.remove(call)
        if call.stop or call.work.halted or (dying and call.cancelled_at == inf):
            self._adapter.report(_outcome(call, state))
        call.work.end(completed=state == "completed")

    def leave(self, call: ToolCall) -> None:
        """Stop counting a call that another answers for."""
        if call in self._calls:
            self._calls.remove(call)
            call.work.end()


def _outcome(call: ToolCall, state: OutcomeState | None) -> Outcome:
    if state:
        return call.work.outcome(state)
    # A task may stand for a job elsewhere, which the server's death does not end.
    if call.stop and call.cancelled_by_stop and call.task_status in ("", "cancelled"):
        return call.work.cut_short(call.stop)
    return call.work.outcome("unknown", UNCONFIRMED)
