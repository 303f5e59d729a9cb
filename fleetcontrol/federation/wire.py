"""Calls to an upstream installation: a guard's, and the two that only an installation makes."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from fleetcontrol.audit import clock
from fleetcontrol.destinations.limits import Limits, NotAllowed, endpoint_of, within
from fleetcontrol.federation.lineage import Lineage, read_lineage
from fleetcontrol.guard.connection import CallFailed, Connection
from fleetcontrol.guard.feed import Answer, Unreadable, is_count, read_feed


@dataclass(frozen=True)
class Reading:
    """One answer of the feed. `ruling` is the record that gives it its state, and any of that may be garbage."""

    answer: Answer
    asked_at: datetime
    ruling: dict[str, Any] = field(default_factory=dict)


class UpstreamWire(Connection):
    def __init__(self, url: str, limits: Callable[[], Limits | None] = lambda: None) -> None:
        super().__init__(url)
        self._limits = limits

    def _call(self, *args: Any, **options: Any) -> Any:
        try:
            with within(self._limits(), [endpoint_of(self._url)]):
                return super()._call(*args, **options)
        except NotAllowed as refusal:
            raise CallFailed(refusal.message) from None

    def read(self, token: str, *, scope: str, after: int, wait: float = 0, patience: float = 10) -> Reading:
        asked_at, nonce = clock.now(), secrets.token_hex(12)
        query = {"after": after, "wait": f"{wait:.2f}", "nonce": nonce}
        body, headers = self._call("GET", "/feed", token, query=query, seconds=wait + patience)
        try:
            answer = read_feed(body, echoed=headers.get("Fleetcontrol-Nonce") == nonce, scope=scope)
        except Unreadable as error:
            raise CallFailed(str(error)) from None
        return Reading(answer, asked_at, _ruling(body.get("records"), answer.state))

    def lineage(self, token: str) -> tuple[Lineage, list[Any]]:
        """With the verdicts that upstream says it knows."""
        body, _ = self._call("GET", "/workers/me/lineage", token)
        if (lineage := read_lineage(body.get("lineage"))) is None:
            raise CallFailed("its lineage cannot be read")
        return lineage, verdicts if isinstance(verdicts := body.get("verdicts"), list) else []

    def unlink(self, token: str, seq: int) -> bool:
        """Whether the row has left the roster."""
        body, _ = self._call("POST", "/workers/me/unlink", token, body={"seq": seq})
        return body.get("left") is True


def _ruling(records: Any, state: str) -> dict[str, Any]:
    listed = [each for each in records if isinstance(each, dict)] if isinstance(records, list) else []
    deciding = [each for each in listed if each.get("state") == state and is_count(each.get("stop_epoch"))]
    return max(deciding, key=lambda each: each["stop_epoch"], default={})
