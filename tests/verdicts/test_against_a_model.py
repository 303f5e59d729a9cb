"""The summary columns and their SQL, against a model that keeps every event and follows the rules word for word."""

from dataclasses import dataclass, field
from datetime import timedelta

from django.db import transaction
from django.utils import timezone
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from fleetcontrol.validation.refusals import Conflict, Unauthenticated
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import judged, verdict_of
from fleetcontrol.verdicts.vouching import attest, retire
from fleetcontrol.workers.leaving import sign_off
from fleetcontrol.workers.roster import earliest_deadlines

STATES = ["run", "pause", "stop"]
CHAINS = {
    "*": ["*"],
    "fleet": ["*", "fleet"],
    "fleet/a": ["*", "fleet", "fleet/a"],
    "fleet/b": ["*", "fleet", "fleet/b"],
}
SCOPES = st.sampled_from(list(CHAINS))


@dataclass
class PlainWorker:
    """`deadlines` are the unmet ones and `met` the rest, each by the epoch that must be covered."""

    row: object
    scope: str
    acks: list = field(default_factory=list)
    deadlines: dict = field(default_factory=dict)
    met: dict = field(default_factory=dict)
    attested: bool = False
    signed_off: bool = False
    leaving: bool = False
    gone: bool = False


class Model:
    def __init__(self):
        self.epoch, self.in_force, self.workers = 0, {}, []

    def halting(self, scope):
        return [r for name in CHAINS[scope] if (r := self.in_force.get(name)) and r["state"] != "run"]

    def publish(self, scope, state, window):
        self.epoch += 1
        self.in_force[scope] = {"epoch": self.epoch, "state": state, "window": timedelta(seconds=window)}
        for worker in self.workers:
            if state != "run" and scope in CHAINS[worker.scope]:
                worker.deadlines[self.epoch] = timezone.now() + timedelta(seconds=window)
            if not self.halting(worker.scope):
                worker.deadlines, worker.met, worker.attested, worker.gone = {}, {}, False, worker.leaving

    def enrol(self, worker):
        self.workers.append(worker)
        if halting := self.halting(worker.scope):
            worker.deadlines[max(r["epoch"] for r in halting)] = timezone.now() + min(r["window"] for r in halting)

    def ack(self, worker, epoch, seq, stopped):
        worker.acks.append((epoch, seq, len(worker.acks), stopped))
        if max(worker.acks) != worker.acks[-1]:
            return
        worker.attested &= stopped
        if stopped:
            worker.met |= {each: worker.deadlines.pop(each) for each in list(worker.deadlines) if each <= epoch}
        elif epoch in worker.met:
            worker.deadlines[epoch] = worker.met.pop(epoch)

    def leave(self, worker):
        worker.leaving, worker.gone = True, not self.halting(worker.scope)

    def verdict(self, worker):
        if not (halting := self.halting(worker.scope)):
            return "running"
        epoch, _, _, stopped = max(worker.acks, default=(-1, 0, 0, False))
        covers = epoch >= max(record["epoch"] for record in halting)
        if worker.attested:
            return "attested"
        if worker.signed_off or (covers and stopped):
            return "claimed"
        if min(worker.deadlines.values()) <= timezone.now():
            return "overdue"
        return "draining" if covers else "waiting"


def refused(refusal, call):
    try:
        call()
    except refusal:
        return True
    return False


class Machine(RuleBasedStateMachine):
    workers = Bundle("workers")

    def __init__(self, fleet, clock):
        super().__init__()
        self.fleet, self.clock, self.model = fleet, clock, Model()
        self.savepoint = transaction.savepoint()

    def teardown(self):
        transaction.savepoint_rollback(self.savepoint)

    @initialize(target=workers, state=st.sampled_from(STATES))
    def begin(self, state):
        worker = self.enrol("fleet/a")
        self.publish("fleet", state, 10, saw=True)
        return worker

    @rule(scope=SCOPES, state=st.sampled_from(["run", *STATES]), window=st.sampled_from([10, 30]), saw=st.booleans())
    def publish(self, scope, state, window, saw):
        current = self.model.in_force.get(scope, {"state": "run", "epoch": None})
        seen = current["epoch"] if saw else None
        blind = STATES.index(state) < STATES.index(current["state"]) and not saw
        assert (
            refused(Conflict, lambda: self.fleet.publish(state, scope, seen_epoch=seen, ack_within_seconds=window))
            == blind
        )
        if not blind:
            self.model.publish(scope, state, window)

    @rule(target=workers, scope=SCOPES)
    def enrol(self, scope):
        self.model.enrol(worker := PlainWorker(self.fleet.enrol(scope=scope), scope))
        return worker

    @rule(worker=workers, behind=st.sampled_from([0, 0, 1, 2]), seq=st.integers(0, 2), stopped=st.booleans())
    def ack(self, worker, behind, seq, stopped):
        epoch = max(self.model.epoch - behind, 0)
        assert refused(Unauthenticated, lambda: self.fleet.ack(worker.row, epoch, stopped=stopped, seq=seq)) == (
            worker.signed_off or worker.gone
        )
        if not (worker.signed_off or worker.gone):
            self.model.ack(worker, epoch, seq, stopped)

    @rule(worker=workers, how=st.sampled_from(["sign off", "attest", "retire"]))
    def account_for(self, worker, how):
        halted = bool(self.model.halting(worker.scope)) and not worker.gone
        word = {"actor": self.fleet.owner, "worker": worker.row.pk, "reason": "seen"}
        if how == "attest":
            assert refused(Conflict, lambda: attest(**word)) == (not halted)
        else:
            sign_off(actor=worker.row) if how == "sign off" else retire(**word)
            if not worker.leaving:
                worker.signed_off = how == "sign off"
                self.model.leave(worker)
        worker.attested |= halted and how != "sign off"

    @rule(seconds=st.sampled_from([5, 10, 25]))
    def wait(self, seconds):
        self.clock.shift(seconds)

    @invariant()
    def the_roster_agrees(self):
        roster = roster_under("*")
        expected = {worker.row.pk: self.model.verdict(worker) for worker in self.model.workers if not worker.gone}
        assert {row.pk: verdict_of(row) for row in judged(roster)} == expected
        late = [each for each in self.model.workers if expected.get(each.row.pk) in ("overdue", "draining", "waiting")]
        deadlines = earliest_deadlines(roster, roster.workers().filter(pk__in=[each.row.pk for each in late]))
        assert (deadlines and deadlines.ack_required_by) == min((min(w.deadlines.values()) for w in late), default=None)


def test_verdicts_follow_the_rules_through_any_history(fleet, clock):
    for scope in CHAINS:
        fleet.join_token(scope)
    run_state_machine_as_test(lambda: Machine(fleet, clock), settings=settings(max_examples=20, stateful_step_count=30))
