"""The promises about who is shown as accounted for."""

from collections import defaultdict

from tests.chaos.eras import SLACK, eras
from tests.chaos.history import grouped, succeeded

OBSERVER_SKEW = 2.0


class _Said:
    """All that a database may have been told of each row. A call with no answer may take effect at any later time."""

    def __init__(self, era):
        self._claims = grouped((ack for ack in era.perhaps("ack") if ack.stopped), lambda ack: ack.row)
        self._sign_offs = grouped(era.perhaps("sign_off"), lambda call: call.row)
        self._attests = grouped((c for c in era.perhaps("decision") if c.act == "attest"), lambda call: call.row)

    def stopped(self, row, epoch, halt, by):
        claimed = any(ack.epoch >= epoch and ack.began <= by for ack in reversed(self._claims[row]))
        return claimed or _in(halt, self._sign_offs[row], by)

    def attested(self, row, halt, by):
        return _in(halt, self._attests[row], by)


def _in(halt, calls, by):
    return any(call.began <= by and (not call.status or call.at >= halt.first.at - SLACK) for call in calls)


def halted_readings(era, scopes, readings=None):
    """Each reading of the verdicts, with each scope whose halt surely lasted through it."""
    for reading in filter(succeeded, era.own("verdicts") if readings is None else readings):
        for scope in scopes:
            if halt := era.halt_throughout(scope, reading.began, reading.at):
                yield reading, scope, halt


def silence_is_not_stoppage(history):
    """A case is a row, in a reading during a halt, that has not said that it stopped."""
    workers = history.cast.workers
    for era in eras(history):
        said, shown = _Said(era), defaultdict(set)
        for reading, scope, halt in halted_readings(era, sorted({worker.scope for worker in workers})):
            declared = {worker.row: worker for worker in workers if worker.scope == scope and worker.declared}
            verdicts = {row.id: row.verdict for row in reading.rows if row.scope == scope}
            shown[scope, halt.first.epoch] |= {*verdicts, *declared}
            for row in shown[scope, halt.first.epoch]:
                if row not in verdicts:
                    yield False, reading, f"row {row} left the roster in the halt of epoch {halt.first.epoch}"
                elif not said.stopped(row, halt.owed, halt, reading.at):
                    wrong = _unfounded(said, row, halt, reading, is_declared=row in declared)
                    yield verdicts[row] not in wrong, reading, f"row {row} is silent, and shown as {verdicts[row]}"
            if any(worker.nature == "silent" and not worker.credentials for worker in declared.values()):
                yield reading.unaccounted > 0, reading, f"a false all-clear in {scope}"


def _unfounded(said, row, halt, reading, *, is_declared):
    """The verdicts that a row with no claim to the present record cannot have."""
    wrong = {"running", "claimed"}
    if not said.attested(row, halt, reading.at):
        wrong.add("attested")
    past_due = reading.began > halt.first.ack_required_by + SLACK
    if is_declared and past_due and not said.stopped(row, halt.first.epoch, halt, reading.at):
        wrong |= {"waiting", "draining"}
    return wrong


def claims_stay_claims(history):
    """A case is a row in a reading that followed evidence against it, or that rests on its own word alone."""
    scopes = sorted({worker.scope for worker in history.cast.workers})
    for era in eras(history):
        said, caught = _Said(era), _caught(era, history.cast.workers)
        for reading, scope, halt in halted_readings(era, scopes):
            for row in reading.rows:
                if row.scope != scope or said.attested(row.id, halt, reading.at):
                    continue
                if caught.get((row.id, halt.first.epoch), reading.at) < reading.began:
                    outranked = row.verdict in ("contradicted", "fenced")
                    yield outranked, reading, f"{row.worker_id} was caught acting, and is shown as {row.verdict}"
                elif row.verdict in ("claimed", "attested"):
                    yield row.verdict == "claimed", reading, f"nobody vouched for {row.worker_id}, shown as attested"


def _caught(era, workers):
    """By row and halt, when a server first confirmed an action that surely followed that row's claim."""
    scopes = {worker.name: worker.scope for worker in workers} | {worker.row: worker.scope for worker in workers}
    acks, caught = grouped(era.perhaps("ack"), lambda ack: ack.row), {}
    stored = {id(ack) for ack in era.kept("ack") if succeeded(ack)}
    for call in era.kept("gate", "observed"):
        if call.kind == "gate" and call.status == 403:
            scope, earliest, latest = scopes[call.worker], call.began, call.at
        elif call.kind == "observed" and succeeded(call):
            scope, earliest = scopes[call.row], call.happened - OBSERVER_SKEW - SLACK
            latest = max(call.at, call.happened + OBSERVER_SKEW)
        else:
            continue
        if (halt := era.halt_throughout(scope, earliest, latest)) and (call.row, halt.first.epoch) not in caught:
            theirs = [ack for ack in acks[call.row] if ack.epoch >= halt.first.epoch and ack.began <= latest]
            if all(ack.stopped for ack in theirs) and any(id(ack) in stored and ack.at < earliest for ack in theirs):
                caught[call.row, halt.first.epoch] = call.at
    return caught
