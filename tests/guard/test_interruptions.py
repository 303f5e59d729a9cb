"""What a guard says of work that was cut short, and of the processes that it can see."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fleetcontrol.guard import Guard, Halted, Stopped, processes
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.processes import is_gone, pod_to_hand_down, whereabouts
from tests.guard.scripted_server import JOIN_TOKEN
from tests.needs import eventually


def told(feed, *names):
    outcomes = [each for row in feed.rows for ack in row.acks for each in ack.get("outcomes", ())]
    return [tuple(each.get(name) for name in names) for each in outcomes if "effect" in each]


@pytest.fixture
def guard(connect):
    return connect()


@pytest.fixture
def stop(feed, guard):
    def stop():
        feed.publish("stop")
        eventually(lambda: guard.state == "stop")

    return stop


def test_an_action_that_a_stop_refuses_is_told_once_and_one_that_a_pause_refuses_never(feed, guard):
    for state in "pause", "stop":
        feed.publish(state)
        eventually(lambda: guard.state == state)  # noqa: B023
        for _ in range(50):
            with pytest.raises(Halted), guard.action("send", "mail"):
                pass
    guard.close()
    assert told(feed, "action", "effect", "epoch") == [("send: mail", "none", 2)]


def test_a_refused_retry_of_an_action_that_had_failed_may_have_had_its_effect(feed, guard, stop):
    for name, fails in ("timed out", True), ("then worked", True), ("then worked", False):
        with suppress(TimeoutError), guard.action("send", name):
            if fails:
                raise TimeoutError
    stop()
    for name in "timed out", "then worked":
        with pytest.raises(Stopped), guard.action("send", name):
            pass
    guard.close()
    assert told(feed, "action", "effect") == [("send: timed out", "unknown"), ("send: then worked", "none")]


@pytest.mark.parametrize(
    ("effect", "error", "listed"),
    [(True, None, ["done"]), (True, OSError, ["unknown"]), (False, OSError, ["none"]), (False, None, [])],
)
def test_an_action_that_a_stop_meets_is_told_with_the_claim(feed, guard, stop, effect, error, listed):
    with suppress(OSError), guard.action("send", "mail", effect=effect):
        stop()
        if error:
            raise error
    eventually(lambda: feed.rows[0].claim == (1, True))
    assert [each for (each,) in told(feed, "effect")] == listed


@pytest.mark.parametrize(
    ("before", "effect"), [("nothing", "none"), ("a look", "none"), ("an action", "done"), ("a check", "unknown")]
)
def test_a_task_is_told_once_with_the_action_that_it_had_come_to(feed, guard, stop, before, effect):
    def work(task):
        if before == "a check":
            guard.check("send")
        elif before != "nothing":
            with guard.action("write", "the draft", effect=before == "an action"):
                pass
        stop()
        with guard.action("send", "the reply"):
            pass

    guard.task("ticket 7").run(work)
    guard.close()
    assert told(feed, "task", "action", "effect") == [("ticket 7", "send: the reply", effect)]


def test_a_call_inside_a_task_has_that_tasks_name_and_one_that_wraps_itself_is_one_call(feed, guard, stop):
    adapter = Adapter(guard)

    def tool():
        stop()
        raise ConnectionError

    guard.task("job").run(
        lambda _: adapter.tool("pay").identify(ref="run-1").result(lambda: adapter.tool("pay").result(tool))
    )
    guard.close()
    inner, outer, task = told(feed, "within", "ref", "effect", "call")
    assert (inner, inner[:3]) == (outer, ("job", "run-1", "unknown"))
    assert task[2] == "unknown"
    assert task[3] != inner[3]


def test_an_acknowledgement_names_the_oldest_work_in_flight_and_again_as_that_changes(
    feed, connect, clock, monkeypatch
):
    monkeypatch.setattr("fleetcontrol.guard.session.RETELL_SECONDS", 0)
    guard = connect()
    works = [Adapter(guard).work("send", f"mail {number}") for number in range(25)]
    for work in works:
        work.start()
        clock.now += 1
    feed.publish("pause")
    eventually(lambda: feed.rows[0].claim == (1, False))
    named = feed.rows[0].acks[-1]["in_flight"]
    assert (len(named), named[0]) == (20, {"kind": "send", "description": "mail 0", "age": 25})
    for work in works[:-1]:
        work.end()
    eventually(lambda: [each["description"] for each in feed.rows[0].acks[-1]["in_flight"]] == ["mail 24"])
    works[-1].end()
    eventually(lambda: feed.rows[0].claim == (1, True))
    assert "in_flight" not in feed.rows[0].acks[-1]


BUSY = """
from fleetcontrol.guard.integrations.jobs import JobGuard

with {}() as guard:
    with guard.action("send", "the refund"):
        say("sending")
        sys.stdin.readline()
    time.sleep(60)
"""


@pytest.mark.parametrize("kind", ["Guard", "JobGuard"])
def test_on_sigterm_work_that_ends_within_the_drain_leaves_no_row(feed, spawn, kind):
    program = spawn(feed.url, JOIN_TOKEN, BUSY.format(kind), drain_seconds=" 50 ")
    assert program.read() == "sending"
    program.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        program.process.wait(0.3)
    assert (program.finish(), feed.rows[0].standing, told(feed)) == (-signal.SIGTERM, "signed off", [])


@pytest.mark.parametrize("kind", ["Guard", "JobGuard"])
def test_a_guard_that_must_die_with_work_in_flight_names_it_first_and_does_not_sign_off(feed, spawn, kind):
    program = spawn(feed.url, JOIN_TOKEN, BUSY.format(kind), drain_seconds=0)
    assert program.read() == "sending"
    program.process.terminate()
    assert program.process.wait(30) == -signal.SIGTERM
    last = feed.rows[0].acks[-1]
    assert (feed.rows[0].standing, last["dying"], last["in_flight"][0]["description"]) == ("on", True, "the refund")
    assert told(feed, "action", "effect") == [("send: the refund", "unknown")]


def test_on_sigterm_a_task_that_was_sitting_out_a_pause_is_named_and_its_row_leaves(feed, spawn):
    source = """
    def work(task):
        with task.action("write", "the draft"):
            say("drafted")
            sys.stdin.readline()
        with task.action("send", "the reply"):
            say("sent")

    Guard().task("ticket 7").run(work)
    """
    program = spawn(feed.url, JOIN_TOKEN, source)
    assert program.read() == "drafted"
    feed.publish("pause")
    eventually(lambda: feed.rows[0].claim == (1, False))
    program.process.stdin.write(b"\n")
    eventually(lambda: feed.rows[0].claim == (1, True))
    program.process.terminate()
    program.process.wait(30)
    assert (feed.rows[0].standing, told(feed, "task", "effect")) == ("signed off", [("ticket 7", "done")])


@pytest.mark.parametrize("typed", ["soon", "-1", "inf", "nan"])
def test_a_drain_that_is_no_time_is_refused(monkeypatch, typed):
    monkeypatch.setenv("FLEETCONTROL_DRAIN_SECONDS", typed)
    with pytest.raises(ValueError, match="FLEETCONTROL_DRAIN_SECONDS must be a number"):
        Guard("http://127.0.0.1:9", JOIN_TOKEN)


NAMING = (
    "from fleetcontrol.guard.processes import *; print(whereabouts(checkable=True)['process'], flush=True); input()"
)


@pytest.fixture
def other():
    with subprocess.Popen([sys.executable, "-c", NAMING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.name = process.stdout.readline().decode().strip()
        yield process
        process.kill()


def test_a_process_is_gone_once_it_has_ended_and_not_while_it_is_frozen(other):
    other.send_signal(signal.SIGSTOP)
    assert not is_gone(other.name)
    other.kill()
    eventually(lambda: psutil.Process(other.pid).status() == psutil.STATUS_ZOMBIE)
    assert is_gone(other.name)
    other.wait()
    assert is_gone(other.name)


def test_a_process_id_alone_names_no_process():
    host, pid, started = whereabouts(checkable=True)["process"].split(":")
    assert (is_gone(f"{host}:{pid}:{started}"), is_gone(f"{host}:{pid}:{int(started) - 1}")) == (False, True)


@pytest.mark.parametrize("differs", ["boot_id", "ns/pid", "/proc/self"])
def test_another_boot_or_another_containers_process_table_is_no_witness(other, monkeypatch, differs):
    other.kill()
    other.wait()
    for method in "read_text", "readlink":

        def read(path, real=getattr(Path, method)):  # noqa: B008
            return type(found := real(path))("another") if str(path).endswith(differs) else real(path) or found

        monkeypatch.setattr(Path, method, read)
    assert not is_gone(other.name)


@pytest.mark.parametrize("name", ["", "f" * 32, "{}:0:1", "{}:-1:1", "{}:99999999999999:1", "{}:x:y"])
def test_a_name_that_is_not_of_this_host_is_never_gone(name):
    assert not is_gone(name.format(processes._host()))


def test_a_child_that_is_started_elsewhere_does_not_take_its_parents_pod_for_its_own(monkeypatch):
    monkeypatch.setenv("FLEETCONTROL_POD_UID", "Pod-1")
    monkeypatch.setenv("FLEETCONTROL_PARENT_POD", pod_to_hand_down(dict(os.environ))["FLEETCONTROL_PARENT_POD"])
    assert whereabouts(checkable=True)["pod_uid"] == "pod-1"
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    assert "pod_uid" not in whereabouts(checkable=True)
    monkeypatch.setenv("FLEETCONTROL_POD_UID", "its-own")
    assert whereabouts(checkable=True)["pod_uid"] == "its-own"


def test_a_guard_with_no_children_asks_after_none_and_an_older_server_is_asked_once(feed, connect):
    connect().close()
    assert not feed.seen("processes")
    guard = connect()
    guard.child_env("child")
    eventually(lambda: feed.seen("processes"))
    eventually(lambda: not any("children" in thread.name for thread in threading.enumerate()))
    guard.close()
    assert len(feed.seen("processes")) == 1


@pytest.mark.parametrize("made", ["before it serves", "once it serves"])
def test_under_uvicorn_which_ends_by_raising_sigterm_again_no_row_is_left(feed, spawn, made):
    source = f"""
    import uvicorn

    async def app(scope, receive, send):
        await receive()
        say(attempt(guard or Guard()))
        await send({{"type": "lifespan.startup.complete"}})
        await receive()
        await send({{"type": "lifespan.shutdown.complete"}})

    guard = {made == "before it serves"} and Guard()
    uvicorn.run(app, port=0, interface="asgi3")
    """
    program = spawn(feed.url, JOIN_TOKEN, source)
    assert program.read() == "acted"
    time.sleep(0.2)  # Until it has started.
    program.process.terminate()
    assert (program.process.wait(30), feed.rows[0].standing) == (-signal.SIGTERM, "signed off")
