"""The promises about what the database holds."""

from collections import Counter

from tests.chaos.eras import eras
from tests.chaos.history import succeeded

_CHANGE = {
    "attest": "worker.attested {ref}",
    "grant": "grant.added grant:{grant}",
    "revoke": "grant.revoked grant:{grant}",
}


def durable(history):
    """A case is an answer of 2xx, in each ledger that must hold it."""
    for era in eras(history):
        ledger = era.ledger
        records = {(each.epoch, each.scope, each.state, each.ref) for each in era.records}
        acks, changes = set(map(tuple, ledger.acks)), set(ledger.changes)
        for call in filter(succeeded, era.kept("publish", "ack", "enrol", "decision")):
            match call.kind:
                case "publish":
                    yield (call.epoch, call.scope, call.state, call.ref) in records, call, f"lost epoch {call.epoch}"
                case "ack":
                    stored = (call.row, call.epoch, call.stopped, call.seq) in acks
                    yield stored, call, f"lost {call.worker}'s acknowledgement of epoch {call.epoch}"
                case "enrol":
                    yield call.row in ledger.rows, call, f"lost {call.worker}'s row {call.row}"
                case "decision" if call.act in _CHANGE:
                    change = _CHANGE[call.act].format(**vars(call))
                    yield change in changes, call, f"lost {change}"


def audited(history):
    """A case is a change in a ledger. One with no entry, or an entry with no change, shows a torn transaction."""
    for ledger in history.of("ledger"):
        made, entered = Counter(ledger.changes), Counter(ledger.audited)
        for change in made | entered:
            counts = f"made {made[change]} times and audited {entered[change]} times"
            yield made[change] == entered[change], ledger, f"{change} was {counts}"
        yield ledger.entries == list(range(1, len(ledger.entries) + 1)), ledger, "the audit chain has a gap"
    for result in history.of("verified"):
        yield succeeded(result) and result.intact, result, f"the history does not verify: {result}"
