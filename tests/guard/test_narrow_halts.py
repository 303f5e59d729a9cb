"""Labels, and pauses that name only some actions."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetcontrol.guard import Halted, OutOfContact, Paused
from fleetcontrol.guard.adapter import ANY_TOOL, Adapter, AdapterTask
from fleetcontrol.guard.feed import Answer, View, read_feed
from fleetcontrol.guard.settings import checked_labels
from fleetcontrol.guard.testing import FakeGuard
from tests.guard.scripted_server import SCOPE, echoing, feed_body
from tests.needs import eventually

SEND, MAIL, READ_ONLY = {"kinds": ["send"]}, {"tools": ["Mail"]}, {"side_effects": True}
ACTIONS = {
    "send": ("send", {}),
    "mail": ("write", {"tool": " MAIL "}),
    "search": ("write", {"tool": "search", "effect": False}),
    "model": ("spend", {"effect": False}),
}


def refused(guard):
    def is_refused(kind, about):
        try:
            guard.check(kind, **about)
        except Paused:
            with pytest.raises(Paused), guard.action(kind, **about):
                pass
            return True
        with guard.action(kind, **about):
            return False

    return [name for name, action in ACTIONS.items() if is_refused(*action)]


def halt(feed, guard, *onlys, **options):
    feed.narrow_to(*onlys, **options)
    eventually(lambda: guard.epoch == feed.epoch)


@pytest.fixture
def fake():
    with FakeGuard() as guard:
        yield guard


@pytest.mark.parametrize(
    "typed",
    [
        "version=1.4.2,model=Small",
        " Version = 1.4.2 , MODEL='Small', ",
        "version=1.4.2\r\nmodel=Small\r\n",
        '"version=1.4.2,model=Small"',
        '{"version": "1.4.2", "model": "Small"}',
    ],
)
def test_labels_are_taken_as_people_type_them(feed, connect, monkeypatch, typed):
    monkeypatch.setenv("FLEETCONTROL_LABELS", typed)
    connect()
    assert feed.seen("workers")[0].body["labels"] == {"version": "1.4.2", "model": "Small"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("version", "must look like"),
        ("version:1", "must look like"),
        ("version=1 model=small", "commas between"),
        ("version=1;model=small", "commas between"),
        ("version=", "needs a key and a value"),
        ("a=1,A=2", "two values"),
        ({"a": "x" * 101}, "1 to 100"),
        ({"version": 1.10}, "in quotes"),
        (["a=1"], "dictionary"),
        ({f"k{n}": "v" for n in range(21)}, "21 labels"),
    ],
)
def test_labels_that_cannot_be_read_are_refused_with_the_cause(connect, given, cause):
    with pytest.raises(ValueError, match=cause):
        connect(labels=given)


def test_a_child_has_its_parents_labels_under_its_own(feed, connect):
    env = connect(labels={"version": 2, "zones": "a,b"}).child_env("child", labels={"Version": "3"})
    expected = {"version": "3", "zones": "a,b"}
    assert feed.seen("workers")[-1].body["labels"] == checked_labels(env["FLEETCONTROL_LABELS"]) == expected


@pytest.mark.parametrize(
    ("onlys", "named"),
    [
        ([SEND], ["send"]),
        ([MAIL], ["mail"]),
        ([READ_ONLY], ["send", "mail"]),
        ([{"kinds": ["write"], "side_effects": True, "labels": {"a": "b"}}], ["mail"]),
        ([SEND, {"kinds": ["spend"]}], ["send", "model"]),
    ],
)
def test_a_pause_refuses_what_it_names_and_nothing_else(feed, connect, onlys, named):
    halt(feed, guard := connect(), *onlys)
    assert (guard.state, refused(guard)) == ("run", named)
    halt(feed, guard)
    assert refused(guard) == []


@pytest.mark.parametrize(
    "only",
    [SEND | {"models": ["x"]}, {"kinds": "send"}, {"kinds": ["fly"]}, {"tools": [1]}, {"side_effects": 1}, ["kinds"]],
)
def test_a_pause_that_cannot_be_read_is_a_plain_one(feed, connect, only):
    halt(feed, guard := connect(), only)
    assert (guard.state, refused(guard)) == ("pause", list(ACTIONS))


def test_a_stop_is_never_narrowed_to_some_actions(feed, connect):
    halt(feed, guard := connect(), SEND, state="stop")
    assert guard.state == "stop"


def test_the_claim_the_refusal_and_the_stop_log_are_about_what_is_named(feed, connect, tmp_path):
    guard = connect(state_dir=tmp_path)
    with guard.action("write", "looking", tool="search"):
        with guard.action("write", "a reply", tool="mail"):
            halt(feed, guard, MAIL, SEND)
            eventually(lambda: feed.rows[0].claim == (1, False))
        eventually(lambda: feed.rows[0].claim == (1, True))
    with pytest.raises(Paused, match="Mail"):
        guard.check("write", tool="mail")
    assert feed.rows[0].acks[-1]["tools"] == ["mail", "search"]
    lines = map(json.loads, (tmp_path / "stop-log.jsonl").read_text().splitlines())
    [noted] = [line for line in lines if line["event"] == "narrow_pause"]
    assert (noted["in_flight"], noted["pauses"][1]["only"]) == (["write: a reply"], SEND)
    halt(feed, guard)
    eventually(lambda: feed.rows[0].claim == (2, False))


def test_no_more_tools_are_reported_than_the_server_takes_and_the_rest_are_still_paused(feed, connect):
    Adapter(guard := connect()).note_tools(f"{n}{'x ' * 100}" for n in range(150))
    halt(feed, guard, MAIL)
    eventually(lambda: feed.rows[0].claim == (1, True))
    assert (len(tools := feed.rows[0].acks[-1]["tools"]), max(map(len, tools))) == (100, 100)
    assert refused(guard) == ["mail"]


def test_an_action_that_waits_does_so_for_its_own_pause_alone(fake):
    @fake.action("write", tool="mail", wait=True)
    async def mail():
        return "sent"

    async def story():
        waiting = asyncio.create_task(mail())
        fake.resume()
        assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        fake.resume(tools="MAIL")
        return await asyncio.wait_for(waiting, 30)

    fake.pause(tools=["mail"])
    fake.pause(kinds=["send"])
    assert asyncio.run(story()) == "sent"


@pytest.mark.parametrize("elsewhere", [False, True], ids=["on its own thread", "in a pool"])
def test_the_documented_loop_rests_between_refusals(fake, elsewhere):
    fake.pause(kinds=["claim"])
    rounds, until = 0, time.monotonic() + 0.15
    with ThreadPoolExecutor(1) as pool:
        while time.monotonic() < until:
            assert fake.wait_until_running()
            rounds += 1
            with pytest.raises(Halted):
                pool.submit(fake.check, "claim").result() if elsewhere else fake.check("claim")
    assert rounds <= (22 if elsewhere else 2)


def test_a_task_goes_on_until_it_comes_to_what_is_named(fake):
    def work(task):
        with task.action("spend", "think", effect=False):
            pass
        with fake.action("send", "reply"):
            return "done"

    fake.pause(side_effects=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(fake.task("t").run, work)
        eventually(lambda: ("spend", "think") in fake.actions and fake.believes_stopped)
        assert ("send", "reply") not in fake.actions
        fake.resume(side_effects=True)
    assert running.result().effects == ("send: reply",)


def test_a_thread_is_named_by_every_action_around_it_and_stays_stopped_once_it_is_counted_so(fake):
    go, done = threading.Event(), threading.Event()

    def work():
        go.wait(30)
        with fake.action("delete", wait=True):
            done.set()

    with fake.action("write", tool="mail"), fake.action("send"):
        (thread := threading.Thread(target=work)).start()
    fake.pause(kinds=["delete"])
    assert fake.believes_stopped
    fake.pause(tools=["mail"])
    assert not fake.believes_stopped
    go.set()
    eventually(lambda: fake.believes_stopped)
    fake.resume(kinds=["delete"])
    assert not done.wait(0.05)
    fake.resume(tools=["mail"])
    thread.join(30)
    assert done.is_set()


@pytest.mark.parametrize("only", [SEND, MAIL, READ_ONLY])
def test_every_pause_names_the_work_of_an_adapter_that_does_not_say_what_it_is(fake, only):
    (work := (adapter := Adapter(fake)).work("claim", "job")).start()
    fake.pause(**only)
    assert not fake.believes_stopped
    work.end()
    assert (fake.believes_stopped, adapter.halt.state, adapter.admits("claim")) == (True, "pause", False)
    assert isinstance(AdapterTask(fake, "job", effect=False, wait=False).run(print).error, Paused)
    assert adapter.admits("spend", tool="", effect=False)
    assert adapter.admits("spend", tool=ANY_TOOL) == (only is SEND)


def answer(epoch, *onlys, echoed=True):
    records = [{"stop_epoch": epoch, "state": "pause", "only": only} for only in onlys]
    body = feed_body("run", epoch) | {"records": records}
    return read_feed(body, echoed=echoed, scope=SCOPE, tells_actions_apart=True)


@pytest.mark.parametrize("doubtful", [answer(6, MAIL, echoed=False), answer(4, MAIL), answer(5, MAIL)])
def test_an_untrusted_answer_adds_its_pause_and_lifts_none(doubtful):
    view = View().after(answer(5, SEND), 0).after(doubtful, 1)
    assert (view.halts("send", "", True), view.halts("write", "mail", True), view.lease_ends) == (True, True, 60)
    assert view.after(Answer("run", 5, lease_seconds=60, live=True), 2) == view
    assert not view.after(answer(7), 2).halted


@pytest.mark.parametrize("state", ["pause", "stop"])
def test_a_halt_by_label_is_lifted_at_the_same_epoch_for_a_restart_and_not_for_the_process_that_read_it(
    feed, connect, tmp_path, state
):
    halt(feed, guard := connect(state_dir=tmp_path, labels="v=1"), {"labels": {"v": "1"}}, state=state)
    feed.narrow = []
    feed.wake()
    eventually(lambda: "which was a" in guard._admission.trouble or feed.wake())
    assert guard.state == state
    guard.close()
    assert (connect(state_dir=tmp_path, labels="v=2").state, len(feed.rows)) == ("run", 1)


@pytest.mark.parametrize("plain", [False, True], ids=["of some actions", "plain, beside a stop by label"])
def test_a_pause_of_every_worker_survives_a_restart(feed, connect, tmp_path, impatient, plain):
    feed.publish("pause" if plain else "run")
    guard = connect(state_dir=tmp_path)
    halt(feed, guard, *([{"labels": {"v": "1"}}] if plain else [SEND]), state="stop" if plain else "pause")
    guard.close()
    feed.script("feed", lambda request: echoing(request, feed_body("run", feed.epoch)))
    guard = connect(heard=False, state_dir=tmp_path)
    eventually(lambda: "at epoch 2" in guard._admission.trouble)
    with pytest.raises(OutOfContact):
        guard.check("send")
    feed.script("feed", None)
    eventually(lambda: guard.state != "out_of_contact")
    with pytest.raises(Halted, match="only"):
        guard.check("send")


def test_the_pause_in_an_older_guards_folder_gives_way_only_to_the_narrow_pause_that_it_stood_for(
    feed, connect, tmp_path, impatient
):
    feed.publish("pause")
    connect(state_dir=tmp_path).close()
    stored = json.loads((tmp_path / "state.json").read_text())
    del stored["pauses"]
    (tmp_path / "state.json").write_text(json.dumps(stored))
    feed.publish("run", 1)
    guard = connect(heard=False, state_dir=tmp_path)
    eventually(lambda: "was a pause" in guard._admission.trouble)
    feed.narrow = [{"stop_epoch": 1, "state": "pause", "only": MAIL}]
    eventually(lambda: guard.state == "run" or feed.wake())
    assert (refused(guard), len(feed.rows)) == (["mail"], 1)
