"""The promises about publishing."""

from itertools import pairwise

from tests.chaos.eras import STATES, eras, line_of
from tests.chaos.history import grouped, succeeded

# A server answers from no view of the database that is older than this.
TRUSTED_SECONDS = 1.0
# It waits a little longer than this for its database, and may then answer from memory.
_PATIENCE_SECONDS = 2.5
_RECONNECTING_SECONDS = 5
_DATABASE = ("postgresql", "database link")


def had_its_database(history, call):
    """Whether a worker's call surely found the database. If not, a halt is served from memory and nothing is stored."""
    since = call.began - _RECONNECTING_SECONDS
    near = (each.target for each in history.of("fault", "outage") if each.began <= call.at and since <= each.at)
    troubled = any(target.endswith(("server", "everything", *_DATABASE)) for target in near)
    return call.at - call.began < _PATIENCE_SECONDS and not troubled


def was_surely_stored(era, refusal):
    """Whether the gate surely recorded a refusal. A connection that broke long ago fails at its next use."""
    earlier = (each.target for each in era.own("fault") if each.began <= refusal.at)
    return had_its_database(era.history, refusal) and not any(target.endswith(_DATABASE) for target in earlier)


def monotonic(history):
    """A case is a record, a publish, a page of the cursor or an answer of the feed."""
    scopes = {worker.name: worker.scope for worker in history.cast.workers}
    for era in eras(history):
        yield from _numbered_in_order(era)
        for page in filter(succeeded, era.own("cursor")):
            last = page.epoch if page.more else max(page.epoch, era.seen_by(page.began))
            due = [record.epoch for record in era.records if page.after < record.epoch <= last]
            yield page.epochs == due, page, f"after {page.after} the cursor gave {page.epochs}, and not {due}"
        for answer in filter(succeeded, era.own("feed")):
            due = era.standing(scopes[answer.worker], era.seen_by(answer.began - TRUSTED_SECONDS)).epoch
            kept = answer.epoch >= due or (answer.state != "run" and not had_its_database(history, answer))
            yield kept, answer, f"{answer.worker} was given epoch {answer.epoch}, long after {due}"


def _numbered_in_order(era):
    for before, record in pairwise(era.records):
        # Only a restore moves the counter, and it publishes on the root as it does.
        follows = record.epoch == before.epoch + 1 or (record.scope == "*" and not record.ref)
        yield follows and record.at >= before.at, record, f"epoch {record.epoch} follows {before.epoch}"
    for tries in grouped(era.own("publish"), lambda call: call.ref).values():
        known = era.seen_by(min(call.began for call in tries))
        stored = [record.epoch for record in era.records if record.ref == tries[0].ref]
        # A retry that straddles a restore finds its record from before.
        fresh = any(record.ref == tries[0].ref and record.at > era.began for record in era.records)
        for call in filter(succeeded, tries):
            grew = call.epoch > known or not fresh
            yield grew and len(stored) < 2, call, f"{call.ref} was published as {stored}, with {known} already seen"
    for earlier in era.earlier[-1:]:
        used, kept = (
            earlier.records[-1].epoch if earlier.records else 0,
            {r.epoch for r in era.records if r.at < era.began},
        )
        for record in era.records:
            if record.epoch not in kept:
                yield record.epoch > used, record, f"epoch {record.epoch} is not past {used}, from before the restore"


def no_accidental_resume(history):
    """A case is a record that loosens, one that was refused, a feed's answer in a halt, or a halt at a restore."""
    scopes = {worker.name: worker.scope for worker in history.cast.workers}
    calls = {call.ref: call for call in history.of("publish")}
    for era in eras(history):
        yield from _loosenings(era, calls)
        for answer in filter(succeeded, era.own("feed")):
            true = era.standing(scopes[answer.worker], answer.epoch)
            if true.state != "run":
                kept = STATES.index(answer.state) >= STATES.index(true.state)
                yield kept, answer, f"{answer.worker} was told {answer.state} at epoch {answer.epoch}, a {true.state}"
        for before in era.earlier[-1:]:
            yield from _halts_across_a_restore(before, era, sorted(set(scopes.values())))


def _loosenings(era, calls):
    in_force = {}
    for record in era.records:
        before, in_force[line_of(record)] = in_force.get(line_of(record)), record
        if before and record.at > era.began and STATES.index(record.state) < STATES.index(before.state):
            call = calls.get(record.ref)
            rightful = call is not None and call.role == "owner" and call.seen_epoch == before.epoch
            yield rightful, record, f"epoch {record.epoch} loosened {before.epoch} by {call}"
    published = {record.ref for record in era.records}
    for call in era.own("publish"):
        if call.status in (403, 409):
            yield call.ref not in published, call, f"{call.ref} was refused, and published all the same"


def machines_only_tighten(history):
    """A case is a record that no person asked for, or an answer to an alert."""
    asked_for = {call.ref for call in history.of("publish")}
    for era in eras(history):
        in_force = {}
        for record in era.records:
            before, in_force[line_of(record)] = in_force.get(line_of(record)), record
            if record.ref not in asked_for and record.at > era.began:
                least = max(STATES.index(before.state) if before else 0, STATES.index("pause"))
                yield (
                    STATES.index(record.state) >= least,
                    record,
                    f"epoch {record.epoch}, a machine's, is a {record.state}",
                )
        for alert in filter(succeeded, era.own("alert")):
            yield alert.said == "firing" or not alert.epochs, alert, f"a resolved alert published {alert.epochs}"


def _halts_across_a_restore(before, era, scopes):
    """Whatever was halted stays so until an owner, who has seen the restored database, resumes it."""
    decided = min((record.epoch for record in era.records if record.ref and record.at > era.began), default=None)
    for scope in scopes:
        if before.standings(scope)[-1].first:
            after = era.standing(scope, decided - 1) if decided else era.standings(scope)[-1]
            yield after.first is not None, before.ledger, f"the restore resumed {scope}"


def stop_always_works(history):
    """A case is a pause or stop sent to a server that was whole, as was its database, whatever else was broken."""
    outages = history.of("fault", "outage")
    for call in history.of("publish"):
        needs = {call.server, f"{call.server}'s database link", "postgresql", "everything"}
        whole = not any(each.target in needs and each.began <= call.at and call.began <= each.at for each in outages)
        if call.state != "run" and whole:
            # A pause would loosen a stop.
            answered = succeeded(call) or (call.state, call.status) == ("pause", 409)
            yield answered, call, f"{call.server} answered {call.status} to a {call.state}"
        elif call.status == 500:
            yield False, call, f"{call.server} failed with 500, where 503 is due"
