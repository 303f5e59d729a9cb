"""The Celery application, for `celery -A fleetcontrol worker` and `beat`."""

import logging
import os
import sys
from contextlib import closing, suppress
from typing import Any

import django
from celery import Celery, signals
from django.apps import apps
from django.conf import settings
from django.db import Error, connection

from fleetcontrol.settings.logs import log_the_uncaught
from fleetcontrol.validation.refusals import Refusal

QUEUE = "fleetcontrol"

if not apps.ready:
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetcontrol.settings"
    django.setup()

# Without Celery's fix-up for Django, which would connect to the database anew for every tick.
app = Celery(
    "fleetcontrol", broker=settings.REDIS_URL or "memory://", include=["fleetcontrol.tasks.celery_tasks"], fixups=[]
)
app.conf.update(
    task_default_queue=QUEUE,
    task_ignore_result=True,
    # A message that is lost costs nothing, so nobody waits for a broker that does not answer.
    task_publish_retry=False,
    broker_transport_options={
        "socket_timeout": 2,
        "socket_connect_timeout": 1,
        "max_retries": 0,
        "ack_emulation": False,  # With it, a worker that holds a message when Redis dies exits.
    },
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    worker_pool="threads",
    worker_concurrency=4,
    # A pool of threads that has taken all it may fetches no more until its timer next wakes it, up to a second later.
    worker_prefetch_multiplier=50,
    worker_enable_remote_control=False,
    # It keeps no file, so any number of beats can run.
    beat_scheduler="celery.beat:Scheduler",
    beat_schedule={"sweep": {"task": "fleetcontrol.sweep", "schedule": settings.TICK_SECONDS}},
)


def _start(**_: Any) -> None:
    from fleetcontrol.operations.databases import refuse_newer

    log_the_uncaught()
    if not settings.REDIS_URL:
        sys.exit("Set REDIS_URL to run Celery. Without it, `fleetcontrol serve` runs the tasks itself.")
    try:
        with suppress(Error), closing(connection):  # A database that is down is waited for.
            refuse_newer()
    except Refusal as refusal:
        sys.exit(refusal.message)


def _share_the_log(loglevel: int, **_: Any) -> None:
    """`--loglevel` is for Celery's own lines. Left to itself, it would make every library that verbose."""
    logging.getLogger("celery").setLevel(loglevel)


signals.setup_logging.connect(_share_the_log)
signals.celeryd_init.connect(_start)
signals.beat_init.connect(_start)
