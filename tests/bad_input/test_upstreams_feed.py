"""An installation that follows another, given any answer at all."""

from contextlib import closing, suppress

import pytest
from django.db import transaction
from hypothesis import given
from hypothesis import strategies as st

from fleetcontrol.federation.following import Follower
from fleetcontrol.federation.mirroring import pause_unheard
from fleetcontrol.guard.connection import CallFailed
from fleetcontrol.validation.refusals import Refusal
from tests.bad_input import values
from tests.bad_input.answers import Answer, answers, feeds, good_feed, written
from tests.bad_input.depth import TALLY, examples
from tests.guard.conftest import feed  # noqa: F401
from tests.guard.scripted_server import JOIN_TOKEN, SCOPE, Reply

ROW = {"worker_id": "us", "scope": SCOPE, "token": "fcw_0", "seq": 0}


@pytest.fixture
def theirs(feed):  # noqa: F811
    feed.join_token = JOIN_TOKEN
    feed.script("lineage", Reply(200, {"lineage": {}})), feed.script("acks", Reply(201, {}))
    feed.script("workers", Reply(201, ROW)), feed.script("feed", Answer(written(good_feed("run", 1))).reply)
    return feed


def test_only_a_valid_fresh_run_keeps_the_scope_running_and_a_later_stop_binds(theirs, fleet, clock):
    link = fleet.follow(theirs)

    @examples(12, 100)
    @given(st.lists(answers(feeds()), min_size=1, max_size=3))
    def check(history):
        follower = Follower(link)
        with transaction.atomic(), closing(follower.wires[0]), closing(follower.wires[1]):
            for answer in history:
                TALLY["upstream: answers of the feed"] += 1
                hear(follower, answer)
                assert fleet.standing().state != "run" or answer.allows(1)
            hear(follower, Answer(written(good_feed("stop", 2**53 - 1))))
            assert fleet.standing().state == "stop"
            transaction.set_rollback(True)

    def hear(follower, answer):
        clock.shift(61)
        theirs.script("feed", answer.reply)
        try:
            follower.listen()
        except CallFailed as failure:
            follower.note("trouble", str(failure))
        pause_unheard()

    check()


@examples(10, 75)
@given(answers(values.altered(ROW), 201), answers(values.altered({"lineage": {"ab:cd": ""}})))
def test_adding_a_link_is_refused_or_gives_one_that_reports(theirs, fleet, enrolled, lineage):
    TALLY["upstream: answers to enrolling and lineage"] += 2
    theirs.script("workers", enrolled.reply), theirs.script("lineage", lineage.reply)
    follower = None
    with transaction.atomic():
        with suppress(Refusal):
            follower = Follower(fleet.follow(theirs))
        if follower:
            with closing(follower.wires[0]), closing(follower.wires[1]):
                theirs.requests.clear()
                follower.listen(), follower.report()
                assert theirs.seen("acks")
        assert fleet.standing().state == "run"
        transaction.set_rollback(True)
