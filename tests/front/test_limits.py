import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from fleetcontrol.front import limits
from fleetcontrol.validation.refusals import Flooding
from tests.benchmarks.light_http import HttpConnection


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
