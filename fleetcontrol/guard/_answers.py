"""Reading the server's answers, any of which may be garbage."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, TypeGuard

from fleetcontrol.guard._masking import mask_secrets
from fleetcontrol.guard._settings import is_token

RecordState = Literal["run", "pause", "stop"]
STRICTNESS: dict[RecordState, int] = {"run": 0, "pause": 1, "stop": 2}
LONGEST_LEASE = 10**9
LONGEST_REASON = 2000


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    """One reading of the feed. It is `live` if it is whole and echoes the nonce of the request."""

    state: RecordState
    epoch: int
    reason: str = ""
    lease_seconds: float = 0
    live: bool = False
    forget_after_seconds: float = inf


@dataclass(frozen=True, eq=False)
class Row:
    """One enrolment. Rows compare by identity, so that a row taken up again is acknowledged again."""

    worker_id: str
    scope: str
    token: str = field(repr=False)
    seq: int = 0


def is_count(value: object) -> TypeGuard[int]:
    """No server gives or takes a higher one."""
    return type(value) is int and 0 <= value < 2**53


def is_state(value: object) -> TypeGuard[RecordState]:
    return isinstance(value, str) and value in STRICTNESS


def read_feed(body: dict[str, Any], *, echoed: bool, scope: str) -> Answer:
    state, epoch, lease, listed = (body.get(name) for name in ("state", "stop_epoch", "lease_seconds", "records"))
    if not is_state(state) or not is_count(epoch):
        raise Unreadable("the feed's answer has no valid state and stop_epoch")
    if not echoed and body.get("scope") != scope:
        raise Unreadable("the feed's answer was meant for another worker; is a proxy caching it?")
    records = [record for record in listed if _is_record(record)] if isinstance(listed, list) else []
    state = max([state, *(record["state"] for record in records)], key=STRICTNESS.__getitem__)
    lease, forget = _seconds(lease), _seconds(body.get("forget_after_seconds")) or inf
    # A damaged answer can still carry a halt, and that much of it is obeyed.
    return Answer(state, epoch, _reason(records, state), lease, echoed and lease > 0 and records == listed, forget)


def read_row(body: dict[str, Any]) -> Row:
    worker_id, scope, token, seq = body.get("worker_id"), body.get("scope"), body.get("token"), body.get("seq", 0)
    if not (isinstance(worker_id, str) and isinstance(scope, str) and is_token(token) and is_count(seq)):
        raise Unreadable("the answer to enrolling has no valid worker_id, scope, token and seq")
    return Row(worker_id, scope, str(token), seq)


def clean_text(text: str, limit: int) -> str:
    """One line that any log, terminal or JSON parser will take."""
    return "".join(character if character.isprintable() else " " for character in text[:limit])


def masked_text(text: str, limit: int) -> str:
    """As `clean_text`, with no secret. It is masked before it is cut, since half a key no longer looks like one."""
    return clean_text(mask_secrets(text[: limit * 4]), limit)


def _seconds(value: object) -> float:
    return value if isinstance(value, int | float) and value is not True and 0 < value <= LONGEST_LEASE else 0


def _is_record(record: object) -> bool:
    return isinstance(record, dict) and is_state(record.get("state")) and is_count(record.get("stop_epoch"))


def _reason(records: list[dict[str, Any]], state: RecordState) -> str:
    deciding = [record for record in records if record["state"] == state]
    reason = max(deciding, key=lambda record: record["stop_epoch"]).get("reason") if deciding else ""
    return clean_text(reason, LONGEST_REASON) if isinstance(reason, str) else ""
