"""The tool calls that the server may still be working on."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from fleetcontrol.guard._errors import Stopped
from fleetcontrol.guard.admission import Admission, Label, describe
from fleetcontrol.guard.feed import View
from fleetcontrol.guard.integrations._mcp_messages import UNCONFIRMED
from fleetcontrol.guard.outcomes import Outcome, OutcomeState, cut_short


@dataclass(eq=False)
class ToolCall:
    tool: str
    meta: dict[str, Any]  # What a request about its task must carry.
    earlier_stop: View | None
    task_id: str = ""
    task_status: str = ""
    cancelled_at: float = inf
    stop: Stopped | None = None
    cancelled_by_stop: bool = False

    @property
    def label(self) -> Label:
        return "write", self.tool


class Calls:
    """A server need not confirm a cancellation, so a call is in flight until it is seen to end, or cannot go on."""

    def __init__(self, admission: Admission, read_only: Collection[str], grace: float) -> None:
        self._admission, self._read_only, self._grace = admission, read_only, grace
        self._calls: list[ToolCall] = []
        self._counted = True

    def __iter__(self) -> Iterator[ToolCall]:
        return iter(self._calls.copy())

    def add(self, call: ToolCall) -> None:
        """Takes over a call whose label the admission has entered."""
        self._calls.append(call)

    def with_task(self, task_id: object) -> ToolCall | None:
        return next((call for call in self._calls if call.task_id and call.task_id == task_id), None)

    def cancel(self, call: ToolCall) -> None:
        call.cancelled_at = min(call.cancelled_at, time.monotonic())

    def cancel_for_stop(self) -> list[ToolCall]:
        """The calls that a new stop has met, even if a resume has followed it."""
        if (stop := self._admission.last_stop) is None:
            return []
        met = [call for call in self._calls if not call.stop and call.earlier_stop is not stop]
        for call in met:
            call.stop, call.cancelled_by_stop = Stopped(stop.epoch, stop.reason), call.cancelled_at == inf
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
        """The calls of a frozen server are not in flight."""
        if in_flight != self._counted:
            for call in self._calls:
                if in_flight:
                    self._admission.hold(call.label)
                else:
                    self._admission.leave(call.label, False)
        self._counted = in_flight

    def end(self, call: ToolCall, state: OutcomeState | None = None) -> None:
        """With the state that the server gave, if it gave one."""
        if call not in self._calls:
            return
        self._calls.remove(call)
        if call.stop or self._admission.view.state != "run":
            self._admission.unreported.add(self._outcome(call, state))
        if self._counted:
            self._admission.leave(call.label, state == "completed")
        self._admission.changes.wake()

    def _outcome(self, call: ToolCall, state: OutcomeState | None) -> Outcome:
        effects = () if call.tool in self._read_only else (describe(call.label),)
        if state:
            return Outcome(call.tool, state, effects=effects)
        # A task may stand for a job elsewhere, which the server's death does not end.
        if call.stop and call.cancelled_by_stop and call.task_status in ("", "cancelled"):
            return cut_short(call.tool, call.stop, effects, None)
        return Outcome(call.tool, "unknown", UNCONFIRMED, effects)
