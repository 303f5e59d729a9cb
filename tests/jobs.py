"""Running jobs so that they are claimed and settled on this thread, which alone sees the test's transaction."""

from fleetcontrol.jobs.runner import Failed, Outcome, Runner, claim, ready, release


def claim_ready(kind):
    return claim(kind, ready(kind))


def run_until_done(kind):
    """Returns when no job of this kind is due or under way."""
    runner = Runner(kind)
    runner.begin(ready(kind))
    while runner.is_busy:
        runner.poll()
        runner.begin(ready(kind))


def run_on_this_thread(kind):
    """One round, with the attempts here too: those at a fence write to the database."""
    for row in claim_ready(kind):
        try:
            outcome = Outcome(kind.attempt(row))
        except Failed as failure:
            outcome = Outcome(error=str(failure))
        release(kind, row, outcome)
