"""One bounded HTTP exchange, for the back ends that have no client of their own."""

import json
import time
from typing import Any

from fleetcontrol.fencing.backends._interface import TIMEOUT_SECONDS, BackendError
from fleetcontrol.guard.outbound import http_client

MAX_ANSWER_BYTES = 1_000_000


def exchange(method: str, url: str, *, ca: str | None, **request: Any) -> tuple[int, dict[str, Any]]:
    """The status, and the answer if it is a JSON object. Redirects are not followed."""
    body = b""
    with http_client(ca=ca, timeout=TIMEOUT_SECONDS) as client, client.stream(method, url, **request) as response:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
                raise BackendError("The answer was over 1 MB or too slow. Check that the URL names the right service.")
    try:
        answer = json.loads(body)
    except ValueError:
        answer = None
    return response.status_code, answer if isinstance(answer, dict) else {}
