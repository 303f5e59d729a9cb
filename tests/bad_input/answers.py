"""Whole HTTP answers to a worker's call, from good to senseless, and a judge that shares no code with the guard."""

import gzip
import json
from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

from tests.bad_input import values
from tests.guard.scripted_server import SCOPE, Reply

NONCE = "the request's nonce"
# None names a host that could be reached. `/` is the scripted server's own.
LOCATIONS = ["/", "/api/v1/feed", "//", "http:", "http:x", "http://[", "http://127.0.0.1:x", "http://xn--", "\xff"]
HEADERS = [
    *(("Location", each) for each in LOCATIONS),
    *(("Set-Cookie", each) for each in ("a=b", "a=\xff", "\xc3\xa9=1; Max-Age=1e999", "=")),
    *(("Retry-After", each) for each in ("0", "-1", "nan", "9" * 5000, "\xb2")),
    *(("Content-Encoding", each) for each in ("gzip", "br", "nonsense")),
    *(("Content-Type", each) for each in ("text/html", "application/json; charset=utf-99")),
    *(("Fleetcontrol-Nonce", each) for each in ("old", "\xff")),
    ("Connection", "upgrade"),
    ("X", "x" * 200_000),
]


@dataclass(frozen=True)
class Answer:
    content: bytes
    status: int = 200
    headers: list = field(default_factory=list)
    echoes: bool = True
    framing: str = "length"

    def reply(self, request):
        nonce = [("Fleetcontrol-Nonce", request.query.get("nonce", ""))] if self.echoes else []
        length, body = len(self.content), self.content
        framing = {
            "length": [("Content-Length", length)],
            "cut short": [("Content-Length", length + 1)],
            "two lengths": [("Content-Length", length), ("Content-Length", length + 1)],
            "until closed": [],
        }.get(self.framing, [("Transfer-Encoding", "chunked")])
        if self.framing.startswith("chunked"):
            body = b"%x\r\n%s\r\n" % (length, body) + (b"0\r\n\r\n" if self.framing == "chunked" else b"")
        lines = [f"{name}: {value}\r\n" for name, value in [*nonce, *framing, *self.headers, ("Connection", "close")]]
        return Reply(body=iter([f"HTTP/1.1 {self.status} x\r\n{''.join(lines)}\r\n".encode("latin-1") + body]))

    def allows(self, known_epoch):
        """Whether docs/protocol.md lets a worker act on it."""
        try:
            body = json.loads(self.content)
            states = {body["state"], *(record["state"] for record in body["records"])}
            epoch, lease = body["stop_epoch"], body["lease_seconds"]
        except (ValueError, RecursionError, TypeError, KeyError):
            return False
        return (
            (self.status, self.echoes, states) == (200, True, {"run"})
            and self.framing in ("length", "chunked", "until closed")
            and (type(epoch) is int and known_epoch <= epoch < 2**53)
            and (type(lease) in (int, float) and 0 < lease < float("inf"))
        )


def good_feed(state, epoch, **record):
    times = {"effective_at": "2026-11-03T10:00:00Z", "ack_required_by": "2026-11-03T10:05:00Z"}
    words = {"reason": "why", "stop_owner": "them", "decision_ref": "", "drill": False}
    records = [{"stop_epoch": epoch, "state": state, **times, **words, **record}]
    return {"scope": SCOPE, "stop_epoch": epoch, "state": state, "lease_seconds": 60, "records": records}


def written(body):
    return json.dumps(body).encode()


@st.composite
def feeds(draw):
    body = good_feed(draw(st.sampled_from(["run", "run", "pause", "stop"])), draw(st.integers(1, 9)))
    return draw(st.just(body) | values.altered(body) | values.altered(body["records"][0]).map(_held_by(body)))


def _held_by(body):
    return lambda record: body | {"records": [record]}


@st.composite
def answers(draw, bodies, status=200):
    """Most have one thing wrong with them, since with many the first hides the rest."""
    answer = Answer(written(draw(bodies)), status)
    nested = st.integers(900, 1000).map(lambda depth: b'{"detail": %s}' % (b"[" * depth + b"]" * depth))
    changes = {
        "content": values.damaged(answer.content) | st.binary() | st.just(gzip.compress(answer.content)) | nested,
        "status": st.sampled_from([101, 103, 200, 201, 204, 206, 301, 302, 304, 307, 401, 403, 429, 500, 503, 999]),
        "headers": st.lists(st.sampled_from(HEADERS), min_size=1, max_size=3),
        "echoes": st.just(False),
        "framing": st.sampled_from(["chunked", "until closed", "cut short", "two lengths", "chunked, with no end"]),
    }
    return replace(
        answer, **{name: draw(changes[name]) for name in draw(st.lists(st.sampled_from(list(changes)), max_size=2))}
    )
