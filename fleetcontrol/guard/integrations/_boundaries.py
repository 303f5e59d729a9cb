"""The boundaries that every agent runtime has."""

from collections.abc import Iterable

from fleetcontrol.guard._actions import Action
from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard._tasks import Call
from fleetcontrol.guard._waiting import block, suspend


class Boundaries:
    """Every tool has side effects unless the operator names it: a tool's own word is not to be trusted."""

    def __init__(self, guard: Guard, read_only: Iterable[str] = ()) -> None:
        self.guard = guard
        self._read_only = frozenset([read_only] if isinstance(read_only, str) else read_only)

    def tool(self, name: str, *, wait: bool = True) -> Call:
        return Call(self.guard, "write", name, effect=name not in self._read_only, wait=wait)

    def model(self, *, hosted_tools: bool) -> Call:
        """Asking a model changes nothing, unless its provider runs tools for it."""
        return Call(self.guard, "spend", "model call", effect=hosted_tools)

    def streamed_model(self, *, hosted_tools: bool) -> Action:
        return Action(self.guard._admission, ("spend", "model call"), True, effect=hosted_tools)

    def wait(self, kind: str) -> None:
        """A check that sits out a pause."""
        if sleeps := self.guard._check(kind, wait=True):
            block(self.guard._admission, sleeps)

    async def wait_async(self, kind: str) -> None:
        if sleeps := self.guard._check(kind, wait=True):
            await suspend(self.guard._admission, sleeps)
