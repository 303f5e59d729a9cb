import asyncio
import json
import select
import socket
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from fleetcontrol.front import limits
from fleetcontrol.validation.refusals import Flooding
from tests.benchmarks.light_http import HttpConnection
from tests.needs import eventually


@pytest.fixture
def now(monkeypatch):
    clock = SimpleNamespace(seconds=1000.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(limits, "time", clock)
    return clock


def allowed(rate, secret, size=0):
    for count in range(10_000):
        try:
            rate.spend(secret, size)
        except Flooding:
            return count
    return None


def test_a_worker_gets_a_burst_and_then_a_steady_rate_whatever_others_do(now):
    rate = limits.Rate()
    assert allowed(rate, "a") in (500, 501)
    now.seconds += 6
    assert allowed(rate, "b") in (500, 501)
    assert allowed(rate, "a") in (299, 300, 301)
    now.seconds += 3600
    assert allowed(rate, "a") in (500, 501)


def test_the_largest_body_gets_through_but_counts_for_much(now):
    assert allowed(limits.Rate(), "a", 2**20) == 1


def test_a_worker_that_floods_acknowledgements_gets_429_and_still_hears_a_stop_like_any_other(either):
    flooder, other = either.enrol(scope := either.scope()), either.enrol(scope)
    claim = {"worker_id": "worker", "enforced_epoch": 0, "believes_stopped": False}
    large = claim | {"stop_log_ref": "x" * 1_000_000}
    answers = (either.call("POST", "/acks", flooder["token"], json=large) for _ in range(20))
    assert next(answers).status_code == 201
    refused = next(answer for answer in answers if answer.status_code != 201)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert "50 such calls a second" in refused.json()["detail"]
    either.publish(scope, "stop")
    assert [either.get("/feed", each["token"])["state"] for each in (flooder, other)] == ["stop", "stop"]
    assert either.call("POST", "/acks", other["token"], json=claim).status_code == 201
    assert either.call("DELETE", "/workers/me", flooder["token"]).status_code == 204


def test_a_worker_that_opens_many_polls_gets_429_for_the_excess_and_hears_a_stop_on_the_rest(either):
    worker = either.enrol(scope := either.scope(lease_seconds=600))

    async def poll(after=0):
        with closing(await HttpConnection.open(either.port)) as connection:
            return await connection.call(b"GET /api/v1/feed?after=%d&wait=30" % after, worker["token"].encode())

    async def flood():
        polls = asyncio.as_completed([poll() for _ in range(35)])
        assert [(await next(polls))[0] for _ in range(3)] == [429] * 3
        assert either.get("/feed", worker["token"])["state"] == "run"
        either.publish(scope, "stop")
        return [await each for each in polls]

    assert [(status, b'"state":"stop"' in body) for status, body in asyncio.run(flood())] == [(200, True)] * 32
    assert asyncio.run(poll())[0] == 200


def test_a_workers_children_share_one_allowance_for_long_acknowledgements_and_short_ones_still_pass(either):
    parent = either.enrol(either.scope())
    children = [either.post("/workers", parent["token"], worker_id="child")["token"] for _ in range(8)]
    claim = {"worker_id": "child", "enforced_epoch": 0, "believes_stopped": False}
    answers = [either.call("POST", "/acks", each, json=claim | {"stop_log_ref": "x" * 1_000_000}) for each in children]
    refused = [answer for answer in answers if answer.status_code == 429]
    assert len(refused) >= 3
    assert "A worker and its descendants may send 200 KB a second" in refused[0].json()["detail"]
    assert either.call("POST", "/acks", children[answers.index(refused[0])], json=claim).status_code == 201


def test_a_poll_whose_caller_has_gone_no_longer_counts(shared_server):
    worker = shared_server.enrol(shared_server.scope(lease_seconds=600))
    poll = f"GET /api/v1/feed?after=0&wait=30 HTTP/1.1\r\nAuthorization: Bearer {worker['token']}\r\n\r\n".encode()

    def another():
        return shared_server.call("GET", "/feed?after=0&wait=0.01", worker["token"]).status_code

    with ExitStack() as held:
        polls = [socket.create_connection(("127.0.0.1", shared_server.port)) for _ in range(limits.HELD_POLLS + 1)]
        for each in polls:
            held.enter_context(each).sendall(poll)
        assert (len(select.select(polls, [], [], 20)[0]), another()) == (1, 429)
    eventually(lambda: another() == 200, timeout=20)


def test_an_acknowledgement_that_is_nested_too_deep_is_refused(either):
    worker, nested = either.enrol(either.scope()), json.loads("[" * 100 + "]" * 100)
    claim = {"worker_id": "worker", "enforced_epoch": 0, "believes_stopped": False}
    assert "20 deep" in either.call("POST", "/acks", worker["token"], json=claim | {"more": nested}).json()["detail"]
    outcomes = [{"task": str(number), "outcome": "completed"} for number in range(30)]
    assert either.call("POST", "/acks", worker["token"], json=claim | {"outcomes": outcomes}).status_code == 201
