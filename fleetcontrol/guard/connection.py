"""A worker's HTTP calls to the server, each one attempt bounded in time and size, and the back-off between them."""

import encodings.idna  # noqa: F401  Imported by a thread's first connection, it could be half done at a fork.
import json
import logging
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from random import SystemRandom
from typing import Any, NoReturn

import httpx

from fleetcontrol.guard.counting import RECEIPT_HEADER, REPORT_HEADER
from fleetcontrol.guard.feed import Answer, Row, Unreadable, processes_in, read_feed, read_row
from fleetcontrol.guard.masking import clean_text
from fleetcontrol.guard.narrowing import UNDERSTANDS
from fleetcontrol.guard.outbound import http_client

CALL_SECONDS = 10.0
SIGN_OFF_SECONDS = 3.0
SUCCESS = {"GET": 200, "POST": 201, "DELETE": 204}
THREAD_PREFIX = "fleetcontrol-guard"

# httpx logs each request at INFO, which would fill a worker's log with polls.
logging.getLogger("httpx").addFilter(lambda record: not (record.threadName or "").startswith(THREAD_PREFIX))

FIRST_DELAY = 0.1
LONGEST_RETRY_AFTER = 60.0

# Not the shared generator: a fleet that seeds it alike would retry in step.
_random = SystemRandom()


class CallFailed(Exception):
    """A call to the server that did not succeed. `status` is 0 if there was no usable answer."""

    def __init__(self, trouble: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(trouble)
        self.status = status
        self.retry_after = retry_after


class Rider:
    """A report of use that a poll carries. The answer has its receipt if it had been stored by then."""

    def __init__(self, report: str) -> None:
        self.report, self.receipt = report, ""


class Connection:
    """A connection to the server, for one thread at a time. Any thread may cut it."""

    largest_answer = 1_000_000

    def __init__(self, url: str, *, tells_actions_apart: bool = False) -> None:
        self._url = url
        self.tells_actions_apart = tells_actions_apart
        # Uncompressed, so that the limit on an answer's size is also one on memory.
        headers = {"Accept": "application/json", "Accept-Encoding": "identity", "Cache-Control": "no-store"}
        hooks = {"response": [self._ignore_instructions]}
        self._client = http_client(base_url=f"{url}/api/v1", headers=headers, event_hooks=hooks)
        self._socket: socket.socket | None = None
        self._deadline = inf
        self._abandoned = False

    def enrol(self, token: str, **fields: str | dict[str, str]) -> Row:
        given = {name: value for name, value in fields.items() if value != ""}
        body, _ = self._call("POST", "/workers", token, body=given)
        try:
            return read_row(body)
        except Unreadable as error:
            raise CallFailed(str(error)) from None

    def feed(self, row: Row, *, after: int, wait: int, seconds: float, rider: Rider | None = None) -> Answer:
        nonce = secrets.token_hex(12)
        query = {"after": after, "wait": wait, "nonce": nonce, **(UNDERSTANDS if self.tells_actions_apart else {})}
        carried = {REPORT_HEADER: rider.report} if rider else {}
        body, headers = self._call("GET", "/feed", row.token, query=query, seconds=seconds, headers=carried)
        if rider:
            rider.receipt = headers.get(RECEIPT_HEADER, "")
        echoed = headers.get("Fleetcontrol-Nonce") == nonce
        try:
            return read_feed(body, echoed=echoed, scope=row.scope, tells_actions_apart=self.tells_actions_apart)
        except Unreadable as error:
            raise CallFailed(str(error)) from None

    def acknowledge(self, row: Row, ack: dict[str, Any]) -> None:
        self._call("POST", "/acks", row.token, body={"worker_id": row.worker_id, **ack})

    def post(self, row: Row, path: str, body: object, seconds: float) -> dict[str, Any]:
        return self._call("POST", path, row.token, body=body, seconds=seconds)[0]

    def sign_off(self, row: Row, seconds: float = SIGN_OFF_SECONDS) -> None:
        self._call("DELETE", "/workers/me", row.token, seconds=seconds)

    def report_end(self, row: Row, ended: int, reason: str, process: str = "") -> None:
        """With the token of `row`, as witness for the row numbered `ended`."""
        body = {"reason": reason, "process": process}
        self._call("POST", f"/workers/{ended}/ended", row.token, body=body, seconds=SIGN_OFF_SECONDS, success=200)

    def leave(self, row: Row, end_seen: str) -> None:
        """Sign off, or say how the row's process was seen to end, if the server is new enough to hear that."""
        if end_seen:
            try:
                return self.report_end(row, row.id, end_seen)
            except CallFailed as failure:
                if failure.status != 404:
                    raise
        return self.sign_off(row)

    def children(self, row: Row) -> dict[int, str]:
        """The process of each of its children that is not known to have ended, by the child's id."""
        body, _ = self._call("GET", "/processes", row.token, query={"limit": 1000}, seconds=SIGN_OFF_SECONDS)
        return processes_in(body, "results")

    def cut(self) -> None:
        """Fail the call under way. Closing the socket would not wake the thread that reads it."""
        if self._socket:
            # Through a copy, which is plain whether the original is of TLS or of gevent.
            with suppress(OSError), socket.fromfd(self._socket.fileno(), socket.AF_INET, socket.SOCK_STREAM) as copy:
                copy.shutdown(socket.SHUT_RDWR)

    def cut_if_late(self) -> None:
        """Cut a call that is past its deadline, as when stuck in sending. Reads keep to it by themselves."""
        if time.monotonic() > self._deadline:
            self.cut()

    def abandon(self) -> None:
        """Give up the connection in a forked child. Closing it, unlike cutting, leaves it to the parent."""
        self._abandoned = True
        if self._socket:
            self._socket.close()

    def stay_if_abandoned(self) -> None:
        """Keep a thread that has survived a fork from speaking for the parent."""
        if self._abandoned:
            sleep_forever()

    def close(self) -> None:
        self.cut()
        self._client.close()

    def _call(
        self,
        method: str,
        path: str,
        token: str,
        *,
        query: Any = None,
        body: Any = None,
        seconds: float = CALL_SECONDS,
        headers: Any = (),
        success: int = 0,
    ) -> tuple[dict[str, Any], httpx.Headers]:
        self.stay_if_abandoned()
        self._deadline = time.monotonic() + seconds
        try:
            with self._client.stream(
                method,
                path,
                params=query,
                content=None if body is None else json.dumps(body),
                headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json", **dict(headers)},
                timeout=httpx.Timeout(seconds, connect=min(seconds, 5)),
                extensions={"trace": self._note_socket},
            ) as response:
                answer = self._read(response)
        except httpx.HTTPError as error:
            raise CallFailed(f"no answer from {self._url} ({clean_text(str(error), 200) or 'timed out'})") from None
        finally:
            self._deadline = inf
            self.stay_if_abandoned()
        # Exact, because a proxy's maintenance page may well be a 200.
        if response.status_code != (success or SUCCESS[method]):
            trouble = f"{self._url} answered {response.status_code} to {method} {path}{_explanation(answer)}"
            raise CallFailed(trouble, response.status_code, _retry_after(response.headers))
        return answer, response.headers

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        content = bytearray()
        for chunk in response.iter_raw():
            content += chunk
            if len(content) > self.largest_answer:
                return {}
        try:
            answer = json.loads(content)
        except (ValueError, RecursionError):
            return {}
        return answer if isinstance(answer, dict) else {}

    def _ignore_instructions(self, response: httpx.Response) -> None:
        """Drop a response's redirect and cookies, since httpx raises on malformed ones."""
        response.headers.pop("Location", None)
        self._client.cookies.clear()

    def _note_socket(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self.stay_if_abandoned()
            stream = details["return_value"]
            self._socket, stream.read = stream.get_extra_info("socket"), partial(self._read_in_time, stream.read)

    def _read_in_time(self, read: Callable[[int, float], bytes], size: int, timeout: float) -> bytes:
        """Read within the call's deadline. httpx times each read alone, so a dripping answer never times out."""
        if (left := self._deadline - time.monotonic()) <= 0:
            raise httpx.ReadTimeout("timed out")
        return read(size, min(timeout, left))


def _explanation(answer: dict[str, Any]) -> str:
    parts = [str(answer[name]) for name in ("detail", "errors") if answer.get(name)]
    return f": {clean_text(' '.join(parts), 300)}" if parts else ""


def _retry_after(headers: httpx.Headers) -> float:
    # The header's other form is a date, and the wall clock decides nothing.
    text = headers.get("Retry-After", "")
    return float(text) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) else 0


def sleep_forever() -> NoReturn:
    """Park a thread of gevent's that has lived on in a forked child, where it may neither go on nor end cleanly."""
    while True:
        time.sleep(86_400)


class Backoff:
    """Delays between retries, which double up to a limit, with jitter."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._ceiling = FIRST_DELAY

    def next_delay(self, *, at_most: float, retry_after: float = 0) -> float:
        ceiling = min(self._ceiling, at_most)
        self._ceiling = ceiling * 2
        return min(retry_after, LONGEST_RETRY_AFTER) + _random.uniform(ceiling / 2, ceiling)
