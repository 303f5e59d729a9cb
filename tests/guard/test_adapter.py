import runpy
import threading

import pytest

from fleetcontrol.guard import Paused, Stopped
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.testing import FakeGuard
from tests.guard.programs import ROOT


@pytest.fixture
def guard():
    with FakeGuard() as guard:
        yield guard


@pytest.fixture
def runtime(guard):
    return runpy.run_path(ROOT / "docs/examples/custom_adapter.py")["GuardedRuntime"](guard)


@pytest.mark.parametrize("stop", ["before the wait", "during the wait"])
def test_the_example_drains_until_a_stop_has_killed_its_command_and_reports_the_effect(guard, runtime, stop):
    running = runtime.start_command(["sleep", "600"])
    guard.pause()
    assert not guard.believes_stopped
    with pytest.raises(Paused):
        runtime.start_command(["true"])
    if stop == "before the wait":
        guard.stop()
    else:
        threading.Timer(0.05, guard.stop).start()
    runtime.finish_command(*running)
    assert guard.believes_stopped
    assert [(each.task, each.state, each.effects) for each in guard.outcomes] == [
        ("sleep", "failed", ("write: sleep",))
    ]


def test_released_work_starts_again_after_a_pause_with_one_effect_but_not_after_a_stop(guard):
    (work := Adapter(guard).tool_work("mail")).start()
    guard.pause()
    work.release()
    assert guard.believes_stopped
    with pytest.raises(Paused):
        work.start()
    guard.resume()
    work.start()
    assert work.effects == ("write: mail",)

    guard.stop()
    assert not guard.believes_stopped
    work.release()
    guard.resume()
    with pytest.raises(Stopped):
        work.start()


def test_work_that_has_ended_cannot_start_again_uncounted(guard):
    (work := Adapter(guard).work("send", "mail")).start()
    work.end()
    with pytest.raises(ValueError, match="has ended"):
        work.start()


def test_the_work_of_a_read_only_tool_is_canceled_and_not_failed(guard):
    (work := Adapter(guard, read_only="search").tool_work("search")).start()
    guard.stop()
    assert work.cut_short(work.interruption).state == "canceled"


def test_a_task_that_swallows_the_refusal_of_its_work_is_not_called_complete(guard):
    def swallow(task):
        guard.stop()
        with pytest.raises(Stopped):
            Adapter(guard).tool_work("mail").start()

    assert guard.task("mailing").run(swallow).state == "canceled"
