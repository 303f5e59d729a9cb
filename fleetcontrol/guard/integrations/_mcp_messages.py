"""What the MCP adapters put on the wire. It needs no SDK."""

from collections.abc import Mapping
from typing import Any

from fleetcontrol.guard._errors import Halted

EPOCH_KEY = "io.fleetcontrol/epoch"


def peer_epoch(params: object) -> object:
    meta = params.get("_meta") if isinstance(params, Mapping) else None
    return meta.get(EPOCH_KEY) if isinstance(meta, Mapping) else None


def tool_name(params: object) -> str:
    return str(params.get("name", "")) if isinstance(params, Mapping) else ""


def refusal(halt: Halted, *, started: bool) -> dict[str, Any]:
    """A result and not an error, which a client would keep from its model."""
    fate = "This call was cut short, and may have had its effect." if started else "This call did not run."
    text = f"{str(halt).rstrip('.')}. {fate} Do not retry it, and do not look for another way to do the same."
    content = [{"type": "text", "text": text}]
    return {"content": content, "isError": True, "resultType": "complete", "_meta": {EPOCH_KEY: halt.epoch}}
