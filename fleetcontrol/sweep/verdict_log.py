"""The sweep's step that logs changes of verdict, in short batches. What one sweep has no time for, the next does."""

import time
from datetime import timedelta

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.verdicts.log import log_changes, unlogged
from fleetcontrol.verdicts.tally import halted_roster
from fleetcontrol.workers.roster import Roster

BATCH = 1000
_SECONDS_PER_SWEEP = 0.25
_LARGE_FLEET = 500
RUSH = timedelta(seconds=4)


def log_verdicts() -> None:
    # CPU time: by the clock, a starved machine would do one batch a sweep, and fall ever further behind.
    stop_at = time.thread_time() + _SECONDS_PER_SWEEP
    halted = _past_the_rush(halted_roster())
    changed = unlogged(halted) if halted.standings else []
    for start in range(0, len(changed), BATCH):
        batch = {row.id: row.scope__name for row in changed[start : start + BATCH]}
        with write(bulk=True):
            # Judged again, since another sweeper may have logged them, or the halt have ended.
            log_changes(Roster(standings_of(batch.values()), clock.now()), among=batch)
        if time.thread_time() > stop_at:
            return


def _past_the_rush(halted: Roster) -> Roster:
    """The roster without a large fleet that is just hearing of a halt: logging that each waits would only slow them."""
    since = halted.now - RUSH
    fresh = {pk: each for pk, each in halted.standings.items() if each.halt and each.halt.started_at > since}
    if not fresh or Roster(fresh, halted.now).workers().count() <= _LARGE_FLEET:
        return halted
    return Roster({pk: each for pk, each in halted.standings.items() if pk not in fresh}, halted.now)
