import asyncio

import pytest

from tests.guard.scripted_server import Reply
from tests.needs import eventually


def catch_up(guard, epoch):
    asyncio.run(guard._admission.peers.catch_up_async(epoch))


def rereads(feed):
    return len([request for request in feed.seen("feed") if request.query["wait"] == "0"])


@pytest.fixture
def guard(feed, connect):
    feed.publish("run")
    guard = connect()
    eventually(lambda: feed.seen("feed")[-1].query["wait"] != "0")
    return guard


def test_a_peers_epoch_brings_a_halt_that_the_held_poll_has_missed(feed, guard):
    feed.state, feed.epoch = "pause", 2
    catch_up(guard, 2.0)
    assert (guard.state, guard.epoch) == ("pause", 2)


@pytest.mark.parametrize("state", ["run", "pause"])
def test_an_epoch_from_nowhere_changes_nothing_costs_one_reading_and_is_never_sent(feed, guard, state):
    feed.publish(state)
    eventually(lambda: feed.seen("feed")[-1].query["after"] == "2")
    before = rereads(feed)
    for epoch in (10**30, 10**30, "9", None, [9], float("nan"), -1, 2):
        catch_up(guard, epoch)
    assert (guard.state, guard.epoch, rereads(feed)) == (state, 2, before + 1)
    assert max(int(request.query["after"]) for request in feed.seen("feed")) == 2


@pytest.mark.parametrize("reply", [Reply(503), "hang"])
def test_a_feed_that_does_not_answer_holds_the_worker_for_a_moment_only(feed, guard, reply, monkeypatch):
    monkeypatch.setattr("fleetcontrol.guard._links.CATCH_UP_SECONDS", 0.1)
    feed.script("feed", feed.hang if reply == "hang" else reply)
    catch_up(guard, 9)
    assert (guard.state, guard.epoch) == ("run", 1)
