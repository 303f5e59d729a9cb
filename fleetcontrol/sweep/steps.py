"""The sweep: it compares records and verdicts with the clock, and starts what is due."""

import logging
from collections.abc import Callable
from typing import Any

from django.db import close_old_connections, connection

from fleetcontrol.epochs.announcing import announce_again
from fleetcontrol.epochs.schedules import publish_schedules
from fleetcontrol.escalation.calling import call_people
from fleetcontrol.escalation.fence_alarms import sound_fence_alarms
from fleetcontrol.federation.mirroring import pause_unheard
from fleetcontrol.federation.topics import post_to_topics
from fleetcontrol.fencing.carrying import FENCES
from fleetcontrol.outbox.carrying import start_carrying
from fleetcontrol.outbox.deliveries import DELIVERIES
from fleetcontrol.outbox.errands import Errand
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.sweep.fences import keep_fences
from fleetcontrol.sweep.health import SERVE, note_sweep, pulse
from fleetcontrol.sweep.uptime import uptime_ago
from fleetcontrol.sweep.verdict_log import log_verdicts
from fleetcontrol.workers.forgetting import forget_silent

logger = logging.getLogger(__name__)


def forget_workers() -> None:
    forget_silent(actor=SYSTEM, ago=uptime_ago)


# The most urgent first. A step is quick, writes nothing when there is nothing to do, and may run in two processes at
# once. It leaves the network to an errand, whose rows are carried out in the background.
STEPS: list[Callable[[], object] | Errand[Any]] = [
    publish_schedules,
    pause_unheard,
    sound_fence_alarms,
    # Before fencing, which may account for a contradicted worker before anyone has been told of it.
    call_people,
    keep_fences,
    FENCES,
    announce_again,
    post_to_topics,
    DELIVERIES,
    log_verdicts,
    forget_workers,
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
