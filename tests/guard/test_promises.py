import threading

import pytest

from fleetcontrol.guard import Halted, OutOfContact, Paused, Stopped
from tests.needs import eventually


def assert_refused(guard, refusal):
    with pytest.raises(refusal):
        guard.check("claim")
    with pytest.raises(refusal), guard.action("claim"):
        pytest.fail("the action ran")


@pytest.mark.parametrize(("state", "refusal"), [("pause", Paused), ("stop", Stopped)])
def test_no_action_after_halt(feed, connect, state, refusal):
    guard, read, acted, late = connect(), threading.Event(), threading.Event(), []

    def work():
        while not late:
            after_halt = read.is_set()
            try:
                with guard.action("send"):
                    acted.set()
                    if after_halt:
                        late.append("sent")
            except Halted:
                return

    workers = [threading.Thread(target=work, daemon=True) for _ in range(3)]
    for worker in workers:
        worker.start()
    acted.wait()
    feed.publish(state)
    eventually(lambda: guard.state == state)
    read.set()
    for worker in workers:
        worker.join()
    assert not late
    assert_refused(guard, refusal)


def test_check_first(feed, connect, impatient, tmp_path):
    feed.publish("run")
    connect(state_dir=tmp_path).close()
    polls, may_answer = len(feed.seen("feed")), threading.Event()
    feed.script("feed", lambda request: may_answer.wait(30) and None)

    guard = connect(heard=False, state_dir=tmp_path)
    eventually(lambda: len(feed.seen("feed")) > polls)
    assert guard.epoch == 1
    assert_refused(guard, OutOfContact)

    may_answer.set()
    assert guard.wait_until_running(timeout=30)


def test_lease(feed, connect, clock):
    guard = connect()
    feed.script("feed", feed.hang)
    clock.now += 59.5
    guard.check("claim")
    clock.now += 0.5
    assert_refused(guard, OutOfContact)
    assert guard.state == "out_of_contact"
