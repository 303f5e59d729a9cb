"""When the sweep last ran, and whether all of it worked."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.sweep.models import Pulse

SERVE, CELERY = "serve", "celery"
_NOTE_EVERY = timedelta(seconds=0.9)
# Longer than Celery leaves between notes, and short enough that `serve` takes over within a deadline's 2 seconds.
_CELERY_QUIET = timedelta(seconds=1.5)
_STALLED = timedelta(seconds=10)


@dataclass(frozen=True)
class SweepHealth:
    last_ran_at: datetime | None
    ran_by: str
    failed_steps: list[str]

    @property
    def stalled(self) -> bool:
        return self.last_ran_at is None or clock.now() - self.last_ran_at > _STALLED

    @property
    def healthy(self) -> bool:
        return not self.stalled and not self.failed_steps


def pulse() -> Pulse:
    return Pulse.objects.first() or Pulse(pk=1)


def sweep_health() -> SweepHealth:
    last = pulse()
    return SweepHealth(last.ran_at, last.ran_by, last.failed_steps)


def celery_is_sweeping() -> bool:
    """A Celery worker whose steps fail does not count: they may work here."""
    return _within(pulse().celery_at, _CELERY_QUIET)


def note_sweep(*, by: str, failed_steps: list[str]) -> None:
    """Writes about once a second, however many sweep."""
    last, relied_on = pulse(), by == CELERY and not failed_steps
    if last.failed_steps == failed_steps and _within(last.celery_at if relied_on else last.ran_at, _NOTE_EVERY):
        return
    with write(bulk=True):
        now = clock.now()
        note = {"ran_at": now, "ran_by": by, "failed_steps": failed_steps}
        Pulse.objects.update_or_create(pk=1, defaults=note | ({"celery_at": now} if relied_on else {}))


def _within(moment: datetime | None, span: timedelta) -> bool:
    return moment is not None and abs(clock.now() - moment) < span
