"""Each wait is written once, as a generator of how long to sleep, and is driven by a thread or by a task."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf

from fleetcontrol.guard._errors import OutOfContact, Stopped
from fleetcontrol.guard._handoffs import parked
from fleetcontrol.guard.admission import CLOSED, Admission, Wakeup

Delays = Iterator[float | None]


def until_admitted(admission: Admission, attempt: Callable[[], bool], *, wait: bool) -> Delays:
    admission.prepare()
    earlier_stop = admission.last_stop
    while not attempt():
        wait_before_refusing = admission.wait_before_refusing()
        if (refusal := admission.refusal()) is None:
            continue
        if wait_before_refusing:
            yield wait_before_refusing
        elif wait and not admission.closed and not isinstance(refusal, Stopped):
            yield None
        else:
            raise refusal
        # A stop cancels waiting work even if a resume came before this waiter had its turn.
        if (stop := admission.last_stop) and stop is not earlier_stop:
            raise Stopped(stop.epoch, stop.reason)


def until_running(admission: Admission, timeout: float | None) -> Delays:
    admission.prepare()
    deadline = inf if timeout is None else time.monotonic() + timeout
    while admission.status().state != "run":
        if admission.closed and not admission.wait_before_refusing():
            raise OutOfContact(admission.view.epoch, CLOSED)
        if not (left := deadline - time.monotonic()) > 0:
            return
        yield min(left, admission.wait_before_refusing() or inf) if left < inf or admission.closed else None


def until_idle(admission: Admission, timeout: float) -> Delays:
    """The wait until a closed guard has nothing in flight. An open one wakes nobody when its last action ends."""
    deadline = time.monotonic() + timeout
    while not admission.idle() and (left := deadline - time.monotonic()) > 0:
        yield left


def until_tasks_end(admission: Admission, timeout: float) -> Delays:
    """The wait for the outcomes of tasks that were waiting, and so not in flight, when the guard closed."""
    deadline = time.monotonic() + timeout
    while admission.unreported.expected and (left := deadline - time.monotonic()) > 0:
        yield left


def block(admission: Admission, delays: Delays, *, timed: bool = False) -> None:
    """Sleep through a wait. A `timed` one may end during the halt, so handed-off work stays in flight through it."""
    admission.notice_fork()
    wakeup = Wakeup()
    with admission.changes.waking(wakeup.wake):
        for seconds in delays if timed else parked(admission, delays):
            wakeup.wait(admission.limit_sleep(seconds))


async def suspend(admission: Admission, delays: Delays, *, timed: bool = False) -> None:
    import asyncio  # Slow to import, and already loaded wherever this runs.

    admission.notice_fork()
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop was closed under its waiter.
            loop.call_soon_threadsafe(woken.set)

    with admission.changes.waking(wake):
        for seconds in delays if timed else parked(admission, delays):
            with suppress(TimeoutError):
                async with asyncio.timeout(admission.limit_sleep(seconds)):
                    await woken.wait()
            woken.clear()
