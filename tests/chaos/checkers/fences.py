"""The promise about fences, judged by what passed between the servers and the provider."""

from bisect import bisect_right

from tests.chaos.checkers.verdicts import Said, halted_readings, observed_between
from tests.chaos.eras import eras
from tests.chaos.history import grouped, succeeded


def fenced_means_read_back(history):
    """A case is a credential of a row that a reading shows as `fenced`, or a row that may not be shown so."""
    workers = {worker.name: worker for worker in history.cast.workers}
    steps = grouped(history.of("fence"), lambda step: step.ref)
    for reading in filter(succeeded, history.of("verdicts")):
        for row in (row for row in reading.rows if row.verdict == "fenced"):
            worker = workers.get(row.worker_id)
            # A declared row's credentials are its own. A join token's are those of all its rows.
            refs = worker.credentials if worker and worker.row in (None, row.id) else []
            if not refs:
                yield False, reading, f"{row.worker_id} has no credential, and is shown as fenced"
            for ref in refs:
                wrong = f"{row.worker_id} is shown as fenced, but {ref} was not read back since it was last on"
                yield _was_read_back(steps[ref], reading), reading, wrong
    for era in eras(history):
        yield from _not_stopped_by_a_fence(era, workers, steps)


def _not_stopped_by_a_fence(era, workers, steps):
    """Rows that say that they are busy, and rows that were seen to act after a reading had shown them as fenced."""
    said, shown_fenced = Said(era), {}
    observed = grouped(filter(succeeded, era.own("observed")), lambda call: call.row)
    for reading, scope, halt in halted_readings(era, sorted({worker.scope for worker in workers.values()})):
        for row in (row for row in reading.rows if row.scope == scope and row.worker_id in workers):
            if not (refs := workers[row.worker_id].credentials):
                continue
            if said.surely_busy(row.id, halt, reading):
                yield row.verdict != "fenced", reading, f"{row.worker_id} is busy, and shown as fenced"
            # The wire shows when a read-back was made, but only a reading shows that it had been stored.
            earlier = shown_fenced.get(key := (row.id, halt.first.epoch))
            if earlier and any(_was_applied(steps[ref], earlier.began, reading.at) for ref in refs):
                del shown_fenced[key]
            elif earlier and any(_acted_between(call, earlier, reading) for call in observed[row.id]):
                yield row.verdict != "fenced", reading, f"{row.worker_id} acted through its fence, and is shown fenced"
            if row.verdict == "fenced":
                shown_fenced.setdefault(key, reading)


def _was_applied(steps, since, by):
    return any(step.step == "applied" and since <= step.at <= by for step in steps)


def _acted_between(call, earlier, later):
    earliest, latest = observed_between(call)
    return earlier.at < earliest and call.at < later.began and latest < later.at


def _was_read_back(steps, reading):
    for step in reversed(steps[: bisect_right(steps, reading.at, key=lambda step: step.at)]):
        if step.step == "read off":
            return True
        if step.step in ("lifted", "read on") and step.at < reading.began:
            break
    return False
