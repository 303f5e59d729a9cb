"""The promises about narrow halts, judged against a small model of whom and what each record names."""

from math import inf

from tests.chaos.checkers.guards import Highest, processes
from tests.chaos.checkers.records import TRUSTED_SECONDS
from tests.chaos.eras import covers, eras, line_of
from tests.chaos.history import succeeded

_HALTED = ("Paused", "Stopped")


def reaches_whom_it_names(history):
    """A case is a try by a guard that tells actions apart, or a row in a reading of the verdicts."""
    for worker, attempt, halts, is_sure in _tries(history, "tells-apart"):
        named = [any(_names(record, attempt) for record in each) for each in halts]
        what = f"{worker.name}'s {attempt.what} {attempt.tool}".strip()
        if all(named):
            yield attempt.refusal is not None, attempt, f"{what} was admitted under a halt that names it"
        elif is_sure and not any(named):
            yield attempt.refusal not in _HALTED, attempt, f"{what} was refused, and no halt names it"
    workers = {worker.row: worker for worker in history.cast.workers if worker.version}
    for era in eras(history):
        model = _Model(era)
        for reading in filter(succeeded, era.own("verdicts")):
            first, last = era.seen_by(reading.began - TRUSTED_SECONDS), era.issued_by(reading.at)
            epochs = [first, *(record.epoch for record in era.records if first < record.epoch <= last)]
            for row in (row for row in reading.rows if row.id in workers):
                reached = {bool(model.halts(workers[row.id], epoch)) for epoch in epochs}
                if len(reached) == 1:
                    kept = reached == {row.verdict != "running"}
                    yield kept, reading, f"{row.worker_id} is shown as {row.verdict} at epochs {epochs}"


def plain_workers_fail_safe(history):
    """A case is a try by a worker that reads only `state`, under a narrow halt or under none, or its feed's answer."""
    plain = {worker.name: worker for worker in history.cast.workers if worker.nature == "cannot-tell"}
    for era in eras(history):
        model = _Model(era)
        for answer in (each for each in era.own("feed") if succeeded(each) and each.worker in plain):
            if any(record.only for record in model.halts(plain[answer.worker], answer.epoch)):
                yield answer.state != "run", answer, f"{answer.worker} was told run at epoch {answer.epoch}"
    for worker, attempt, halts, is_sure in _tries(history, "cannot-tell"):
        if all(any(record.only for record in each) for each in halts):
            yield attempt.refusal is not None, attempt, f"{worker.name} acted under a narrow halt"
        elif is_sure and not any(halts):
            yield attempt.refusal not in _HALTED, attempt, f"{worker.name} stays halted, with no halt in force"


class _Model:
    def __init__(self, era):
        self._records, self._known = era.records, {}

    def halts(self, worker, epoch):
        """Those that reach the worker, just after this epoch."""
        if (worker.name, epoch) not in self._known:
            in_force = {line_of(record): record for record in self._records if record.epoch <= epoch}.values()
            self._known[worker.name, epoch] = [r for r in in_force if r.state != "run" and _reaches(r, worker)]
        return self._known[worker.name, epoch]


def _reaches(record, worker):
    only = vars(record.only) if record.only else {}
    fits_label = "labels" not in only or only["labels"].version == worker.version
    return covers(record.scope, worker.scope) and fits_label and worker.name in only.get("workers", [worker.name])


def _names(record, attempt):
    only = vars(record.only) if record.only else {}
    listed = attempt.what in only.get("kinds", [attempt.what]) and attempt.tool in only.get("tools", [attempt.tool])
    return listed and (attempt.effect or not only.get("side_effects"))


def _tries(history, nature):
    """Each try, with the halts at each epoch that its guard may have been at, and whether it surely knew no others.

    A doubtful answer rightly adds its halts to what a guard believes, until a higher epoch.
    """
    workers = {worker.name: worker for worker in history.cast.workers if worker.nature == nature}
    models = [(era, _Model(era), {0, *(record.epoch for record in era.records)}) for era in eras(history)]
    for process in processes(history):
        polls = process.events["feed"] + process.events["replay"]
        # Asking for what comes after an epoch shows that it was read, or inherited with no lease.
        read = Highest((poll.asked, poll.after) for poll in polls)
        answers = sorted((each for each in polls if succeeded(each) and each.delivered), key=lambda e: -e.delivered)
        told = {answer.epoch: answer.delivered for answer in answers}
        trusted = {id(answer) for answer in process.trusted}
        doubted_at = Highest((each.delivered, each.delivered) for each in answers if id(each) not in trusted)
        doubted = Highest((each.delivered, each.epoch) for each in answers if id(each) not in trusted)
        for attempt in (each for each in process.events["action"] if each.worker in workers):
            if (least := read.before(attempt.began)) == -inf:
                continue
            epochs = {least, *(epoch for epoch, at in told.items() if epoch > least and at <= attempt.at)}
            is_sure = doubted.by(attempt.at) < least and doubted_at.by(attempt.at) < told.get(least, -inf)
            for era, model, stored in models:
                if era.began <= attempt.began < era.ended and epochs <= stored:
                    worker = workers[attempt.worker]
                    yield worker, attempt, [model.halts(worker, epoch) for epoch in epochs], is_sure
