import asyncio
import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetcontrol.guard import Halted, OutOfContact, Paused, Stopped
from fleetcontrol.guard.testing import FakeGuard
from tests.needs import eventually


@pytest.fixture
def guard():
    with FakeGuard() as guard:
        yield guard


def waiters(guard):
    return len(guard._admission.changes._wakers)


def test_a_refusal_carries_the_epoch_and_reason_through_pickling(guard):
    guard.pause("provider incident")
    with pytest.raises(Paused) as caught:
        guard.check("send")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.epoch, copy.reason) == (Paused, 1, "provider incident")
    assert str(copy) == "Paused at epoch 1: provider incident"


def test_kinds_are_read_as_typed_and_an_unknown_one_is_named(guard):
    guard.check(" Send ")
    with guard.action("WRITE\n", "a file"):
        pass
    assert guard.actions == [("write", "a file")]
    for call in (guard.check, guard.action):
        with pytest.raises(ValueError, match=r"'sned' is not a kind of action\. Use one of: claim, "):
            call("sned")


def test_work_in_flight_finishes_and_only_then_is_the_worker_stopped(guard):
    action = guard.action("send")
    with action:
        with action:
            guard.pause()
        assert not guard.believes_stopped
        with pytest.raises(Paused), action:
            pass
    assert guard.believes_stopped


def test_an_action_that_raises_is_no_longer_in_flight(guard):
    with pytest.raises(KeyError), guard.action("send"):
        raise KeyError
    guard.stop()
    assert guard.believes_stopped


def test_a_decorated_function_is_admitted_at_each_call_from_any_thread(guard):
    @guard.action("spend")
    def double(number):
        return number * 2

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(double, range(1000))) == 999_000
    guard.pause()
    with pytest.raises(Paused):
        double(1)
    assert guard.actions == [("spend", "double")] * 1000
    assert guard.believes_stopped


@pytest.mark.parametrize("shape", ["async function", "async object", "plain wrapper"])
def test_decorated_async_work_is_in_flight_while_it_runs(guard, shape):
    async def send():
        await asyncio.sleep(0)
        guard.pause()
        return guard.believes_stopped

    class Sender:
        async def __call__(self):
            return await send()

    work = guard.action("send")(
        {"async function": send, "async object": Sender(), "plain wrapper": lambda: send()}[shape]
    )
    made_before_the_pause = work()
    assert asyncio.run(work()) is False
    assert guard.believes_stopped
    with pytest.raises(Paused):
        asyncio.run(made_before_the_pause)


def test_generators_are_refused(guard):
    def numbers():
        yield 1

    async def async_numbers():
        yield 1

    for function in (numbers, async_numbers, contextlib.contextmanager(numbers)):
        with pytest.raises(TypeError, match="cannot decorate a generator"):
            guard.action("send")(function)
    with pytest.raises(TypeError, match="cannot decorate a generator"):
        guard.action("send")(lambda: numbers())()


@pytest.mark.parametrize("halt", [FakeGuard.pause, FakeGuard.lose_contact])
def test_a_waiting_action_sits_out_a_pause_or_lost_contact_without_being_in_flight(guard, halt):
    halt(guard)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(guard.action("send", wait=True)(lambda: "sent"))
        eventually(lambda: waiters(guard))
        assert guard.actions == []
        assert guard._admission.idle()
        guard.resume()
        assert sent.result(30) == "sent"


@pytest.mark.parametrize(("end", "refusal"), [(FakeGuard.stop, Stopped), (FakeGuard.close, OutOfContact)])
def test_a_stop_or_closing_ends_the_wait_of_an_action(guard, end, refusal):
    guard.lose_contact()
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(guard.action("send", wait=True)(lambda: "sent"))
        eventually(lambda: waiters(guard))
        end(guard)
        assert type(sent.exception(30)) is refusal


def test_a_waiting_action_is_cancelled_by_a_stop_that_was_resumed_before_its_turn(guard):
    async def main():
        guard.pause()
        waiter = asyncio.create_task(guard.action("send", wait=True)(asyncio.sleep)(0))
        await asyncio.sleep(0)
        guard.stop()
        guard.resume()
        await waiter

    with pytest.raises(Stopped, match="epoch 2"):
        asyncio.run(main())


def test_async_waiters_take_no_threads_and_can_be_cancelled(guard):
    async def main():
        guard.pause()
        threads = threading.active_count()
        tasks = [asyncio.create_task(guard.action("send", wait=True)(asyncio.sleep)(0)) for _ in range(300)]
        tasks.append(asyncio.create_task(guard.wait_until_running_async()))
        await asyncio.sleep(0)
        assert (waiters(guard), threading.active_count() <= threads) == (301, True)
        tasks[0].cancel()
        threading.Thread(target=guard.resume).start()
        await asyncio.wait(tasks)
        assert tasks[-1].result() is True

    asyncio.run(main())
    assert (len(guard.actions), waiters(guard)) == (299, 0)


def test_waiting_until_running_sits_out_a_stop_until_its_timeout(guard):
    assert guard.wait_until_running(timeout=0)
    guard.stop()
    assert not guard.wait_until_running(timeout=0.01)
    assert not asyncio.run(guard.wait_until_running_async(timeout=0.01))


def test_a_closed_guard_admits_nothing_and_is_not_waited_for(guard):
    guard.close()
    guard.resume()
    for call in (lambda: guard.check("send"), guard.wait_until_running):
        with pytest.raises(Halted, match="closed"):
            call()


def test_on_stop_runs_once_for_each_stop_whatever_other_callbacks_do(guard):
    calls, stuck = [], threading.Event()
    guard.on_stop(stuck.wait)
    guard.on_stop(lambda: 1 / 0)
    guard.on_stop(lambda: calls.append("early"))
    guard.pause()
    guard.stop()
    guard.stop()
    guard.on_stop(lambda: calls.append("late"))
    guard.resume()
    guard.stop()
    stuck.set()
    eventually(lambda: all(thread.name != "on_stop" for thread in threading.enumerate()))
    assert sorted(calls) == ["early", "early", "late", "late"]


def test_on_stop_runs_on_the_loop_that_registered_it(guard):
    async def main():
        task, loops = asyncio.create_task(asyncio.sleep(60)), asyncio.Queue()
        guard.on_stop(task.cancel)

        @guard.on_stop
        async def note_loop():
            await loops.put(asyncio.get_running_loop())

        threading.Thread(target=guard.stop).start()
        assert await loops.get() is asyncio.get_running_loop()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main(), debug=True)


def test_an_async_on_stop_registered_outside_a_loop_gets_one(guard):
    called = threading.Event()

    @guard.on_stop
    async def cancel():
        called.set()

    guard.stop()
    assert called.wait(30)


def test_one_fake_guard_changes_no_other_and_keeps_its_halt_through_lost_contact(guard):
    guard.pause()
    guard.lose_contact()
    guard.regain_contact()
    assert (guard.state, guard.epoch, FakeGuard().state) == ("pause", 1, "run")


def test_a_guard_cannot_be_pickled_into_another_process(guard):
    with pytest.raises(TypeError, match="child_env"):
        pickle.dumps(guard)
