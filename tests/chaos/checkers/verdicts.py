"""The promises about who is shown as accounted for."""

from bisect import bisect_left
from collections import defaultdict
from math import inf

from tests.chaos.checkers.records import TRUSTED_SECONDS, was_surely_stored
from tests.chaos.eras import SLACK, eras
from tests.chaos.history import grouped, succeeded

OBSERVER_SKEW = 2.0


class Said:
    """All that a database may have been told of each row. A call with no answer may take effect at any later time."""

    def __init__(self, era):
        self._acks = grouped(era.perhaps("ack", "report"), lambda ack: ack.row)
        self._busy = grouped((ack for ack in era.own("ack") if succeeded(ack) and not ack.stopped), lambda ack: ack.row)
        self._enrolments = grouped(era.perhaps("enrol"), lambda call: call.worker)
        self._observed = grouped(era.perhaps("observed"), lambda call: call.row)
        self._sign_offs = grouped(era.perhaps("sign_off"), lambda call: call.row)
        self._ends = grouped(era.perhaps("end"), lambda call: call.row)
        vouches = (call for call in era.perhaps("decision") if call.act in ("attest", "retire"))
        self._attests = grouped(vouches, lambda call: call.row)
        self._retires = grouped((c for c in era.perhaps("decision") if c.act == "retire"), lambda call: call.row)

    def stopped(self, row, epoch, halt, by):
        claimed = any(ack.stopped and ack.epoch >= epoch and ack.began <= by for ack in reversed(self._acks[row]))
        return claimed or _in(halt, self._sign_offs[row], by)

    def attested(self, row, halt, by):
        return _in(halt, self._attests[row], by)

    def vouched_for(self, row, halt, by):
        """Whether an owner may have vouched for it in this halt, or retired it at any time."""
        attested = _in(halt, filter(_may_have_held, self._attests[row]), by)
        return attested or _between(-inf, filter(_may_have_held, self._retires[row]), by)

    def observed(self, row, halt, by):
        return _in(halt, self._observed[row], by)

    def was_seen_to_end(self, row, by):
        """By a later life of the same worker than any that had enrolled in that row."""
        return any(
            end.began <= by and all(each.life < end.life for each in self._enrolments[end.worker] if each.row == row)
            for end in self._ends[row]
        )

    def left(self, row, since, by):
        return _between(since, self._sign_offs[row] + self._retires[row], by) or self.was_seen_to_end(row, by)

    def restarted(self, ack, by):
        """Whether another process may have taken up the row since this acknowledgement, which then stands no more."""
        return _between(ack.began, self._enrolments[ack.worker], by)

    def surely_busy(self, row, halt, reading):
        """Whether the acknowledgement that stood throughout the reading said that work was in flight."""
        is_over = _in(halt, self._sign_offs[row], reading.at) or self.was_seen_to_end(row, reading.at)
        return not is_over and any(
            not self.restarted(busy, reading.at)
            and not any(ack.stopped and _order(ack) >= _order(busy) for ack in self._sent(row, reading.at))
            for busy in self._busy_before(row, halt, reading)
        )

    def surely_busy_since_attested(self, row, halt, reading):
        """Whether the row said that it was busy after the last attestation. A later claim does not revive that."""
        return any(
            not _between(busy.began, self._attests[row], reading.at)
            and not any(_order(ack) > _order(busy) for ack in self._sent(row, busy.at))
            for busy in self._busy_before(row, halt, reading)
        )

    def _busy_before(self, row, halt, reading):
        return (ack for ack in self._busy[row] if ack.epoch >= halt.first.epoch and ack.at < reading.began)

    def _sent(self, row, by):
        return (ack for ack in reversed(self._acks[row]) if ack.began <= by)


def _may_have_held(call):
    return not 400 <= call.status < 500


def _order(ack):
    return ack.epoch, ack.seq


def _in(halt, calls, by):
    return _between(halt.first.at - SLACK, calls, by)


def _between(since, calls, by):
    """Whether any of the calls may have taken effect in that time."""
    return any(call.began <= by and (not call.status or call.at >= since) for call in calls)


def halted_readings(era, scopes, readings=None):
    """Each reading of the verdicts, with each scope whose halt surely lasted through it."""
    for reading in filter(succeeded, era.own("verdicts") if readings is None else readings):
        for scope in scopes:
            if halt := era.halt_throughout(scope, reading.began, reading.at):
                yield reading, scope, halt


def silence_is_not_stoppage(history):
    """A case is a row, in a reading, that has not said in a halt that it stopped, or that holds a lease."""
    workers = history.cast.workers
    for era in eras(history):
        said, shown = Said(era), defaultdict(set)
        yield from _lease_holders(era, said)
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


def _lease_holders(era, said):
    """A row stays on the roster while an answer of `run` may still let it act."""
    runs = [answer for answer in era.own("feed") if succeeded(answer) and answer.delivered and answer.state == "run"]
    longest = max((answer.lease for answer in runs), default=0)
    for reading in filter(succeeded, era.own("verdicts")):
        first, last = (bisect_left(runs, at, key=lambda each: each.at) for at in (reading.at - longest, reading.began))
        leases = {answer.row: answer for answer in runs[first:last] if reading.at < answer.asked + answer.lease}
        shown = {row.id for row in reading.rows}
        for row, answer in leases.items():
            if not said.left(row, answer.began - TRUSTED_SECONDS, reading.at):
                yield row in shown, reading, f"row {row} left the roster with the lease of {answer.at:.3f} running"


def _unfounded(said, row, halt, reading, *, is_declared):
    """The verdicts that a row with no claim to the present record cannot have."""
    wrong = {"running", "claimed"}
    if not said.attested(row, halt, reading.at):
        wrong.add("attested")
    if not said.was_seen_to_end(row, reading.at):
        wrong.add("ended")
    past_due = reading.began > halt.first.ack_required_by + SLACK
    if is_declared and past_due and not said.stopped(row, halt.first.epoch, halt, reading.at):
        wrong |= {"waiting", "draining"}
    return wrong


def claims_stay_claims(history):
    """A case is a row in a reading that has evidence against it, rests on its own word, or was only refused."""
    scopes = sorted({worker.scope for worker in history.cast.workers})
    for era in eras(history):
        said = Said(era)
        caught = _caught(era, said)
        refused = grouped((call for call in era.own("gate") if call.status == 403), lambda call: call.row)
        for reading, scope, halt in halted_readings(era, scopes):
            for row in (row for row in reading.rows if row.scope == scope):
                if said.attested(row.id, halt, reading.at):
                    if said.surely_busy_since_attested(row.id, halt, reading):
                        yield row.verdict != "attested", reading, f"{row.worker_id} is busy, and shown as attested"
                elif caught.get((row.id, halt.first.epoch), reading.at) < reading.began:
                    outranked = row.verdict in ("contradicted", "fenced")
                    yield outranked, reading, f"{row.worker_id} was caught acting, and is shown as {row.verdict}"
                elif row.verdict in ("claimed", "attested"):
                    yield row.verdict == "claimed", reading, f"nobody vouched for {row.worker_id}, shown as attested"
                elif _in(halt, refused[row.id], reading.at) and not _accusable(said, row.id, halt, reading.at):
                    yield row.verdict != "contradicted", reading, f"{row.worker_id} only asked, and is contradicted"


def _accusable(said, row, halt, by):
    return said.stopped(row, halt.first.epoch, halt, by) or said.observed(row, halt, by)


def observed_between(call):
    """The earliest and latest time that a server may take an observer's event to have."""
    return call.happened - OBSERVER_SKEW - SLACK, max(call.at, call.happened + OBSERVER_SKEW)


def _caught(era, said):
    """By row and halt, when a server first confirmed an action that surely followed that row's claim."""
    workers = era.history.cast.workers
    scopes = {worker.name: worker.scope for worker in workers} | {worker.row: worker.scope for worker in workers}
    acks, caught = grouped(era.perhaps("ack"), lambda ack: ack.row), {}
    stored = {id(ack) for ack in era.kept("ack") if succeeded(ack)}
    for call in era.kept("gate", "observed"):
        if call.kind == "gate" and call.status == 403 and was_surely_stored(era, call):
            scope, earliest, latest = scopes[call.worker], call.began, call.at
        elif call.kind == "observed" and succeeded(call):
            scope, (earliest, latest) = scopes[call.row], observed_between(call)
        else:
            continue
        if (halt := era.halt_throughout(scope, earliest, latest)) and (call.row, halt.first.epoch) not in caught:
            theirs = [ack for ack in acks[call.row] if ack.epoch >= halt.first.epoch and ack.began <= latest]
            claims = (ack for ack in theirs if id(ack) in stored and ack.at < earliest)
            if all(ack.stopped for ack in theirs) and any(not said.restarted(ack, latest) for ack in claims):
                caught[call.row, halt.first.epoch] = call.at
    return caught
