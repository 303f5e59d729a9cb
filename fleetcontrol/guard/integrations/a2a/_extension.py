"""What guarded agents tell each other in A2A's metadata, and A2A's states in the guard's words."""

from typing import Any

from a2a.types import TaskState
from google.protobuf.json_format import MessageToDict

from fleetcontrol.guard.adapter import OutcomeState

URI = "urn:fleetcontrol:a2a:v1"

STATES: dict[OutcomeState, TaskState] = {
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "canceled": TaskState.TASK_STATE_CANCELED,
    "input_required": TaskState.TASK_STATE_INPUT_REQUIRED,
}
# The states in which a turn ends. From AUTH_REQUIRED, a task may also go on unprompted.
AT_REST: dict[int, OutcomeState] = {
    **{state: name for name, state in STATES.items()},
    TaskState.TASK_STATE_REJECTED: "failed",
    TaskState.TASK_STATE_AUTH_REQUIRED: "input_required",
}
PARKED = {state for state, name in AT_REST.items() if name == "input_required"}
TERMINAL = AT_REST.keys() - PARKED


def notes(carrier: Any) -> dict[str, Any]:
    """The guard's metadata on a message, a task or an event. A peer may have put anything there."""
    try:
        found = MessageToDict(carrier.metadata).get(URI)
    except ValueError:  # JSON has no NaN.
        return {}
    return found if isinstance(found, dict) else {}


def effects(carrier: Any) -> tuple[str, ...]:
    listed = notes(carrier).get("effects")
    return tuple(str(effect)[:500] for effect in listed[:101]) if isinstance(listed, list) else ()


def call_id(message: Any, task_id: str) -> str:
    """The name by which both agents know one turn of a task."""
    return f"{task_id} {message.message_id}" if message and task_id else ""
