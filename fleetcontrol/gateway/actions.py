"""What kind of action a request is, for a pause that names only some."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.json import Decoder

from fleetcontrol.gateway.settings import Route
from fleetcontrol.guard.narrowing import ANY_TOOL, ANYTHING, LONGEST_TOOL


class Action(NamedTuple):
    kind: str
    tool: str
    effect: bool


LOOKING = Action("", "", False)  # No narrow pause names it.
UNKNOWN = Action("write", ANYTHING, True)
SENDING, STORING, DELETING = (Action(kind, "", True) for kind in ("send", "write", "delete"))
MODEL_CALL, MODEL_CALL_WITH_TOOLS = Action("spend", "", False), Action("spend", ANY_TOOL, True)

# Fields that bring tools which the provider runs, or refer to something stored that may.
_BRINGING_TOOLS = {
    "mcp_servers",
    "container",
    "web_search_options",
    "plugins",
    "agent",
    "cachedContent",
    "cached_content",
}
# Any other type of tool is taken for one that the provider runs.
_RUN_BY_AGENT = re.compile(
    rb'"(function|custom|local_shell|apply_patch|computer(_use\w*)?|(bash|text_editor|computer|memory)_\d{8})"'
)
_GEMINI_RUN_BY_AGENT = {"functionDeclarations", "function_declarations", "computerUse", "computer_use"}
_LOOKING_PATH = re.compile(r"(/moderations|/input_tokens|/count_tokens|:countTokens|[/:]cancel|/search)$")
_LOOKING_METHOD = re.compile(
    r"initialize|ping|server/discover|[a-z/]+/list|resources/(read|subscribe|unsubscribe)|prompts/get"
    r"|completion/complete|logging/setLevel|subscriptions/listen|tasks/(get|result|cancel)|notifications/.*"
)
_tools = Decoder(list[dict[str, msgspec.Raw]] | dict[str, msgspec.Raw] | None)


def of_http(method: bytes) -> Action:
    return LOOKING if method in (b"GET", b"HEAD") else SENDING


def of_provider_request(method: bytes, name: str) -> Action:
    """Of a request that the gateway knows, and that calls no model."""
    if method == b"POST":
        return LOOKING if _LOOKING_PATH.search(name) else STORING
    return DELETING if method == b"DELETE" else LOOKING


def of_model_call(asked: Mapping[str, Any]) -> Action:
    brings_tools = any(asked[name] not in (None, [], "") for name in asked if name in _BRINGING_TOOLS)
    # To the Responses API, a prompt that is an object is a stored one, with tools of its own.
    brings_tools |= bytes(memoryview(asked.get("prompt", b""))[:1]) == b"{"
    offers_tools = "tools" in asked and not _are_run_by_agent(asked["tools"])
    return MODEL_CALL_WITH_TOOLS if brings_tools or offers_tools else MODEL_CALL


def of_mcp(route: Route, method: str | None, name: object) -> Action:
    """`method` is None for the answer to a server's own request."""
    if method == "tools/call" and isinstance(name, str) and 0 < len(name := name.strip()) <= LONGEST_TOOL:
        return Action("write", name, name.casefold() not in route.read_only)
    if method in ("tools/call", "tasks/update"):
        return Action("write", ANY_TOOL, True)
    return LOOKING if method is None or _LOOKING_METHOD.fullmatch(method) else UNKNOWN


def _are_run_by_agent(offered: msgspec.Raw) -> bool:
    try:
        tools = _tools.decode(offered) or []
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return False
    return all(
        _RUN_BY_AGENT.fullmatch(tool["type"])
        if "type" in tool
        else "input_schema" in tool or tool.keys() <= _GEMINI_RUN_BY_AGENT
        for tool in (tools if isinstance(tools, list) else [tools])
    )
