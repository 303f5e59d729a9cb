"""Celery's tasks: the sweep, and one for each delivery and each fence.

A job's message holds only its id. The sweep sends one until the job is claimed, and only one can claim it, so a message
that is lost or doubled does no harm.
"""

import threading
from functools import partial
from typing import Any

from celery import Task
from django.db import close_old_connections
from kombu.exceptions import KombuError
from redis import RedisError

from fleetcontrol.celery import QUEUE, app
from fleetcontrol.fencing.applying import FENCES
from fleetcontrol.jobs.runner import JobKind, ready, start_here
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.sweep import steps
from fleetcontrol.sweep.health import CELERY
from fleetcontrol.sweep.unreadable import KeyWatch

BROKER_ERRORS = (KombuError, RedisError)
MOST_QUEUED = 500
_sweeping = threading.Lock()
_keys = KeyWatch()


class Droppable(Task):  # type: ignore[misc]
    """A task that is sent again for as long as it is needed, so is dropped when it is stale or the queue is full."""

    expires = 5

    def apply_async(self, *args: Any, producer: Any = None, **options: Any) -> Any:
        with app.producer_or_acquire(producer) as sender:
            if sender.channel.queue_declare(QUEUE).message_count >= MOST_QUEUED:
                return None
            return super().apply_async(*args, producer=sender, **options)


@app.task(name="fleetcontrol.sweep", base=Droppable)  # type: ignore[untyped-decorator]
def sweep() -> None:
    """Sweep, unless this process already is: a slow sweep must build no queue."""
    if not _sweeping.acquire(blocking=False):
        return
    try:
        close_old_connections()
        steps.sweep(by=CELERY, start_jobs=send_ready)
        _keys.attend()
    finally:
        _sweeping.release()


@app.task(name="fleetcontrol.deliver", base=Droppable)  # type: ignore[untyped-decorator]
def deliver(delivery_id: int) -> None:
    _start(DELIVERIES, delivery_id)


@app.task(name="fleetcontrol.fence", base=Droppable)  # type: ignore[untyped-decorator]
def fence(target_id: int) -> None:
    """Apply, read back or lift one credential's fence, whichever its row calls for by now."""
    _start(FENCES, target_id)


_TASKS: dict[JobKind[Any], Task] = {DELIVERIES: deliver, FENCES: fence}


def send_ready(kind: JobKind[Any]) -> None:
    """Send a task for each job that is ready. If the broker fails, start them here."""
    try:
        for job_id in ready(kind):
            _TASKS[kind].delay(job_id)
    except BROKER_ERRORS:
        start_here(kind)
    kind.runner.raise_failure()


def _start(kind: JobKind[Any], job_id: int) -> None:
    """Claim the job and begin it, without waiting for the other side: a hung call must hold no slot of the pool."""
    close_old_connections()
    kind.runner.start([job_id], then=partial(send_ready, kind))
