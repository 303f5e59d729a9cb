import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from fleetcontrol.guard import Canceled, Halted, Outcome, Stopped
from fleetcontrol.guard.testing import FakeGuard
from tests.needs import eventually


@pytest.fixture
def guard():
    with FakeGuard() as guard:
        yield guard


@pytest.fixture
def pool(guard):
    with ThreadPoolExecutor() as pool:
        yield pool
        guard.close()


@pytest.fixture(params=["stop", "cancel"])
def interrupt(request, guard):
    return lambda task: guard.stop("enough") if request.param == "stop" else task.cancel("enough")


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("effect", "kept", "finishes", "expected"),
    [
        (True, {"partial": "half"}, True, ("completed", ("send: mail",), "whole", False)),
        (True, None, False, ("failed", ("send: mail",), None, False)),
        (True, {"partial": "half", "ask": "Keep it?"}, False, ("failed", ("send: mail",), "half", True)),
        (False, {"partial": "half"}, False, ("completed", (), "half", True)),
        (False, {"partial": 0}, False, ("completed", (), 0, True)),
        (False, None, False, ("canceled", (), None, False)),
        (False, {"partial": "half", "ask": "Keep it?"}, False, ("input_required", (), "half", True)),
    ],
)
def test_each_row_of_the_table(guard, interrupt, asynchronous, effect, kept, finishes, expected):
    def work(task):
        with task.action("send", "mail", effect=effect):
            if kept:
                task.keep(**kept)
        interrupt(task)
        if not finishes:
            guard.check("transition")
        return "whole"

    async def work_async(task):
        return work(task)

    task = guard.task("job")
    outcome = asyncio.run(task.run_async(work_async)) if asynchronous else task.run(work)
    assert (outcome.state, outcome.effects, outcome.result, outcome.partial) == expected
    assert ("enough" in outcome.reason) != finishes
    assert guard.outcomes == [outcome]


@pytest.mark.parametrize(("keep", "state", "result"), [(True, "completed", "half"), (False, "canceled", None)])
def test_the_clients_answer_settles_a_task_for_good(guard, keep, state, result):
    task = guard.task("job")
    with pytest.raises(ValueError, match="has asked nothing"):
        task.answer(keep=keep)
    task.run(lambda task: (task.keep("half", ask="Keep it?"), task.cancel(), guard.check("write")))
    with pytest.raises(Canceled), task.action("write"):
        pass
    outcome = task.answer(keep=keep)
    task.cancel()
    assert (outcome.state, outcome.result) == (state, result)
    assert task.answer(keep=not keep) is task.run(print) is task.outcome is outcome
    assert [each.state for each in guard.outcomes] == ["input_required", state]


def test_duplicates_are_merged_before_work_starts(guard, pool):
    runs = []
    guard.pause()
    outcomes = [pool.submit(guard.task(name).run, runs.append) for name in ("job", " job\n", "job")]
    guard.resume()
    assert {each.result(30) for each in outcomes} == {Outcome("job", "completed")}
    assert len(runs) == len(guard.outcomes) == 1


def test_a_pause_holds_a_task_at_its_next_boundary_where_it_is_not_in_flight(guard, pool):
    done, computing = [], threading.Event()

    def work(task):
        guard.pause()
        computing.wait(30)
        with guard.action("write", "row"):
            done.append("row")

    ending = pool.submit(guard.task("job").run, work)
    eventually(lambda: guard.state == "pause")
    assert not guard.believes_stopped
    computing.set()
    eventually(lambda: guard.believes_stopped)
    assert (done, guard.task("job").outcome) == ([], None)
    guard.resume()
    assert ending.result(30) == Outcome("job", "completed", effects=("write: row",))


def test_a_stop_that_was_resumed_still_ends_the_task(guard):
    outcome = guard.task("job").run(lambda task: (guard.stop(), guard.resume(), guard.check("write")))
    assert (outcome.state, type(outcome.error)) == ("canceled", Stopped)


def test_a_stopped_task_runs_when_it_is_tried_again_after_the_resume(guard):
    stopped = guard.task("ticket").run(lambda task: (guard.stop(), guard.check("write")))
    assert guard.task("ticket").run(lambda task: "too soon") is stopped
    guard.resume()
    assert guard.task("ticket").outcome is stopped
    assert guard.task("ticket").run(lambda task: "done") == Outcome("ticket", "completed", result="done")
    assert guard.task("ticket").run(lambda task: "twice").result == "done"


def test_a_stopped_task_that_had_effects_says_that_it_does_not_repeat_them(guard, caplog):
    stopped = guard.task("ticket").run(lambda task: (guard.action("send")(guard.stop)(), guard.check("write")))
    guard.resume()
    assert (guard.task("ticket").run(lambda task: "twice"), stopped.state) == (stopped, "failed")
    assert "does not run again" in caplog.text


def test_a_task_that_never_started_is_canceled(guard):
    runs = []
    guard.task("early").cancel()
    guard.stop()
    assert [guard.task(name).run(runs.append).state for name in ("early", "late")] == ["canceled", "canceled"]
    assert runs == []


def test_work_that_swallows_a_refusal_is_not_called_complete(guard):
    def work(task):
        for _ in range(3):
            with suppress(Halted), guard.action("send", "mail"):
                guard.stop()
        return "all sent"

    outcome = guard.task("job").run(work)
    assert (outcome.state, outcome.effects, outcome.partial) == ("failed", ("send: mail",), True)


def test_an_error_fails_the_task_and_the_list_of_effects_is_bounded(guard, caplog):
    def work(task):
        for number in [0, *range(150)]:
            with guard.action("write", number):
                pass
        raise KeyError("row")

    outcome = guard.task("job").run(work)
    assert (outcome.state, outcome.reason) == ("failed", "KeyError: 'row'")
    assert (outcome.effects[0], outcome.effects[100:]) == ("write: 0 (2 times)", ("other effects (50 times)",))
    assert "Traceback" in caplog.text


def test_async_work_given_to_run_is_an_error_and_not_a_result(guard):
    assert "run_async" in guard.task("job").run(lambda task: asyncio.sleep(0)).reason


def test_an_inner_tasks_effects_and_the_outer_tasks_cancel_reach_each_other(guard):
    async def inner(task):
        async with guard.action("send", "mail"):
            guard.task("outer").cancel()
            await asyncio.sleep(600)

    asyncio.run(guard.task("outer").run_async(lambda task: guard.task("inner").run_async(inner)))
    ended = [(outcome.task, outcome.state, outcome.effects) for outcome in guard.outcomes]
    assert ended == [("inner", "failed", ("send: mail",)), ("outer", "failed", ("send: mail",))]


def test_long_async_work_is_cancelled_and_its_caller_is_not(guard, interrupt):
    async def main():
        asyncio.get_running_loop().call_later(0.01, interrupt, task := guard.task("job"))
        outcome = await task.run_async(lambda task: asyncio.sleep(600))
        return outcome.state, asyncio.current_task().cancelling()

    assert asyncio.run(main()) == ("canceled", 0)


def test_the_timer_makes_a_guard_with_no_thread_look(guard, monkeypatch):
    monkeypatch.setattr("fleetcontrol.guard._tasks.TIMER_SECONDS", 0.01)

    async def work(task):
        await asyncio.sleep(0.05)
        guard._admission.prepare = guard.stop
        await asyncio.sleep(600)

    assert asyncio.run(guard.task("job").run_async(work)).state == "canceled"


def test_the_callers_own_timeout_passes_through_and_leaves_an_outcome(guard):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(guard.task("job").run_async(lambda task: asyncio.sleep(600)), 0.01))
    assert guard.task("job").outcome.state == "canceled"


@pytest.mark.parametrize(
    "in_a_thread",
    [
        asyncio.to_thread,
        anyio.to_thread.run_sync,
        lambda call: asyncio.get_running_loop().run_in_executor(None, call),
        lambda call: asyncio.gather(asyncio.to_thread(call), asyncio.sleep(600)),
    ],
)
def test_a_thread_that_outlives_its_cancelled_task_stays_in_flight(guard, in_a_thread):
    released, unrelated = threading.Event(), threading.Event()

    async def work(task):
        async with guard.action("write", "file"):
            await in_a_thread(lambda: (guard.stop(), released.wait(30)))

    async def main():
        other = asyncio.create_task(asyncio.to_thread(unrelated.wait, 60))
        outcome = await guard.task("job").run_async(work)
        await asyncio.sleep(0.1)
        assert (outcome.state, guard.believes_stopped) == ("failed", False)
        released.set()
        eventually(lambda: guard.believes_stopped)
        unrelated.set()
        await other

    asyncio.run(main())


def test_only_the_latest_tasks_are_remembered(guard):
    held = guard.task("held")
    for number in range(1100):
        guard.task(number).run(lambda task: None)
    assert guard.task("held") is held
    assert (guard.task(0).outcome, guard.task(1099).outcome.state) == (None, "completed")
