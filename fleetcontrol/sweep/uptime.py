"""When the server has been up. Its downtime is not held against workers, who could not answer it."""

from datetime import datetime, timedelta

from django.conf import settings

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.sweep.models import Uptime

NOTE_EVERY = timedelta(seconds=1.5)
# A shorter gap is not told from a busy moment.
BREAK = timedelta(seconds=5)


def note_up() -> None:
    """Every server process calls this, more often than `NOTE_EVERY`. One of them writes."""
    if not ((latest := Uptime.objects.last()) and abs(clock.now() - latest.last_at) < NOTE_EVERY):
        write_uptime(bulk=True)


def write_uptime(*, bulk: bool) -> None:
    with write(bulk=bulk):
        now = clock.now()
        latest = _unbroken() or Uptime(started_at=now)
        latest.last_at, latest.address = now, settings.PUBLIC_URL or settings.SERVED_AT
        latest.save()


def up_since() -> datetime | None:
    """Since when the server has been up without a break. None while it is down, as a Celery worker may find it."""
    return latest.started_at if (latest := _unbroken()) else None


def uptime_ago(seconds: int) -> datetime | None:
    """The moment since which the server has been up for so long in all, or None if it never has."""
    left = timedelta(seconds=seconds)
    for started_at, last_at in Uptime.objects.order_by("-pk").values_list("started_at", "last_at"):
        if last_at - started_at >= left:
            return last_at - left
        left -= last_at - started_at
    return None


def served_address() -> str | None:
    return Uptime.objects.values_list("address", flat=True).last()


def _unbroken() -> Uptime | None:
    latest = Uptime.objects.last()
    return latest if latest and clock.now() - latest.last_at <= BREAK else None
