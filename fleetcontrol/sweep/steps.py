"""The sweep: it compares records and verdicts with the clock, and starts what is due."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.db import close_old_connections, connection

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.announcing import announce_again
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.schedules import publish_schedules
from fleetcontrol.escalation.calling import call_people, sound_fence_alarms
from fleetcontrol.escalation.overdue import MissedInEndedHalt
from fleetcontrol.federation.botnet import post_to_topics
from fleetcontrol.federation.mirroring import pause_unheard
from fleetcontrol.fencing.applying import FENCES, keep_backends_ready
from fleetcontrol.jobs.runner import Errand, start_carrying
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.sweep.fences import keep_fences
from fleetcontrol.sweep.health import SERVE, note_sweep, pulse, up_since, uptime_ago
from fleetcontrol.sweep.models import Pulse
from fleetcontrol.sweep.verdict_log import log_verdicts
from fleetcontrol.verdicts.decisions import endings
from fleetcontrol.verdicts.tally import halted_roster
from fleetcontrol.workers.agents import acknowledge_for_all
from fleetcontrol.workers.leaving import forget_silent

logger = logging.getLogger(__name__)

_RESUMES_PER_SWEEP = 20
_RECONNECTING = timedelta(seconds=10)


def call_people_once_heard() -> None:
    """After the server's own downtime, installations whose claims it let lapse get a moment to call again first."""
    if (since := up_since()) and clock.now() < since + _RECONNECTING:
        roster = halted_roster()
        if roster.standings and roster.workers().filter(roster.unheard_installations(), ack_stopped=True).exists():
            return
    call_people()


def review_ended_halts() -> None:
    """Tell of deadlines that were missed in halts which ended before a sweep saw that."""
    reviewed = pulse().reviewed_epoch
    resumes = Record.objects.filter(state=State.RUN, stop_epoch__gt=reviewed).select_related("scope")
    for resume in resumes.order_by("stop_epoch")[:_RESUMES_PER_SWEEP]:
        missed = [MissedInEndedHalt(ending) for ending in endings(resume)]
        with write(bulk=True):
            if pulse().reviewed_epoch != reviewed:
                return  # Another sweeper has got there first.
            Pulse.objects.update_or_create(pk=1, defaults={"reviewed_epoch": (reviewed := resume.stop_epoch)})
            for each in missed:
                each.tell()


def forget_workers() -> None:
    forget_silent(actor=SYSTEM, ago=uptime_ago)


# The most urgent first. A step is quick, writes nothing when there is nothing to do, and may run in two processes at
# once. It leaves the network to an errand, whose rows are carried out in the background.
STEPS: list[Callable[[], object] | Errand[Any]] = [
    publish_schedules,
    pause_unheard,
    acknowledge_for_all,
    sound_fence_alarms,
    # Before fencing, which may account for a contradicted worker before anyone has been told of it.
    call_people_once_heard,
    keep_fences,
    FENCES,
    announce_again,
    review_ended_halts,
    post_to_topics,
    DELIVERIES,
    log_verdicts,
    forget_workers,
    keep_backends_ready,
]


def sweep(*, by: str = SERVE, carry: Callable[[Errand[Any]], None] = start_carrying) -> list[str]:
    """Run every step, whichever fail, and return the names of those that did."""
    known, failed = pulse().failed_steps, []
    for step in STEPS:
        try:
            carry(step) if isinstance(step, Errand) else step()
        except Exception:
            failed.append(name := type(step).__name__.lower() if isinstance(step, Errand) else step.__name__)
            if name not in known:
                logger.exception("The sweep's step %s failed. It is tried again at each sweep.", name)
            if not connection.in_atomic_block:
                close_old_connections()
    note_sweep(by=by, failed_steps=failed)
    return failed
