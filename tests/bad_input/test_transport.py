"""Requests that no HTTP library would send, over raw sockets."""

import itertools
import json
import re
import select
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from tests.bad_input.depth import ALL, LONG, TALLY, some
from tests.bad_input.target import GROWTH_AT_MOST, MB

CLOSED = "closed with no answer"
CHUNKED = b"Transfer-Encoding: chunked"
TAKING_A_BODY = [b"/api/v1/epochs", b"/api/v1/acks", b"/login"]
pytestmark = pytest.mark.parametrize("front", ["on", "off"] if LONG else ["on"])


def head(method, path, *headers):
    return b"\r\n".join([b"%s %s HTTP/1.1" % (method, path), b"Host: 127.0.0.1", *headers, b"", b""])


def length(size):
    return b"Content-Length: %d" % size


def bearer(token):
    return f"Authorization: Bearer {token}".encode()


def connected(target):
    return socket.create_connection(("127.0.0.1", target.server.port), timeout=60)


def status_on(connection):
    TALLY["raw sockets: requests"] += 1
    with suppress(ConnectionError), connection.makefile("rb") as answer:
        if found := re.match(rb"HTTP/1\.[01] (\d{3})", answer.readline()):
            return int(found[1])
    return CLOSED


def exchange(target, *pieces):
    with connected(target) as connection, target.quickly(pieces[0][:300]):
        with suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
        return status_on(connection)


ODD_BYTES = [
    b"a\x00b",
    b"\xff",
    b"\xed\xa0\x80",
    b"%00",
    b"%ff",
    b"%ed%a0%80",
    b"9" * 5000,
    b"",
    b'"[;,=',
    b"x" * 60_000,
]
HEADERS = [
    *(b"Authorization: Bearer ", b"Fleetcontrol-Token: ", b"Idempotency-Key: ", b"Host: ", b"Origin: http://"),
    *(b"Referer: ", b"Cookie: ", b"Cookie: csrftoken=", b"Cookie: messages=", b"X-CSRFToken: ", b"Accept: "),
    *(b"Content-Type: ", b"Content-Type: text/plain; charset=", b"Content-Type: text/plain; a*=x''%41; b*="),
    *(b"Content-Type: multipart/form-data; boundary=", b"Content-Length: ", b"Content-Encoding: ", b"Expect: "),
    *(b"X-Forwarded-For: ", b"X-Forwarded-Uri: ", b"X-Original-URI: ", b"X-Forwarded-Proto: ", b"HX-Current-URL: "),
    *(b"Range: bytes=", b"If-Modified-Since: ", b"If-None-Match: ", b"Accept-Encoding: ", b""),
]
CHARSETS = [b"utf-16", b"utf-7", b"idna", b"punycode", b"unicode_escape", b"hex", b"rot13", b"zlib", b"undefined"]


@pytest.fixture
def calls(patch):
    """Good requests, each as a method, a path, its headers and its body."""

    tokens = patch.tokens("GET", "/feed")

    def make():
        worker, owner = bearer(next(tokens)), bearer(patch.server.token)
        ack = {"worker_id": "worker", "enforced_epoch": 0, "believes_stopped": False}
        pause = {"scope": patch.scope, "state": "pause", "reason": "why"}
        form = [b"Cookie: csrftoken=" + b"a" * 32, b"Content-Type: application/x-www-form-urlencoded"]
        return [
            (b"GET", b"/api/v1/feed?nonce=a", [worker], b""),
            (b"GET", b"/api/v1/gate/a", [worker], b""),
            (b"POST", b"/api/v1/acks", [worker], json.dumps(ack).encode()),
            (b"POST", b"/api/v1/epochs", [owner], json.dumps(pause).encode()),
            (b"GET", b"/api/v1/scopes?limit=1", [owner], b""),
            (b"POST", b"/login?next=/", form, b"csrfmiddlewaretoken=" + b"a" * 32 + b"&login=%2BAGE-%5Cud800"),
            (b"GET", b"/static/board/text.css", [], b""),
        ]

    return make


def check_answered(target, method, path, headers, body, odd=None):
    kept = [header for header in [*headers, length(len(body))] if not odd or header[:10] != odd[:10]]
    status = exchange(target, head(method, path, *kept, *([odd] if odd else [])) + body)
    assert status == CLOSED or status < 500, f"{path[:99]} {(odd or b'')[:99]}\n{target.server.log.read_text()[-1500:]}"


def test_odd_bytes_in_a_header(target, calls):
    for name in HEADERS:
        for call, value in some(itertools.product(calls(), ODD_BYTES), 2, 20, name):
            check_answered(target, *call, name + value)


def test_no_parameter_of_the_content_type_keeps_a_stop_from_going_out(target, patch, calls):
    for parameter in [*(b"charset=" + charset for charset in CHARSETS), b"a*=x''%41"]:
        odd = b"Content-Type: application/x-www-form-urlencoded; " + parameter
        stop = json.dumps({"scope": patch.scope, "state": "stop", "reason": "why"}).encode()
        request = head(b"POST", b"/api/v1/epochs?a=b", bearer(patch.server.token), length(len(stop)), odd)
        assert exchange(target, request + stop) == 201
        for call in some(calls(), 1, ALL, parameter):
            check_answered(target, *call, odd)


def test_odd_bytes_in_the_request_line(target, calls):
    for method, path, headers, body in calls():
        for value in some(ODD_BYTES, 1, ALL, path):
            for line in ((method, path + value), (method, path + b"?" + value), (method, value), (value, path)):
                check_answered(target, *line, headers, body)
        check_answered(target, method, path + b"?" + b"a=1&" * 5000, headers, body)


@pytest.mark.parametrize("path", TAKING_A_BODY)
def test_an_oversized_body_is_refused(target, path):
    chunk = b"10000\r\n" + b" " * 2**16 + b"\r\n"
    assert exchange(target, head(b"POST", path, length(MB + 1)), b" " * (MB + 1)) == 413
    assert exchange(target, head(b"POST", path, CHUNKED), *[chunk] * 17, b"0\r\n\r\n") == 413
    assert exchange(target, head(b"POST", path, CHUNKED), *[chunk] * 2**15) in (413, CLOSED)
    assert exchange(target, head(b"POST", path, length(2**40)), *[chunk] * 2**15) in (413, CLOSED)
    assert exchange(target, head(b"POST", path, CHUNKED), b"f" * 30 + b"\r\n") in (400, CLOSED)


def test_endless_headers_are_refused(target):
    for more in (b"x" * 2**16, b"X: x\r\n" * 2**13):
        assert exchange(target, b"GET /healthz HTTP/1.1\r\nX: x", *[more] * 2**15) in (431, CLOSED)


def test_a_crowd_of_slow_and_large_bodies_is_turned_away_while_a_stop_goes_out(target, patch):
    """Together they are larger than the server may grow. None has a token."""
    with ExitStack() as stack:
        waiting = []
        for number in range(GROWTH_AT_MOST // MB + 100):
            waiting.append(connection := stack.enter_context(connected(target)))
            framing, opening = (CHUNKED, b"%x\r\n" % MB) if number % 2 else (length(MB), b"")
            with suppress(ConnectionError):
                connection.sendall(head(b"POST", TAKING_A_BODY[number % 3], framing) + opening + b" " * (MB - 1000))
        assert target.server.publish(patch.scope, "stop")["state"] == "stop"
        statuses, deadline = set(), time.monotonic() + 90
        while waiting:
            assert time.monotonic() < deadline, "A byte now and then keeps a request open."
            time.sleep(0.5)
            for connection in [each for each in waiting if not _dribble(each)]:
                waiting.remove(connection)
                statuses.add(status_on(connection))
    assert 408 in statuses
    assert statuses <= {401, 408, 503, CLOSED}
    large = json.dumps({"scope": patch.scope, "state": "stop", "reason": "why"}).ljust(MB)
    assert target.server.call("POST", "/epochs", content=large).status_code == 201


def _dribble(connection):
    """Whether it is still unanswered."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    with suppress(ConnectionError):
        return not poll.poll(0) and connection.send(b" ")
