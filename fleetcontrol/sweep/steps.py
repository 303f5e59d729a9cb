"""The sweep: it compares records and verdicts with the clock, and starts what is due."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from django.db import close_old_connections, connection
from django.db.models import Q

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.announcing import announce_again
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.schedules import publish_schedules
from fleetcontrol.escalation.calling import call_off_fence_alarms, call_people, sound_fence_alarms
from fleetcontrol.escalation.overdue import MissedInEndedHalt
from fleetcontrol.federation.botnet_topics import post_to_topics
from fleetcontrol.federation.mirroring import pause_unheard
from fleetcontrol.fencing.applying import FENCES, backends_in_use, keep_backends_ready
from fleetcontrol.jobs.runner import JobKind, start_here
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.sweep.auto_fencing import keep_fences
from fleetcontrol.sweep.health import (
    CELERY,
    RECONNECTING,
    SERVE,
    link_to_the_server,
    note_sweep,
    sweep_state,
    up_since,
    uptime_ago,
)
from fleetcontrol.sweep.idle import Snapshot, Summary
from fleetcontrol.sweep.models import SweepState
from fleetcontrol.tripwires.retention import tidy_counts
from fleetcontrol.tripwires.tripping import check_tripwires
from fleetcontrol.verdicts.endings import endings
from fleetcontrol.verdicts.log import log_verdicts
from fleetcontrol.verdicts.resumes import carry_on_resumes
from fleetcontrol.verdicts.tally import halted_roster
from fleetcontrol.workers.agents import acknowledge_for_all
from fleetcontrol.workers.leaving import forget_silent

logger = logging.getLogger(__name__)

_RESUMES_PER_SWEEP = 20


def call_people_once_heard() -> None:
    """Call people, unless installations whose claims lapsed in the server's own downtime may be about to call again."""
    if (since := up_since()) and clock.now() < since + RECONNECTING:
        roster = halted_roster()
        if roster and roster.workers().filter(roster.unheard_installations(), ack_stopped=True).exists():
            return
    call_people()


def review_ended_halts() -> None:
    """Tell of deadlines that were missed in halts which ended before a sweep saw that."""
    reviewed = sweep_state().reviewed_epoch
    resumes = Record.objects.filter(
        Q(state=State.RUN) | Q(spare_percent__gt=0), stop_epoch__gt=reviewed
    ).select_related("scope")
    for resume in resumes.order_by("stop_epoch")[:_RESUMES_PER_SWEEP]:
        missed = [MissedInEndedHalt(ending) for ending in endings(resume)]
        with write(bulk=True):
            if sweep_state().reviewed_epoch != reviewed:
                return  # Another sweeper has got there first.
            SweepState.objects.update_or_create(pk=1, defaults={"reviewed_epoch": (reviewed := resume.stop_epoch)})
            for each in missed:
                each.tell()


def forget_workers() -> None:
    forget_silent(actor=SYSTEM, ago=uptime_ago)


@dataclass
class Memory:
    """What a process keeps from its last whole sweep, for the idle ones that follow."""

    snapshot: Snapshot | None = None
    backends: frozenset[str] = frozenset()


_memory = Memory()


def find_backends_in_use() -> None:
    _memory.backends = backends_in_use()


Step = Callable[[], object] | JobKind[Any]

# The most urgent first. A step is quick, writes nothing when there is nothing to do, and may run in two processes at
# once. It leaves the network to jobs, and a kind of job in this list has those started that are ready.
STEPS: list[Step] = [
    publish_schedules,
    pause_unheard,
    check_tripwires,
    acknowledge_for_all,
    sound_fence_alarms,
    call_off_fence_alarms,
    # Before fencing, which may account for a contradicted worker before anyone has been told of it.
    call_people_once_heard,
    keep_fences,
    FENCES,
    carry_on_resumes,
    announce_again,
    review_ended_halts,
    post_to_topics,
    DELIVERIES,
    log_verdicts,
    forget_workers,
    tidy_counts,
    find_backends_in_use,
]
JOB_KINDS = [step for step in STEPS if isinstance(step, JobKind)]


def sweep(*, by: str = SERVE, start_jobs: Callable[[JobKind[Any]], None] = start_here) -> list[str]:
    """Run every step, or only start jobs if no other step could matter. Returns the names of the steps that failed."""
    summary = Summary.read()
    if _memory.snapshot and _memory.snapshot.still_holds(summary):
        steps: Sequence[Step] = JOB_KINDS if summary.has_due_jobs else []
    else:
        if by == CELERY:
            link_to_the_server()
        snapshot = _memory.snapshot = Snapshot(summary.facts)
        steps = [snapshot.note_watched_workers, *STEPS, snapshot.find_next_due]
    failed = [_name(step) for step in steps if not _try(step, start_jobs, summary.state.failed_steps)]
    if failed:
        _memory.snapshot = None
    keep_backends_ready(_memory.backends)
    note_sweep(summary.state, by=by, failed_steps=failed)
    return failed


def is_quiet_for(seconds: float) -> bool:
    return bool(_memory.snapshot and _memory.snapshot.is_quiet_for(seconds))


def _try(step: Step, start_jobs: Callable[[JobKind[Any]], None], known_to_fail: list[str]) -> bool:
    try:
        start_jobs(step) if isinstance(step, JobKind) else step()
    except Exception:
        if _name(step) not in known_to_fail:
            logger.exception("The sweep's step %s failed. It is tried again at each sweep.", _name(step))
        if not connection.in_atomic_block:
            close_old_connections()
        return False
    return True


def _name(step: Step) -> str:
    return step.name if isinstance(step, JobKind) else step.__name__
