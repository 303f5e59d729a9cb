"""Each wait is written once, as a generator of how long to sleep, and is driven by a thread or by a task."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from math import inf

from fleetcontrol.guard._errors import Halted, OutOfContact, Stopped
from fleetcontrol.guard._handoffs import UNTIL_ALLOWED, own_handoff, parked
from fleetcontrol.guard.admission import CLOSED, Admission, Label, Wakeup

Delays = Iterator[float | None]

REST_SECONDS = 0.2
# Refusals in threads or tasks that never rest, after which any caller of `wait_until_running` does.
MOST_REFUSALS = 20
_REFUSED: ContextVar[bool] = ContextVar("fleetcontrol_refused", default=False)


def until_admitted(admission: Admission, label: Label, attempt: Callable[[], bool], *, wait: bool) -> Delays:
    admission.prepare()
    earlier_stop, handoff = admission.last_stop, own_handoff(admission)
    while (held := handoff.refusal(admission) if handoff else None) or not attempt():
        wait_before_refusing = admission.wait_before_refusing()
        if (refusal := admission.refusal(label) or held) is None:
            continue
        if wait_before_refusing:
            yield wait_before_refusing
        elif wait and not admission.closed and not isinstance(refusal, Stopped):
            yield UNTIL_ALLOWED
        else:
            raise noted(admission, refusal)
        # A stop cancels waiting work even if a resume came before this waiter had its turn.
        if (stop := admission.last_stop) and stop is not earlier_stop:
            raise Stopped(stop.epoch, stop.reason)


def noted(admission: Admission, refusal: Halted) -> Halted:
    """Note a refusal that `until_running` would not wait out, so that a loop around the two does not spin."""
    if admission.view.pauses:
        admission.narrow_refusals += 1
        _REFUSED.set(True)
    return refusal


def until_running(admission: Admission, timeout: float | None) -> Delays:
    admission.prepare()
    deadline = inf if timeout is None else time.monotonic() + timeout
    if _REFUSED.get() or admission.narrow_refusals > MOST_REFUSALS:
        _REFUSED.set(False)
        admission.narrow_refusals = 0
        # Not until the resume: the loop's next action may be one that no pause names.
        view, rested = admission.view, min(time.monotonic() + REST_SECONDS, deadline)
        while view.pauses and admission.view.epoch == view.epoch and (left := rested - time.monotonic()) > 0:
            yield left
    handoff = own_handoff(admission) if timeout is None and admission.view.halted else None
    while admission.status().state != "run" or (handoff and handoff.refusal(admission)):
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
