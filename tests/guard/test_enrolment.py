import asyncio
import os
import socket
import threading

import pytest

from fleetcontrol.cli.remote import Remote
from fleetcontrol.guard import Guard, OutOfContact, Paused
from fleetcontrol.guard.admission import Admission
from fleetcontrol.guard.feed import Answer
from tests.guard.scripted_server import JOIN_TOKEN, Reply
from tests.needs import eventually


def test_settings_are_read_from_the_environment_as_people_type_them(feed, monkeypatch):
    monkeypatch.setenv("FLEETCONTROL_URL", f" {feed.url.upper()}/Ops/ \r\n")
    monkeypatch.setenv("FLEETCONTROL_TOKEN", f"{JOIN_TOKEN}\n")
    monkeypatch.setenv("FLEETCONTROL_SCOPE", " Fleet:Test/EU/ ")
    with Guard() as guard:
        assert guard.wait_until_running(timeout=30)
    request = feed.requests[0]
    assert (request.path, request.body["scope"]) == ("/Ops/api/v1/workers", "fleet:test/eu")
    assert request.body["worker_id"].startswith(f"{socket.gethostname()}/")


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("url", "", "Set FLEETCONTROL_URL"),
        ("url", "localhost:8000", "must look like"),
        ("url", "http://localhost:port", "must look like"),
        ("url", "http://me:secret@localhost", "no login"),
        ("url", "http://localhost/?a", "query"),
        ("token", " ", "Set FLEETCONTROL_TOKEN"),
        ("token", "two\nlines", "no token has"),
        ("worker_id", "w" * 201, "1 to 200"),
        ("worker_id", "a\0b", "printable"),
        ("token", "fcu_" + "x" * 43, "a person's token"),
    ],
)
def test_a_bad_setting_is_named(setting, value, message):
    with pytest.raises(ValueError, match=message):
        Guard(**{"url": "http://127.0.0.1:1", "token": JOIN_TOKEN, setting: value})


def test_enrolling_is_retried_with_one_instance_so_a_lost_answer_adds_no_row(feed, connect):
    losses = iter([Reply(502), Reply(201, {"token": "not\na token"})])
    feed.script("workers", lambda request: feed.ordinary(request) and next(losses, None))
    connect()
    assert (len(feed.seen("workers")), len(feed.rows)) == (3, 1)


def test_a_401_admits_nothing_until_the_forgotten_row_is_back(feed, connect):
    guard = connect()
    feed.script("workers", Reply(503))
    feed.rows[0].standing = "forgotten"
    feed.wake()
    eventually(lambda: len(feed.seen("workers")) > 1)
    with pytest.raises(OutOfContact):
        guard.check("claim")
    feed.script("workers", None)
    assert guard.wait_until_running(timeout=30)
    assert [row.standing for row in feed.rows] == ["on"]


def test_a_retired_worker_gets_a_new_row_and_acknowledges_again(feed, connect):
    feed.publish("pause")
    guard = connect()
    eventually(lambda: feed.rows[0].claim)
    feed.rows[0].standing = "retired"
    with pytest.raises(Paused):
        guard.check("send")  # A new kind, so the 401 comes from an ack while the poll is held.
    eventually(lambda: len(feed.rows) == 2 and feed.rows[1].claim == (1, True), timeout=12)
    assert [request.token for request in feed.seen("workers")] == [JOIN_TOKEN, "fcw_0", JOIN_TOKEN]
    assert feed.rows[0].instance != feed.rows[1].instance


def test_an_answer_overtaken_by_a_401_gives_no_lease():
    admission = Admission(clock=lambda: 0)
    question = admission.begin_poll()
    admission.lose_contact("401")
    admission.receive(Answer("run", 1, lease_seconds=60, live=True), question)
    assert not admission.admits(("claim", "", "", True))


def test_closing_signs_off_once_and_leaves_no_thread(feed, connect):
    before = set(threading.enumerate())
    guard = connect()
    guard.close()
    asyncio.run(guard.close_async())
    assert len(feed.seen("me")) == 1
    eventually(lambda: not [t for t in set(threading.enumerate()) - before if "guard" in t.name], timeout=12)


def test_closing_while_enrolling_leaves_no_row_behind(feed, connect):
    feed.script("workers", lambda request: feed.ended.wait(0.2) and None)
    guard = connect(heard=False)
    eventually(lambda: feed.requests)
    guard.close()
    eventually(lambda: [row.standing for row in feed.rows] == ["signed off"])


def test_a_closed_guard_signs_off_only_when_its_last_action_ends(feed, connect):
    guard = connect()
    with guard.action("send"):
        guard.close()
        feed.publish("stop")
        eventually(lambda: feed.rows[0].claim == (1, False))
        assert feed.rows[0].standing == "on"
    eventually(lambda: feed.rows[0].standing == "signed off")
    assert feed.rows[0].claim == (1, True)


def test_a_child_is_on_the_roster_before_it_starts_and_acts_only_from_its_parents_epoch(
    feed, connect, monkeypatch, tmp_path, impatient
):
    monkeypatch.setenv("FLEETCONTROL_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("FLEETCONTROL_TOKEN", JOIN_TOKEN)
    feed.publish("run", 5)
    env = connect().child_env(" child ")
    parent, row = feed.rows
    assert (row.worker_id, row.parent, row.instance) == ("child", parent, None)
    assert (env["PATH"], env["FLEETCONTROL_STATE_DIR"]) == (os.environ["PATH"], "")
    assert not {JOIN_TOKEN, parent.token} & set(env.values())

    feed.publish("run", 4)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with Guard() as child:
        eventually(lambda: "behind" in child._admission.trouble)
        with pytest.raises(OutOfContact, match="epoch 4, behind this worker's 5"):
            child.check("claim")
        feed.publish("run", 5)
        assert child.wait_until_running(timeout=30)
    assert [row.standing for row in feed.rows] == ["on", "signed off"]


def test_no_child_is_made_in_a_halt_or_when_the_server_refuses(feed, connect):
    guard = connect()
    feed.script("workers", Reply(400, {"detail": "Too deep."}))
    with pytest.raises(ValueError, match="Too deep"):
        guard.child_env("child")
    feed.script("workers", Reply(503))
    with pytest.raises(OutOfContact, match="503"):
        guard.child_env("child")
    feed.script("workers", None)
    feed.publish("pause")
    eventually(lambda: guard.state == "pause")
    with pytest.raises(Paused):
        guard.child_env("child")
    assert len(feed.rows) == 1


@pytest.mark.parametrize("pasted", ["Bearer {}", '"{}"', "'bearer  {}' ", 'Authorization: Bearer "{}"'])
def test_settings_work_as_people_paste_them(pasted, feed, monkeypatch):
    monkeypatch.setenv("FLEETCONTROL_URL", f'"{feed.url}/api/v1/"')
    monkeypatch.setenv("FLEETCONTROL_TOKEN", pasted.format(JOIN_TOKEN))
    feed.script("scopes", Reply(200, {}))
    with Guard() as guard:
        assert guard.wait_until_running(timeout=30)
    Remote().get("scopes")
    assert [(each.path, each.token) for each in feed.seen("scopes")] == [("/api/v1/scopes", JOIN_TOKEN)]
