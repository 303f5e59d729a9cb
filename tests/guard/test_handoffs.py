import asyncio
import logging.handlers
import multiprocessing.pool
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial

import pytest
from anyio.to_thread import run_sync

from fleetcontrol.guard import Stopped
from fleetcontrol.guard.testing import FakeGuard
from tests.needs import eventually

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture
def guard():
    with FakeGuard() as guard:
        yield guard


@pytest.fixture
def released():
    yield (released := threading.Event())
    released.set()


async def in_a_thread(work, **options):
    threading.Thread(target=work, **options).start()
    await asyncio.sleep(600)


async def left_to_a_task(work):
    left_to_a_task.kept = asyncio.create_task(asyncio.to_thread(work))


WAYS = {
    "to_thread": asyncio.to_thread,
    "run_in_executor": lambda work: asyncio.get_running_loop().run_in_executor(None, work),
    "submit": lambda work: asyncio.wrap_future(ThreadPoolExecutor().submit(work)),
    "anyio": run_sync,
    "anyio, abandoned": partial(run_sync, abandon_on_cancel=True),
    "thread": in_a_thread,
    "daemon": partial(in_a_thread, daemon=True),
    "handed on": lambda work: asyncio.to_thread(lambda: threading.Timer(0, work).start()),
    "left to a task": left_to_a_task,
}


@pytest.mark.parametrize("way", WAYS)
def test_work_handed_to_a_thread_is_in_flight_until_it_ends(guard, released, way):
    began = threading.Event()

    async def act():
        async with guard.action("send"):
            await WAYS[way](lambda: (began.set(), released.wait(30)))

    async def main():
        guard.on_stop((task := asyncio.create_task(act())).cancel)
        await asyncio.to_thread(began.wait, 30)
        guard.stop()
        with suppress(asyncio.CancelledError):
            await task
        claimed_early = guard.believes_stopped
        released.set()
        return claimed_early

    assert not asyncio.run(main())
    eventually(lambda: guard.believes_stopped)


def test_a_job_is_in_flight_while_it_is_queued_and_an_idle_pool_is_not(guard, released):
    with ThreadPoolExecutor(1) as pool:
        with guard.action("send"):
            pool.submit(int).result()
        pool.submit(released.wait, 30)
        with guard.action("send"):
            queued = pool.submit(int)
        guard.stop()
        assert not guard.believes_stopped
        queued.cancel()
        assert guard.believes_stopped
        released.set()


@pytest.mark.parametrize(
    ("make", "hand_over"),
    [
        (partial(ProcessPoolExecutor, 1, SPAWN), lambda pool, path: pool.submit(path.read_text)),
        (partial(SPAWN.Pool, 1), lambda pool, path: pool.apply_async(path.read_text)),
        (partial(multiprocessing.pool.ThreadPool, 1), lambda pool, path: pool.imap(type(path).read_text, [path])),
    ],
    ids=["executor", "pool", "imap"],
)
def test_a_job_in_a_pool_of_processes_is_in_flight_until_it_ends(guard, tmp_path, make, hand_over):
    os.mkfifo(path := tmp_path / "pipe")
    with guard.action("send"):
        hand_over(pool := make(), path)
    with pool:
        guard.stop()
        with path.open("w"):
            assert not guard.believes_stopped
        eventually(lambda: guard.believes_stopped)


def test_a_terminated_pool_is_in_flight_only_while_a_job_still_runs(guard, released):
    began = threading.Event()
    with guard.action("send"), multiprocessing.pool.ThreadPool(1) as pool:
        pool.map_async(lambda _: (began.set(), released.wait(30)), range(3))
        began.wait(30)
    guard.stop()
    assert not guard.believes_stopped
    released.set()
    eventually(lambda: guard.believes_stopped)


def test_a_librarys_background_thread_is_not_in_flight(guard):
    with guard.action("send"):
        (listener := logging.handlers.QueueListener(queue.Queue())).start()
    guard.stop()
    assert guard.believes_stopped
    listener.stop()


def test_a_thread_that_sits_out_a_halt_is_not_in_flight_meanwhile(guard, released):
    paused, resumed = threading.Event(), threading.Event()
    with guard.action("delegate"):
        steps = [paused.wait, guard.wait_until_running, resumed.set, released.wait]
        threading.Thread(target=lambda: [step() for step in steps]).start()
    guard.pause()
    assert not guard.believes_stopped
    paused.set()
    eventually(lambda: guard.believes_stopped)
    guard.resume()
    resumed.wait(30)
    guard.pause()
    assert not guard.believes_stopped


def test_an_action_that_ended_in_another_context_counts_no_later_work(guard, released):
    (action := guard.action("send")).__enter__()
    Context().run(action.__exit__, None, None, None)
    threading.Thread(target=released.wait).start()
    guard.stop()
    assert guard.believes_stopped


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        ("backend.run_sync_in_worker_thread = backend.AsyncIOBackend.run_sync_in_worker_thread", ""),
        ("", "cannot follow"),
    ],
    ids=["laid out as version 3", "unknown"],
)
def test_another_version_of_anyio_neither_fails_an_action_nor_keeps_it_in_flight(backend, said):
    program = f"""
import anyio._backends._asyncio as backend, anyio.abc
from fleetcontrol.guard import Stopped
from fleetcontrol.guard.testing import FakeGuard
anyio.abc.AsyncBackend = None
{backend}
with (guard := FakeGuard()).action("send"):
    guard.stop()
assert guard.believes_stopped
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert said in ended.stderr if said else not ended.stderr


@pytest.mark.parametrize("before", ["", "anyio.run(anyio.sleep, 0)"], ids=["after", "before"])
def test_anyios_threads_are_followed_whether_it_is_first_used_before_or_after_the_guard(before):
    program = f"""
import anyio, asyncio, threading
from anyio.to_thread import run_sync
from fleetcontrol.guard.testing import FakeGuard
{before}
async def main():
    guard, released = FakeGuard(), threading.Event()
    async with guard.action("send"):
        with anyio.CancelScope() as scope:
            cancel = lambda call=asyncio.get_running_loop().call_soon_threadsafe: call(scope.cancel)
            await run_sync(lambda: (cancel(), released.wait(30)), abandon_on_cancel=True)
    guard.stop()
    print(guard.believes_stopped)
    released.set()
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("hand_over", [asyncio.to_thread, run_sync])
def test_a_guard_made_in_a_pool_does_not_count_idle_pools(hand_over):
    async def main():
        guard, both = await hand_over(FakeGuard), threading.Barrier(2)
        async with guard.action("send"):
            await asyncio.gather(hand_over(both.wait, 30), hand_over(both.wait, 30))
        guard.stop()
        eventually(lambda: guard.believes_stopped)

    asyncio.run(main())


def test_a_jobs_callback_is_in_flight_until_it_ends(guard, released):
    added, called = threading.Event(), threading.Event()
    with guard.action("send"):
        job = ThreadPoolExecutor().submit(added.wait, 30)
    job.add_done_callback(lambda _: (called.set(), released.wait(30)))
    added.set()
    called.wait(30)
    guard.stop()
    assert not guard.believes_stopped
    released.set()
    eventually(lambda: guard.believes_stopped)


def test_a_thread_whose_wait_has_a_timeout_stays_in_flight(guard, released):
    paused, carried_on = threading.Event(), threading.Event()
    with guard.action("send"):
        steps = [paused.wait, partial(guard.wait_until_running, 0.05), carried_on.set, released.wait]
        threading.Thread(target=lambda: [step() for step in steps]).start()
    guard.pause()
    paused.set()
    while not carried_on.wait(0.005):
        assert not guard.believes_stopped
    assert not guard.believes_stopped


def test_a_thread_whose_wait_is_refused_is_in_flight_again(guard, released):
    paused, refused = threading.Event(), threading.Event()

    def work():
        paused.wait(30)
        with suppress(Stopped), guard.action("send", wait=True):
            return
        refused.set()
        released.wait(30)

    with guard.action("delegate"):
        threading.Thread(target=work).start()
    guard.pause()
    paused.set()
    eventually(lambda: guard.believes_stopped)
    guard.stop()
    refused.wait(30)
    assert not guard.believes_stopped


def test_a_process_is_in_flight_until_it_ends(guard, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with guard.action("send"):
        (process := SPAWN.Process(target=path.read_text, daemon=True)).start()
    guard.stop()
    with path.open("w"):
        assert not guard.believes_stopped
    process.join()
    process.close()
    eventually(lambda: guard.believes_stopped)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("hand_over", [asyncio.shield, asyncio.create_task])
def test_an_asyncio_task_is_in_flight_until_it_ends(guard, loop, hand_over):
    async def main():
        async with guard.action("send"):
            task = hand_over((released := asyncio.Event()).wait())
        guard.stop()
        assert not guard.believes_stopped
        released.set()
        await task
        assert guard.believes_stopped

    pytest.importorskip(loop).run(main())


def test_an_asyncio_task_that_sits_out_a_halt_is_not_in_flight_meanwhile(guard):
    async def main():
        async with guard.action("send"):
            task = asyncio.create_task(guard.wait_until_running_async())
        guard.pause()
        await asyncio.sleep(0)
        assert guard.believes_stopped
        task.cancel()
        await asyncio.wait([task])
        assert guard.believes_stopped

    asyncio.run(main())


def test_a_librarys_background_task_and_one_in_an_empty_context_are_not_in_flight(guard):
    library = {"__name__": "library", "__file__": "site-packages/library.py", "asyncio": asyncio}
    exec("def connect(): return asyncio.create_task(asyncio.sleep(600))", library)

    async def main():
        async with guard.action("send"):
            tasks = [library["connect"](), asyncio.create_task(asyncio.sleep(600), context=Context())]
        guard.stop()
        await asyncio.sleep(0)
        assert guard.believes_stopped
        assert not any(task.done() for task in tasks)

    asyncio.run(main())
