"""The sweep as a Celery task."""

import threading
from urllib.parse import urlsplit

from django.conf import settings
from django.db import close_old_connections

from fleetcontrol.celery import app
from fleetcontrol.sweep import steps
from fleetcontrol.sweep.health import CELERY, served_address

_sweeping = threading.Lock()


@app.task(name="fleetcontrol.sweep", expires=5)  # type: ignore[untyped-decorator]
def sweep(by: str = CELERY) -> None:
    """A tick that finds this process sweeping is dropped, so a slow sweep builds no queue."""
    if not _sweeping.acquire(blocking=False):
        return
    try:
        close_old_connections()
        if by == CELERY:
            _link_to_the_server()
        steps.sweep(by=by)
    finally:
        _sweeping.release()


def _link_to_the_server() -> None:
    if not settings.PUBLIC_URL and (address := served_address()):
        settings.SERVED_AT, settings.FORCE_SCRIPT_NAME = address, urlsplit(address).path or None
