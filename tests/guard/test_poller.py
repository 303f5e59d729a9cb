import asyncio
import itertools
import logging
import time

import pytest

from fleetcontrol.guard import Guard, OutOfContact
from fleetcontrol.guard.connection import Backoff
from tests.guard.scripted_server import JOIN_TOKEN, Reply, echoing, feed_body
from tests.needs import eventually, free_port


def after_more_polls(feed, count=2):
    target = len(feed.seen("feed")) + count
    eventually(lambda: len(feed.seen("feed")) >= target)
    return feed.seen("feed")[target - count : target]


def test_starting_does_not_fail_for_an_unreachable_server(impatient):
    with Guard(url=f"http://127.0.0.1:{free_port()}", token=JOIN_TOKEN) as guard:
        eventually(lambda: "no answer" in guard._admission.trouble)
        with pytest.raises(OutOfContact, match=r"no answer from http://127\.0\.0\.1"):
            guard.check("claim")


def test_the_first_action_waits_for_the_first_answer_without_blocking_the_loop(feed, monkeypatch):
    monkeypatch.setattr("fleetcontrol.guard.admission.FIRST_ANSWER_SECONDS", 30)

    async def main():
        feed.script("feed", Reply(503))
        async with Guard(feed.url, JOIN_TOKEN) as guard:
            asyncio.get_running_loop().call_soon(feed.script, "feed", None)
            await guard.check_async("claim")
            async with guard.action("send"):
                return await guard.child_env_async("child")

    assert asyncio.run(main())["FLEETCONTROL_WORKER_ID"] == "child"
    assert feed.rows[0].standing == "signed off"


def test_polls_are_held_except_the_first_and_those_after_a_failure(feed, connect):
    feed.publish("run", 7)
    connect()
    eventually(lambda: len(feed.seen("feed")) == 2)
    failures = iter([Reply(502)])
    feed.script("feed", lambda request: next(failures, None))
    eventually(lambda: len(feed.seen("feed")) >= 4)
    polls = [request.query for request in feed.seen("feed")[:4]]
    assert [(poll["after"], poll["wait"]) for poll in polls] == [("0", "0"), ("7", "15"), ("7", "0"), ("7", "15")]
    assert len({poll["nonce"] for poll in polls}) == 4


def test_the_lease_runs_from_when_the_request_was_sent(feed, connect, clock):
    def slowly(request):
        clock.now += 50
        feed.script("feed", feed.hang)

    feed.script("feed", slowly)
    guard = connect()
    clock.now += 10
    assert guard.state == "out_of_contact"


def test_a_held_poll_is_asked_for_only_while_it_would_end_within_the_lease(feed, connect, clock):
    feed.lease_seconds, states = 2, []

    def holding(request):
        clock.now += min(int(request.query["wait"]), 2 / 3) + 0.3
        states.append(guard.state)

    guard = connect()
    feed.script("feed", holding)
    eventually(lambda: len(states) >= 6)
    assert set(states) == {"run"}


def test_listeners_hear_every_change_and_a_lost_lease(feed, connect, clock):
    guard, heard = connect(), []
    guard._listen(lambda status: 1 / 0)
    guard._listen(lambda status: heard.append(status[:2]))
    for state in ("pause", "run"):
        feed.publish(state)
        eventually(lambda: (feed.state, feed.epoch) in heard)
    feed.script("feed", Reply(503))
    after_more_polls(feed)
    clock.now += 60
    eventually(lambda: heard[-1][0] == "out_of_contact")
    feed.script("feed", None)
    eventually(lambda: heard[-1][0] == "run")
    assert heard[-4:] == [("pause", 1), ("run", 2), ("out_of_contact", 2), ("run", 2)]


STALE = {
    "wrong nonce": lambda state: Reply(200, feed_body(state, 6), {"Fleetcontrol-Nonce": "old"}),
    "lower epoch": lambda state: lambda request: echoing(request, feed_body(state, 4)),
}


@pytest.mark.parametrize("stale", STALE.values(), ids=STALE)
def test_a_stale_answer_tightens_but_never_loosens_or_renews(feed, connect, clock, stale):
    feed.lease_seconds = 2
    feed.publish("run", 5)
    guard = connect()
    feed.script("feed", stale("run"))
    after_more_polls(feed, 1)
    clock.now += 2
    after_more_polls(feed)
    assert (guard.state, guard.epoch) == ("out_of_contact", 5)
    feed.script("feed", stale("pause"))
    eventually(lambda: guard.state == "pause")
    feed.script("feed", stale("run"))
    after_more_polls(feed)
    assert guard.state == "pause"
    feed.publish("run", 7)
    feed.script("feed", None)
    assert guard.wait_until_running(timeout=30)


@pytest.mark.parametrize("epoch", [4, 5], ids=["restored", "not holding"])
def test_a_server_that_answers_at_once_is_not_polled_in_a_spin(feed, connect, epoch):
    feed.publish("run", 5)
    connect()
    feed.script("feed", lambda request: echoing(request, feed_body("run", epoch)))
    polls = after_more_polls(feed, 4)
    assert polls[-1].at - polls[0].at > 0.15
    assert {poll.query["after"] for poll in polls} == {"5"}


def test_retry_after_is_honoured(feed, connect):
    refusals = iter([Reply(429, headers={"Retry-After": "1"})])
    feed.script("feed", lambda request: next(refusals, None))
    connect()
    first, second = feed.seen("feed")[:2]
    assert second.at - first.at >= 1


def test_delays_grow_to_their_limit_are_jittered_and_ignore_an_absurd_retry_after():
    backoff = Backoff()
    delays = [backoff.next_delay(at_most=2) for _ in range(2000)]
    assert delays[0] <= 0.1
    assert 1 <= min(delays[6:]) < 1.1 < 1.9 < max(delays) <= 2
    assert backoff.next_delay(at_most=2, retry_after=float("inf")) <= 62


def test_garbage_admits_nothing_and_the_poller_outlives_it(feed, connect, monkeypatch, caplog):
    monkeypatch.setattr(Backoff, "next_delay", lambda *_, **__: 0)
    bodies = [b"", b"<html>", b"\xff\x00", b"[" * 100_000, b"null", b"[]", b"9" * 5000, {"state": "run"}]
    garbage = [
        *(lambda request, body=body: echoing(request, body) for body in bodies),
        lambda request: echoing(request, {**feed_body("run", 1), "padding": "x" * 2_000_000}),
        lambda request: Reply(body=iter([b"not http\r\n\r\n"])),
        lambda request: Reply(body=iter([])),
        lambda request: Reply(body=itertools.chain([b"HTTP/1.1 200 OK\r\n\r\n"], itertools.repeat(b"x" * 65536, 999))),
        lambda request: Reply(302, feed_body("run", 1), {"Location": "/", "Retry-After": "soon"}),
    ]
    states, guards = [], []

    def reply(request):
        states.append(eventually(lambda: guards)[0].state)
        return garbage.pop()(request) if garbage else None

    feed.script("feed", reply)
    with caplog.at_level(logging.INFO):
        guards.append(connect(heard=False))
        assert guards[0].wait_until_running(timeout=30)
    assert states[:14] == ["out_of_contact"] * 14
    assert "Traceback" not in caplog.text
    assert "fcw_" not in caplog.text
    assert "HTTP Request" not in caplog.text


def test_an_answer_that_drips_for_ever_is_given_up(feed, connect):
    def drip():
        yield b"HTTP/1.1 200 OK\r\nX: "
        while not feed.ended.is_set():
            yield b"x"
            time.sleep(0.1)

    feed.lease_seconds = 2
    guard, replies = connect(), iter([Reply(body=drip())])
    feed.publish("run")
    feed.script("feed", lambda request: next(replies, None))
    after_more_polls(feed, 1)
    feed.publish("stop")
    eventually(lambda: guard.state == "stop")


@pytest.mark.parametrize("state", ["run", "pause"])
def test_work_in_flight_is_stopped_once_the_server_may_have_forgotten_the_worker(state, feed, connect, clock):
    feed.also_fed = {"forget_after_seconds": 3600}
    guard, stops = connect(), []
    guard.on_stop(lambda: stops.append(clock.now))

    def work(task):
        feed.publish(state)
        eventually(lambda: guard.epoch == 1)
        feed.script("feed", Reply(503))
        eventually(lambda: "503" in guard._admission.trouble)
        clock.now += 3599
        assert not guard._admission.notice_silence()
        clock.now += 1
        guard.check("write")

    outcome = guard.task("long").run(work)
    assert (outcome.state, "forgotten" in outcome.reason) == ("canceled", True)
    assert eventually(lambda: stops) == [clock.now]
    feed.publish("run")
    feed.script("feed", None)
    assert guard.wait_until_running(timeout=30)
    assert guard.task("long").run(lambda task: "done").result == "done"
