"""The promise about fences, judged by what passed between the servers and the provider."""

from bisect import bisect_right

from tests.chaos.history import grouped, succeeded


def fenced_means_read_back(history):
    """A case is a credential of a row that a reading shows as `fenced`."""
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


def _was_read_back(steps, reading):
    for step in reversed(steps[: bisect_right(steps, reading.at, key=lambda step: step.at)]):
        if step.step == "read off":
            return True
        if step.step in ("lifted", "read on") and step.at < reading.began:
            break
    return False
