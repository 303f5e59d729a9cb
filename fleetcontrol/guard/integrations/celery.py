"""Celery workers that stop consuming in a halt, and put back what they had fetched."""

import logging
from collections.abc import Callable
from typing import Any

from celery import Celery, Task, bootsteps, signals
from celery.exceptions import Ignore
from kombu.entity import Queue
from kombu.exceptions import OperationalError

from fleetcontrol.guard import Guard, Halted, OutOfContact
from fleetcontrol.guard.adapter import Adapter

__all__ = ["GuardedWorkers"]

_LOOK_EVERY_SECONDS = 0.1
_SLOW_DOWN_SECONDS = 1.0

_log = logging.getLogger("fleetcontrol.guard")


class GuardedWorkers:
    """Guards every task in the workers of `app`. A process that only sends tasks makes no guard.

    `make_guard` is called as a worker starts.
    """

    def __init__(self, app: Celery, make_guard: Callable[[], Guard] = Guard) -> None:
        self._make_guard = make_guard
        self._guard: Guard | None = None
        # Steps, because Celery swallows what a signal's receiver raises, and would start unguarded.
        app.steps["worker"].add(type("GuardWorker", (_WorkerStep,), {"guard_worker": self._start}))
        app.steps["consumer"].add(type("GuardConsumer", (_ConsumerStep,), {"workers": self}))

    @property
    def guard(self) -> Guard:
        """For the boundaries inside a task."""
        if self._guard is None:
            raise RuntimeError("Only a Celery worker has this guard. Elsewhere, make a Guard of your own.")
        return self._guard

    def _start(self, worker: Any) -> None:
        if getattr(worker, "pool_start_method", "fork") != "fork":
            raise ValueError("fleetcontrol needs worker_pool_start_method = 'fork'. Spawned processes have no guard.")
        self._guard = self._make_guard()
        worker.prefetch_multiplier = 1
        for task in worker.app.tasks.values():
            _gate(task, Adapter(self._guard))
        # The processes of the pool skip `atexit`.
        signals.worker_process_shutdown.connect(self._sign_off, weak=False)

    def _sign_off(self, **_: object) -> None:
        self.guard.close()


class _WorkerStep(bootsteps.Step):  # type: ignore[misc]
    guard_worker: Callable[[Any], None]

    def __init__(self, worker: Any, **_: object) -> None:
        self.guard_worker(worker)


class _ConsumerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Consumes only while no halt is in force, however narrow, so that a task which is put back stays in its queue."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    workers: GuardedWorkers
    _timer: Any = None
    _suspended = False

    def start(self, consumer: Any) -> None:
        # Through call_soon, since with some pools the timer has a thread of its own.
        self._timer = consumer.timer.call_repeatedly(_LOOK_EVERY_SECONDS, consumer.call_soon, (self._set, consumer))

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._suspended = None, False

    shutdown = stop

    def _set(self, consumer: Any) -> None:
        if self._timer is None or consumer.task_consumer is None:
            return
        if suspended := self.workers.guard.state != "run" or Adapter(self.workers.guard).halt is not None:
            consumer.task_consumer.cancel()  # Each time, because `add_consumer` opens it again.
        elif self._suspended:
            consumer.task_consumer.consume()
        self._suspended = suspended


def _gate(task: Task, adapter: Adapter) -> None:
    before_start, call = task.before_start, task.__call__

    def gated_before_start(self: Task, *args: Any, **kwargs: Any) -> None:
        # That this completed says nothing of the task, which may yet be put back.
        _admitted(self, adapter, lambda: before_start(*args, **kwargs), report=False)

    def gated_call(self: Task, /, *args: Any, **kwargs: Any) -> Any:
        return _admitted(self, adapter, lambda: call(*args, **kwargs), report=True)

    # A class of its own, because Celery looks for these on the class, and tasks may share one.
    methods = {"before_start": gated_before_start, "__call__": gated_call, "__module__": type(task).__module__}
    task.__class__ = type(type(task).__name__, (type(task),), methods)


def _admitted(task: Task, adapter: Adapter, work: Callable[[], Any], *, report: bool) -> Any:
    request = task.request
    # Called from within another task, it is part of that one, which has begun and must not be put back.
    if request.called_directly or request.is_eager or getattr(request, "fleetcontrol_admitted", False):
        return work()
    request.fleetcontrol_admitted = True
    try:
        while True:
            call = adapter.call("claim", f"{task.name}[{request.id}]", wait=False, report=report)
            try:
                return call.identify(ref=request.id).result(work)
            except Halted as refusal:
                if call.started:
                    raise
                if _put_back(task):
                    _log.info("Putting %s back. %s", call.name, refusal)
                    _slow_down(adapter.guard, refusal)
                    raise Ignore from None
                _slow_down(adapter.guard, refusal)
    finally:
        request.fleetcontrol_admitted = False


def _slow_down(guard: Guard, refusal: Halted) -> None:
    """Wait a moment after a refusal: the consumer has a lease of its own, and may hand the task straight back."""
    guard.wait_until_running(_SLOW_DOWN_SECONDS if isinstance(refusal, OutOfContact) else _SLOW_DOWN_SECONDS / 4)


def _put_back(task: Task) -> bool:
    """Send a fetched task to its queue again. Returns whether that worked.

    To reject it would count toward a delivery limit, and need late acknowledgement, for which brokers have a timeout.
    """
    request = task.request
    exchange, key = (request.delivery_info.get(name) for name in ("exchange", "routing_key"))
    consumed = task.app.amqp.queues.consume_from.values()
    bound = [queue for queue in consumed if exchange and queue.exchange and queue.exchange.name == exchange]
    source = min(bound, key=lambda queue: queue.routing_key != key, default=None)
    if source and source.exchange.type == "fanout":  # A broadcast's queue is this worker's alone, and does not last.
        return False
    # Straight to its queue, since the exchange would copy it to any other that is bound.
    name = source.name if source else not exchange and key
    again = task.signature_from_request(queue=name and Queue(name, no_declare=True))  # type: ignore[no-untyped-call]
    shown = {each: getattr(request, each, None) for each in ("argsrepr", "kwargsrepr")}
    try:
        again.apply_async(**shown)
    except OperationalError:
        return False
    return True
