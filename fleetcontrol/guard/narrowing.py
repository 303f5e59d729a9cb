"""The kinds of action, and which actions a narrow pause names. The guard, the gateway and the server share this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

KINDS = ("claim", "handoff", "send", "spend", "write", "delete", "delegate", "message", "transition", "retry")
# The keys of a record's `only` that choose actions. The others choose workers, which the server has done already.
ACTION_KEYS = ("kinds", "tools", "side_effects")
# A poll with this in its query is served such a pause as it is. Any other is served a plain pause.
UNDERSTANDS = {"understands": "actions"}


@dataclass(frozen=True)
class Actions:
    """The actions that one pause names. All of its conditions must fit, and with none it names every action."""

    kinds: frozenset[str] = frozenset()
    tools: frozenset[str] = frozenset()
    side_effects: bool = False

    @classmethod
    def of(cls, only: Mapping[str, Any]) -> Self:
        """From an `only` that is well formed."""
        tools = frozenset(tool.casefold() for tool in only.get("tools", ()))
        return cls(frozenset(only.get("kinds", ())), tools, bool(only.get("side_effects")))

    @property
    def are_all(self) -> bool:
        return not (self.kinds or self.tools or self.side_effects)

    def include(self, kind: str, tool: str, effect: bool) -> bool:
        """`tool` is empty for an action that calls none, and `effect` is false only if it is known to have none."""
        return (
            (not self.kinds or kind in self.kinds)
            and (not self.tools or tool.casefold() in self.tools)
            and (not self.side_effects or effect)
        )
