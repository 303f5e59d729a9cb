"""Who is bound, and since when, against a model that replays every record for every worker."""

import json
from dataclasses import dataclass
from uuid import uuid4

from django.db import transaction
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from fleetcontrol.audit import clock
from fleetcontrol.epochs.only import percentile
from fleetcontrol.reports.incident import Incident
from fleetcontrol.reports.verify_summaries import check_in_force
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.verdicts.gate import Attempt, ask_gate
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import judged, verdict_of
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.leaving import sign_off
from tests.bad_input.depth import DEPTH, SEED

STATES = ["run", "pause", "stop"]
CHAINS = {"fleet": ["*", "fleet"], "fleet/a": ["*", "fleet", "fleet/a"], "fleet/b": ["*", "fleet", "fleet/b"]}
# Their percentiles lie on either side of each share that is drawn.
NAMES = ["ant", "bee", "cat", "eel"]
LABELS = st.sampled_from([{}, {"version": "1"}, {"version": "2"}, {"version": "1", "model": "small"}])
ONLIES = [
    None,
    {"workers": ["ant"]},
    {"labels": {"version": "1"}},
    {"labels": {"version": "1", "model": "small"}},
    {"workers": ["ant", "bee"], "labels": {"version": "2"}},
    {"kinds": ["send"]},
    {"labels": {"version": "1"}, "side_effects": True},
]
SHARES = [25, 75]
EXAMPLES = 60 * DEPTH or 15


@dataclass
class PlainRecord:
    epoch: int
    scope: str
    state: str
    only: dict
    spare: int

    @property
    def bars_all(self):
        return not self.only.keys() - {"workers", "labels"}

    def binds(self, worker):
        family = [*worker.above, (worker.name, worker.labels)]
        return (
            self.state != "run"
            and self.scope in CHAINS[worker.scope]
            and percentile(worker.name) >= self.spare
            and any(name in self.only.get("workers", [name]) for name, _ in family)
            and any(self.only.get("labels", {}).items() <= labels.items() for _, labels in family)
        )


@dataclass
class PlainWorker:
    row: object
    secret: str
    name: str
    scope: str
    labels: dict
    above: list
    read: int = 0
    acknowledged: int = -1
    bound_by: tuple = ()


def in_force(records):
    return list({(each.scope, json.dumps(each.only)): each for each in records}.values())


class Machine(RuleBasedStateMachine):
    def __init__(self, fleet):
        super().__init__()
        self.fleet = fleet
        self.savepoint, self.records, self.workers, self.reached = transaction.savepoint(), [], [], {}

    def teardown(self):
        transaction.savepoint_rollback(self.savepoint)

    @initialize(labels=st.tuples(LABELS, LABELS, LABELS))
    def start(self, labels):
        for name, scope, theirs in zip(NAMES, ["fleet/a", "fleet", "fleet/a"], labels, strict=False):
            self.enrol(name, scope, theirs)

    @rule(name=st.sampled_from(NAMES), scope=st.sampled_from(list(CHAINS)), labels=LABELS)
    def enrol(self, name, scope, labels):
        row = self.fleet.enrol(name, scope, labels=labels, instance=uuid4().hex, token=self.fleet.join_token())
        self.workers.append(PlainWorker(row, row.secret, name, scope, labels, []))

    @rule(which=st.integers(0, 20), name=st.sampled_from(NAMES), labels=LABELS)
    def spawn(self, which, name, labels):
        parent = self.workers[which % len(self.workers)]
        child = enrol_from(
            actor=self.fleet.row(parent.row), application=Application(parent.secret, name, labels=labels)
        )
        above = [*parent.above, (parent.name, parent.labels)]
        self.workers.append(PlainWorker(child.worker, child.secret, name, parent.scope, labels, above))

    @rule(which=st.integers(0, 2), labels=LABELS)
    def restart(self, which, labels):
        worker = self.workers[which]
        sign_off(actor=self.fleet.row(worker.row))
        again = Application(worker.secret, worker.name, instance=uuid4().hex, labels=labels)
        assert enrol_from(actor=self.fleet.row(worker.row), application=again).worker == worker.row
        worker.labels, worker.acknowledged, worker.bound_by = labels, -1, None

    @rule(
        scope=st.sampled_from(["*", "fleet", "fleet/a"]),
        only=st.sampled_from([None, *ONLIES]),
        how=st.sampled_from([("pause", 0), ("pause", 0), ("stop", 0), *(("pause", share) for share in SHARES)]),
    )
    def halt(self, scope, only, how):
        record = PlainRecord(0, scope, how[0], only or {}, how[1])
        if record.state != "stop" or record.bars_all:
            self.publish(record)

    @rule(which=st.integers(0, 20), share=st.sampled_from([0, 0, 0, *SHARES]))
    def loosen(self, which, share):
        if halts := [each for each in in_force(self.records) if each.state != "run"]:
            lifted = halts[which % len(halts)]
            self.publish(PlainRecord(0, lifted.scope, "pause" if share else "run", lifted.only, share))

    def publish(self, record):
        terms = {"only": record.only or None, "spare_percent": record.spare}
        record.epoch = self.fleet.publish(record.state, record.scope, **terms).stop_epoch
        self.records.append(record)
        self.reached[record.epoch] = {worker.row.pk for worker in self.workers if record.binds(worker)}

    @rule(which=st.integers(0, 20))
    def acknowledge(self, which):
        worker = self.workers[which % len(self.workers)]
        self.fleet.ack(worker.row, stopped=bool(worker.bound_by))
        worker.acknowledged = worker.read if worker.bound_by else -1

    def halt_began(self, worker):
        began = None
        for index, record in enumerate(self.records, 1):
            is_halted = any(each.binds(worker) for each in in_force(self.records[:index]))
            began = (began or record.epoch) if is_halted else None
        return began

    @invariant()
    def each_is_bound_as_the_model_says(self):
        roster = roster_under("*")
        rows = judged(roster).annotate(halt=roster.halt_epoch).in_bulk()
        for worker in self.workers:
            bound_by = tuple(each.epoch for each in in_force(self.records) if each.binds(worker))
            binding = [each for each in self.records if each.epoch in bound_by]
            plain, able = (self.fleet.feed(worker.row, understands=each) for each in (False, True))
            listed = [each["stop_epoch"] for each in json.loads(able.body)["records"] if each["state"] != "run"]
            assert listed == sorted(bound_by)
            assert plain.state == max((each.state for each in binding), key=STATES.index, default="run")
            assert able.state == max((r.state for r in binding if r.bars_all), key=STATES.index, default="run")
            # A guard heeds a change only if it comes with a higher epoch.
            has_changed = worker.bound_by is not None and bound_by != worker.bound_by
            assert plain.stop_epoch == able.stop_epoch >= max((worker.read + has_changed, *bound_by))
            worker.read, worker.bound_by = plain.stop_epoch, bound_by

            row = rows[worker.row.pk]
            verdict = "claimed" if worker.acknowledged >= max(bound_by, default=0) else "waiting"
            assert verdict_of(row) == (verdict if binding else "running")
            assert not binding or row.halt == self.halt_began(worker)

    @rule()
    def the_gate_fails_safe(self):
        fresh = [worker for worker in self.workers if worker.acknowledged < 0]
        refusals = ask_gate([Attempt(worker.row.pk, clock.now(), "GET /") for worker in fresh])
        assert [bool(refusal) for refusal in refusals] == [bool(worker.bound_by) for worker in fresh]

    @rule(which=st.integers(0, 20))
    def a_report_keeps_whom_its_record_reached(self, which):
        assert check_in_force() is None
        if self.records:
            epoch = self.records[which % len(self.records)].epoch
            listed = [row.pk for row in Incident(Authority(self.fleet.owner), epoch).workers]
            assert len(listed) == len(set(listed))
            assert self.reached[epoch] <= set(listed)


def test_reaches_whom_it_names(fleet):
    assert min(map(percentile, NAMES)) < SHARES[0] < SHARES[1] <= max(map(percentile, NAMES))
    fleet.join_token()
    run_state_machine_as_test(
        seed(SEED)(lambda: Machine(fleet)), settings=settings(max_examples=EXAMPLES, stateful_step_count=20)
    )
