"""What the MCP adapters read from the wire, and put on it. It needs no SDK."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fleetcontrol.guard import Halted
from fleetcontrol.guard.adapter import OutcomeState

EPOCH_KEY = "io.fleetcontrol/epoch"
CALL_KEY = "io.fleetcontrol/call"
# The requests that set a tool going: its call, and the input that its task waits for.
GUARDED = ("tools/call", "tasks/update")
TASK_ENDINGS: dict[str, OutcomeState] = {"completed": "completed", "failed": "failed"}
UNCONFIRMED = "The server never said how it ended."
HALTED = -31000  # Outside the codes that JSON-RPC reserves.


class TaskStatus(NamedTuple):
    id: str
    status: str


def peer_epoch(params: object) -> object:
    return _meta(params).get(EPOCH_KEY)


def identity_of(params: object) -> dict[str, Any]:
    """What to `identify` a tool call by."""
    meta = {key: value for key, value in _meta(params).items() if isinstance(value, str)}
    call = meta.get(CALL_KEY) or meta.get("claudecode/toolUseId", "")
    return {"ref": meta.get("traceparent", ""), "call": call if is_unique(call) else "", "resumed": _resumes(params)}


def is_unique(call: str) -> bool:
    """Some gateways number a model's tool calls, and two calls must never be taken for one."""
    return len(call) >= 16


def _resumes(params: object) -> bool:
    return isinstance(params, Mapping) and ("requestState" in params or "inputResponses" in params)


def protocol_meta(params: object) -> dict[str, Any]:
    """The version and capabilities that each request has to repeat, since 2026-07-28."""
    return {key: value for key, value in _meta(params).items() if key.startswith("io.modelcontextprotocol/")}


def tool_name(params: object) -> str:
    return str(params.get("name", "")) if isinstance(params, Mapping) else ""


def tool_arguments(params: object) -> object:
    """None for a call that only goes on with an earlier one, which is no repeat of it."""
    if not isinstance(params, Mapping) or _resumes(params):
        return None
    return params.get("arguments") or {}


def tools_in(result: object) -> list[str]:
    """The names in an answer to `tools/list`."""
    match result:
        case {"tools": list(tools)}:
            return [tool_name(tool) for tool in tools]
    return []


def task_in(carrier: object) -> TaskStatus | None:
    """The task that a result or a notification tells of, as the tasks extension or 2025-11-25 writes it."""
    match carrier:
        case {"taskId": str(key), "status": str(status)} | {"task": {"taskId": str(key), "status": str(status)}}:
            return TaskStatus(key, status)
    return None


def refusal(halt: Halted, params: Mapping[str, Any] | None, *, started: bool) -> dict[str, Any]:
    """The refusal of a tool call. It is a result, since a client would keep an error from its model."""
    if started:
        fate = "This call was cut short, and may have had its effect."
    elif _resumes(params):
        fate = "This call ran until it asked for input, and may have had an effect by then. The rest was refused."
    else:
        fate = "This call did not run."
    text = f"{str(halt).rstrip('.')}. {fate} Do not retry it, and do not look for another way to do the same."
    content = [{"type": "text", "text": text}]
    return {"content": content, "isError": True, "resultType": "complete", "_meta": {EPOCH_KEY: halt.epoch}}


def error_for(halt: Halted) -> dict[str, Any]:
    """The refusal of a request that is no tool call."""
    return {"code": HALTED, "message": str(halt), "data": {EPOCH_KEY: halt.epoch}}


def _meta(params: object) -> Mapping[str, Any]:
    meta = params.get("_meta") if isinstance(params, Mapping) else None
    return meta if isinstance(meta, Mapping) else {}
