"""A guard, given any answer at all over a real socket.

Most use `JobGuard`, which reads the feed with the same code and no thread. So the test decides when each answer is
read, and whatever a poller would catch and log is raised here.
"""

import gzip
import itertools
import logging
import time
import tracemalloc
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcontrol.guard import Halted
from fleetcontrol.guard.connection import Backoff, CallFailed, Connection
from fleetcontrol.guard.integrations.jobs import JobGuard
from tests.bad_input import values
from tests.bad_input.answers import HEADERS, LOCATIONS, Answer, answers, feeds, good_feed, written
from tests.bad_input.depth import TALLY, examples
from tests.guard.conftest import clean_process, connect, feed  # noqa: F401
from tests.guard.scripted_server import JOIN_TOKEN, SCOPE, Reply
from tests.needs import eventually

pytestmark = pytest.mark.usefixtures("clean_process")
RUN = written(good_feed("run", 1))
ROW = {"worker_id": "w", "scope": SCOPE, "token": "fcw_0", "seq": 0}


@pytest.fixture
def job(feed, monkeypatch):  # noqa: F811
    """`with job() as admits`. Each call of `admits` comes after any lease has ended, and so reads the feed."""
    now = [0.0]
    monkeypatch.setattr("fleetcontrol.guard._guard.lease_clock", lambda: now[0])
    monkeypatch.setattr("fleetcontrol.guard.admission.FIRST_ANSWER_SECONDS", 0)
    feed.script("acks", Reply(201, {}))

    class Job(closing):
        def __init__(self):
            feed.requests.clear(), feed.rows.clear()
            super().__init__(JobGuard(feed.url, JOIN_TOKEN, worker_id="w"))

        def admits(self):
            now[0] += 2e9
            with suppress(Halted), self.thing.action("send"):
                return True
            return False

        def __enter__(self):
            return self.admits

    return Job


@examples(50, 400)
@given(st.lists(answers(feeds()), min_size=1, max_size=4))
def test_only_a_valid_fresh_run_admits_and_the_next_one_still_does(feed, job, history):  # noqa: F811
    with job() as admits:
        acted_at = 0
        for answer in history:
            feed.script("feed", answer.reply)
            TALLY["guard: answers of the feed"] += 1
            if admits():
                TALLY["guard: answers of the feed that admitted"] += 1
                assert answer.allows(acted_at)
                acted_at = int(feed.seen("acks")[-1].body["enforced_epoch"])
        feed.script("feed", Answer(written(good_feed("run", 2**53 - 1))).reply)
        assert admits()


@examples(20, 150)
@given(answers(values.altered(ROW), 201), answers(st.just({}), 201))
def test_no_answer_to_enrolling_or_acknowledging_admits_during_a_halt(feed, job, enrolled, stored):  # noqa: F811
    TALLY["guard: answers to enrolling and acknowledging"] += 2
    feed.script("workers", enrolled.reply), feed.script("acks", stored.reply)
    feed.script("feed", Answer(written(good_feed("stop", 1))).reply)
    with job() as admits:
        assert not admits()


@pytest.mark.parametrize("location", LOCATIONS)
def test_a_redirect_is_no_answer_and_is_not_followed(feed, job, location):  # noqa: F811
    feed.script("feed", Answer(RUN, 307, [("Location", location)]).reply)
    with job() as admits:
        assert not admits()
        assert [request.route for request in feed.requests] == ["workers", "feed"]


def test_cookies_do_not_pile_up_or_spoil_later_calls(feed, job):  # noqa: F811
    cookies = [header for header in HEADERS if header[0] == "Set-Cookie"]
    feed.script(
        "feed", lambda request: Answer(RUN, headers=[*cookies, ("Set-Cookie", f"{request.at}=1")]).reply(request)
    )
    with job() as admits:
        assert [admits() for _ in range(3)] == [True] * 3
        assert [request.headers["Cookie"] for request in feed.seen("feed")] == [None] * 3


def test_an_epoch_that_no_server_can_publish_is_not_remembered(feed, job):  # noqa: F811
    """The real feed would refuse it as `after`, for good."""
    feed.script("feed", Answer(written(good_feed("pause", 2**53))).reply)
    with job() as admits:
        assert not admits()
        feed.script("feed", Answer(RUN).reply)
        assert admits()


OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
ENDLESS = {
    "status line": (b"HTTP/1.1 200 ", b"x"),
    "header": (OK + b"X: ", b"x"),
    "headers": (OK, b"X: x\r\n"),
    "early hints": (b"", b"HTTP/1.1 103 Early Hints\r\n\r\n"),
    "body": (OK + b"\r\n" + RUN, b" "),
    "chunks": (CHUNKED, b"1\r\n \r\n"),
    "chunk's size": (CHUNKED + b"1;", b"x"),
    "trailers": (CHUNKED + b"0\r\n", b"X: x\r\n"),
}


@pytest.mark.parametrize("pace", ["dribbled", "poured"])
@pytest.mark.parametrize("part", ENDLESS)
def test_an_endless_answer_is_given_up_with_no_other_thread_to_cut_it(feed, part, pace):  # noqa: F811
    start, more = ENDLESS[part]
    outlasted = []

    def endless():
        yield start
        deadline = time.monotonic() + 15
        while time.monotonic() < deadline:
            yield more if pace == "dribbled" else more * 1000
            time.sleep(0.02 if pace == "dribbled" else 0)
        outlasted.append(True)

    with closing(Connection(feed.url)) as wire:
        row = wire.enrol(JOIN_TOKEN, worker_id="w")
        feed.script("feed", Reply(body=endless()))
        with pytest.raises(CallFailed):
            wire.feed(row, after=1, wait=0, seconds=0.2)
    assert not outlasted


@pytest.mark.parametrize("kind", ["gzip bomb", "endless"])
def test_a_huge_answer_takes_little_memory(feed, job, kind):  # noqa: F811
    # Members of a gzip file follow each other, so this unpacks to a gigabyte.
    bomb = Answer(gzip.compress(RUN) + gzip.compress(b" " * 2**21) * 450, headers=[("Content-Encoding", "gzip")])
    flood = Reply(body=itertools.chain([OK + b"\r\n" + RUN], itertools.repeat(b" " * 2**16, 2**14)))
    feed.script("feed", bomb.reply if kind == "gzip bomb" else flood)
    with job() as admits:
        tracemalloc.start()
        try:
            assert not admits()
            assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
        finally:
            tracemalloc.stop()


def test_a_poller_expects_all_of_it_and_still_hears_a_stop(feed, connect, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setattr(Backoff, "next_delay", lambda *_, **__: 0)
    waiting = []

    @examples(40, 250)
    @given(answers(feeds()).filter(lambda answer: not answer.allows(0)))
    def collect(answer):
        waiting.append(answer)

    collect()
    TALLY["guard: answers to a poller"] += len(waiting)
    states, guards = set(), []

    def reply(request):
        states.add(eventually(lambda: guards)[0].state)
        return (waiting.pop() if waiting else Answer(written(good_feed("stop", 2**53 - 1)))).reply(request)

    monkeypatch.setattr("fleetcontrol.guard.session.SHORTEST_ROUND", 0)
    monkeypatch.setattr("fleetcontrol.guard.session.Poller.shortest_round", 0)
    feed.script("feed", reply), feed.script("acks", Reply(201, {}))
    with caplog.at_level(logging.WARNING):
        guards.append(guard := connect(heard=False))
        eventually(lambda: (guard.state, guard.epoch) == ("stop", 2**53 - 1), timeout=150)
    assert "run" not in states
    assert "Traceback" not in caplog.text
