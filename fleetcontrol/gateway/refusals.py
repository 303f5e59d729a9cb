"""The gateway's own errors, in the shape that each provider's SDKs read."""

from http import HTTPStatus
from typing import Any

from msgspec.json import encode

from fleetcontrol.guard.integrations._mcp_messages import EPOCH_KEY, HALTED

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_GOOGLE_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
# Codex retries a 403, and so does Claude Code with a key helper. No client of a model retries a 400.
STOPPED = 400
_JSON_RPC_INTERNAL_ERROR, _JSON_RPC_INVALID_REQUEST = -32603, -32600


class Refusal(Exception):
    """Why a request is refused or cut. A client is told to try again only if there is a `retry_after`."""

    def __init__(self, status: int, code: str, message: str, *, epoch: int | None = None, retry_after: int = 0) -> None:
        super().__init__(f"fleetcontrol: {message}")
        self.status, self.code, self.epoch, self.retry_after = status, code, epoch, retry_after

    def response(self, kind: str, *, request_id: object = None, closing: bool = False, bodiless: bool = False) -> bytes:
        status = 403 if self.code in {"stopped", "fenced"} and kind in {"mcp", "http"} else self.status
        body = encode(self._shaped(kind, request_id))
        lines = [
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            "Cache-Control: no-store",
            f"Fleetcontrol-Error: {self.code}",
            f"Retry-After: {self.retry_after}" if self.retry_after else "x-should-retry: false",
            *([f"Fleetcontrol-Epoch: {self.epoch}"] if self.epoch is not None else []),
            *(["Connection: close"] if closing else []),
        ]
        return "\r\n".join([*lines, "", ""]).encode() + (b"" if bodiless else body)

    def event(self, kind: str, request_id: object = None) -> bytes:
        """The last thing in a stream that is cut."""
        error = self._shaped(kind, request_id)
        match kind:
            case "gemini":  # Google's Node SDK overlooks an error in a data line.
                return encode(error) + b"\n"
            case "mcp":
                return b"" if request_id is None else b"event: message\ndata: %b\n\n" % encode(error)
            case "openai":  # Clients of the Responses API look for the flat fields.
                error |= {"type": "error", "code": error["error"]["code"], "message": str(self), "param": None}
        return b"event: error\ndata: %b\n\n" % encode(error)

    def _shaped(self, kind: str, request_id: object) -> dict[str, Any]:
        message, code, ours = str(self), f"fleetcontrol_{self.code}", self.status < 500
        epoch = {} if self.epoch is None else {"stop_epoch": self.epoch}
        match kind:
            case "anthropic":
                name = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if ours else "api_error")
                return {"type": "error", "error": {"type": name, "message": message, "code": code, **epoch}}
            case "gemini":
                name = _GOOGLE_STATUSES.get(self.status, "FAILED_PRECONDITION" if ours else "INTERNAL")
                return {"error": {"code": self.status, "message": message, "status": name, **epoch}}
            case "mcp":
                number = HALTED if epoch else _JSON_RPC_INVALID_REQUEST if ours else _JSON_RPC_INTERNAL_ERROR
                error = {"code": number, "message": message, "data": {EPOCH_KEY: self.epoch} if epoch else None}
                return {"jsonrpc": "2.0", "id": request_id, "error": error}
        name = "invalid_request_error" if ours else "server_error"
        return {"error": {"message": message, "type": name, "param": None, "code": code, **epoch}}


def bad_request(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def provider_failed(message: str) -> Refusal:
    return Refusal(502, "provider_failed", message, retry_after=1)
