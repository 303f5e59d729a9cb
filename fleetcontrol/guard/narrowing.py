"""The kinds of action, and which actions a narrow pause names. The guard, the gateway and the server share this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

KINDS = ("claim", "handoff", "send", "spend", "write", "delete", "delegate", "message", "transition", "retry")
# The keys of a record's `only` that choose actions. The others choose workers, which the server has done already.
ACTION_KEYS = ("kinds", "tools", "side_effects")
# A poll with this in its query is served such a pause as it is. Any other is served a plain pause.
UNDERSTANDS = {"understands": "actions"}
# In place of a tool's name, for work that may call a tool which nobody can name, or may be of any kind as well.
ANY_TOOL, ANYTHING = "<any tool>", "<anything>"
MOST_TOOLS = LONGEST_TOOL = 100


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

    @classmethod
    def read(cls, only: object) -> Self | None:
        """From an `only` that came over the wire. None if it is malformed, or has a key that is unknown here."""
        if not isinstance(only, dict) or not only.keys() <= {"workers", "labels", *ACTION_KEYS}:
            return None
        lists = [only[key] for key in ("kinds", "tools") if key in only]
        if not all(isinstance(each, list) and each and all(isinstance(n, str) and n for n in each) for each in lists):
            return None
        known = set(only.get("kinds", ())) <= set(KINDS) and only.get("side_effects", True) is True
        return cls.of(only) if known else None

    def as_only(self) -> dict[str, Any]:
        only = {"kinds": sorted(self.kinds), "tools": sorted(self.tools), "side_effects": self.side_effects}
        return {key: value for key, value in only.items() if value}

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

    def may_include(self, kind: str, tool: str, effect: bool) -> bool:
        """As `include`, where `tool` may also be `ANY_TOOL` or `ANYTHING`."""
        if tool not in {ANY_TOOL, ANYTHING}:
            return self.include(kind, tool, effect)
        kinds = KINDS if tool == ANYTHING else (kind, "write")
        return any(self.include(each, min(self.tools, default=""), effect) for each in kinds)
