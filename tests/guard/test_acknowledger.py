import threading

from tests.guard.scripted_server import Reply
from tests.needs import eventually


def test_a_halt_is_acknowledged_at_once_again_when_drained_and_so_is_the_resume(feed, connect):
    guard = connect()
    row = feed.rows[0]
    with guard.action("send", "reply\x00 to \ud800" + "7" * 600):
        feed.publish("pause")
        eventually(lambda: row.claim == (1, False))
    eventually(lambda: row.claim == (1, True))
    assert row.acks[-1]["last_completed_action"] == ("send: reply  to  " + "7" * 600)[:500]
    feed.publish("run")
    eventually(lambda: row.claim == (2, False))
    assert [ack["seq"] for ack in row.acks] == list(range(1, len(row.acks) + 1))


def test_new_kinds_are_reported_together(feed, connect):
    feed.publish("run")
    guard = connect()
    acks = eventually(lambda: feed.rows[0].acks)
    for kind in ("write", "claim", "send", "spend") * 50:
        guard.check(kind)
    eventually(lambda: acks[-1]["kinds"] == ["claim", "send", "spend", "write"])
    guard.close()
    assert len(acks) <= 3


def test_a_failed_ack_is_retried_with_a_higher_seq(feed, connect):
    failures = iter([Reply(503), Reply(200, b"<h1>Back soon</h1>"), Reply(body=iter([]))])
    feed.script("acks", lambda request: next(failures, None))
    feed.publish("stop")
    connect()
    eventually(lambda: feed.rows[0].claim == (1, True))
    assert [request.body["seq"] for request in feed.seen("acks")] == [1, 2, 3, 4]


def test_an_ack_that_hangs_does_not_delay_the_feed(feed, connect):
    released = threading.Event()
    feed.script("acks", lambda request: released.wait(60) and None)
    feed.publish("run")
    guard = connect()
    eventually(lambda: feed.seen("acks"))
    feed.publish("stop")
    eventually(lambda: guard.state == "stop")
    assert len(feed.seen("acks")) == 1
    released.set()
    eventually(lambda: feed.rows[0].claim == (2, True))


def test_an_ack_that_is_refused_is_not_sent_in_a_spin(feed, connect):
    feed.script("acks", Reply(409))
    feed.publish("pause")
    connect()
    eventually(lambda: len(feed.seen("acks")) >= 4)
    assert feed.seen("acks")[3].at - feed.seen("acks")[0].at >= 0.35


def test_a_halt_by_a_restored_server_is_acknowledged_by_its_own_number(feed, connect):
    feed.publish("run", 9)
    guard = connect()
    feed.publish("pause", 4)
    eventually(lambda: feed.rows[0].claim == (4, True))
    assert guard.epoch == 9
