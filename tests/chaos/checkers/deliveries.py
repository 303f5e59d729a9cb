"""The promise that people are told. It is judged on the last database, which has outlived every restore."""

from math import inf

from tests.chaos.checkers.verdicts import halted_readings
from tests.chaos.eras import SLACK, eras
from tests.chaos.history import grouped

_MISSED = ("workers.overdue", "workers.late", "escalation.paged")


def escalated(history):
    """A case is a halt in which a deadline was missed, an escalation, or the notice of a record."""
    era, workers = eras(history)[-1], history.cast.workers
    pages = grouped((page for page in history.of("page") if page.taken), lambda page: page.type)
    told = {page.halt for kind in _MISSED for page in pages[kind]}
    paged = {page.halt for page in pages["escalation.paged"]}
    missed, lasting = _missed(era, workers)
    for epoch, event in missed.items():
        lost = _dropped_by_a_restore(era, f"overdue:{epoch}:late", event)
        yield epoch in told or lost, event, f"nobody was told of the deadline missed in the halt of epoch {epoch}"
    for epoch in {*era.ledger.escalated, *lasting}:
        yield epoch in paged, era.ledger, f"nobody was paged for the halt of epoch {epoch}"
    announced = {page.epoch for page in pages["epoch.published"]}
    for record in era.records:
        lost = _dropped_by_a_restore(era, f"epoch:{record.epoch}", record)
        yield record.epoch in announced or lost, record, f"nobody was told of epoch {record.epoch}"


def _missed(era, workers):
    """The halts with a missed deadline, each with what shows it, and those that have outlasted `escalate_at` too."""
    missed, lasting = {}, set()
    for scope in {worker.scope for worker in workers if worker.nature == "silent" and not worker.credentials}:
        for first, ended in era.halts(scope):
            if first.ack_required_by + SLACK < min(ended, era.ended):
                missed[first.epoch] = first
            if ended == inf and first.escalate_at < era.ended:
                lasting.add(first.epoch)
    # Any other may be fenced or vouched for before a sweep has seen it, and is then accounted for.
    bare = {worker.name for worker in workers if not worker.credentials}
    for reading, scope, halt in halted_readings(era, {worker.scope for worker in workers}, era.kept("verdicts")):
        if any(row.scope == scope and row.verdict == "overdue" and row.worker_id in bare for row in reading.rows):
            missed.setdefault(halt.first.epoch, reading)
    return missed, lasting


def _dropped_by_a_restore(era, cause, event):
    """A restore sends the alarms that its backup had yet to send, and drops the news, which is no longer true."""
    return event.at < era.began and cause in era.ledger.dropped
