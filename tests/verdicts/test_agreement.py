"""Whatever happens, every place that gives a worker's verdict gives the same one."""

import re
from collections import Counter
from contextlib import suppress

from django.db import transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from fleetcontrol.escalation.calling import call_people
from fleetcontrol.fencing.applying import FENCES
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.models import Delivery
from fleetcontrol.reports.incident import Incident
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.sweep.auto_fencing import keep_fences
from fleetcontrol.sweep.health import note_up
from fleetcontrol.validation.refusals import Refusal
from fleetcontrol.verdicts.vouching import take_back
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.leaving import sign_off
from tests.jobs import run_on_this_thread
from tests.operations.test_metrics import values

WORKERS = st.integers(0, 2)
GATEWAY, AGENT = 3, 4
MAY_BE_LATE = ("claimed", "held")
ROW = re.compile(r'<tr id="worker-(\d+)".*?class="badge is-(\w+)"(.*?)</tr>', re.DOTALL)


class Machine(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        self.fleet, self.clock, self.client, self.api, self.vault, self.workers, self.seen = world
        self.savepoint, self.halt, self.reports = transaction.savepoint(), None, {}
        self.vault.off.clear()

    def teardown(self):
        transaction.savepoint_rollback(self.savepoint)

    @initialize(state=st.sampled_from(["pause", "stop"]))
    def begin(self, state):
        self.halt_it(state)

    @rule(state=st.sampled_from(["pause", "stop"]))
    def halt_it(self, state):
        record = self.fleet.publish(state, ack_within_seconds=10, escalate_after_seconds=20)
        self.halt = self.halt or record.stop_epoch

    @rule()
    def resume(self):
        if self.halt:
            self.reports[self.halt], self.halt = self.in_the_api(), None
            self.fleet.resume()

    @rule(which=WORKERS, how=st.sampled_from(["stopped", "busy", "lie", "act", "sign off", "restart", "end"]))
    def worker_does(self, which, how):
        fleet, worker = self.fleet, self.workers[which]
        again = Application(worker.secret, worker.worker_id, instance="again")
        with suppress(Refusal):
            {
                "stopped": lambda: fleet.ack(worker),
                "busy": lambda: fleet.ack(worker, stopped=False),
                "lie": lambda: fleet.lie(worker),
                "act": lambda: (self.clock.shift(3), fleet.observe({"worker_id": worker.worker_id})),
                "sign off": lambda: sign_off(actor=fleet.row(worker)),
                "end": lambda: fleet.end(worker),
                "restart": lambda: (sign_off(actor=fleet.row(worker)), enrol_from(actor=worker, application=again)),
            }[how]()

    @rule(requests=st.sampled_from([0, 0, 1]))
    def the_gateway_reports(self, requests):
        self.fleet.report(self.workers[GATEWAY], open=requests)

    @rule(which=st.integers(0, AGENT), how=st.sampled_from(["vouch", "take back", "fence", "lift"]))
    def owner_does(self, which, how):
        fleet, worker = self.fleet, self.workers[which]
        with suppress(Refusal):
            {
                "vouch": lambda: fleet.attest(worker),
                "take back": lambda: take_back(actor=fleet.owner, worker=worker.pk),
                "fence": lambda: fence_workers(actor=fleet.owner, workers=[worker.pk], reason="a test"),
                "lift": lambda: lift_worker(actor=fleet.owner, worker=worker.pk, reason="a test"),
            }[how]()

    @rule(seconds=st.sampled_from([1, 11]))
    def the_server_acts(self, seconds):
        self.clock.shift(seconds), note_up()
        sent, before = set(Delivery.objects.values_list("pk", flat=True)), self.in_the_api()
        call_people()
        for told in Delivery.objects.exclude(pk__in=sent).filter(data__halt_epoch=self.halt or 0):
            self.seen["a message"] += 1
            assert +Counter(told.data["counts"]) == Counter(verdict for verdict, _ in before.values())
            assert all(before[each["id"]][0] == each["verdict"] for each in told.data.get("workers", ()))
        keep_fences(), run_on_this_thread(FENCES), keep_fences()

    def in_the_api(self):
        """Each worker's verdict, and whether it is marked as a late claim."""
        rows = self.api("/reconciliation?scope=fleet").json()["results"]
        return {row["id"]: (row["verdict"], row["late"] and row["verdict"] in MAY_BE_LATE) for row in rows}

    @invariant()
    def all_agree(self):
        self.clock.shift(0.01)
        verdicts = self.in_the_api()
        self.seen.update(verdict for verdict, _ in verdicts.values())
        page = self.client.get("/scopes/fleet").text
        assert {int(pk): (verdict, ">late<" in rest) for pk, verdict, rest in ROW.findall(page)} == verdicts
        metrics = values(self.api("/metrics"))
        counted = {name.split()[-1]: count for name, count in metrics.items() if name.startswith("workers fleet ")}
        assert +Counter(counted) == Counter(verdict for verdict, _ in verdicts.values())
        for epoch, expected in [*self.reports.items(), (self.halt, verdicts)][-2:]:
            rows = Incident(Authority(self.fleet.owner), epoch).workers if epoch else None
            assert (
                not epoch
                or {row.pk: (row.verdict, row.late and row.verdict in MAY_BE_LATE) for row in rows} == expected
            )


def test_the_board_the_api_the_metrics_the_messages_and_the_report_agree(fleet, clock, client, api, vault):
    workers, secret, seen = (
        [fleet.enrol(name, instance=name) for name in "abc"],
        fleet.secret_of(fleet.owner),
        Counter(),
    )
    workers += [fleet.gateway(), fleet.agent()]
    for worker in workers[:2]:
        attach_credential(actor=fleet.owner, backend="vault", ref=worker.worker_id, worker=worker.pk)
    fleet.channel("http://127.0.0.1:9/hook"), fleet.observe({"worker_id": "a"}), client.force_login(fleet.owner.user)
    world = (fleet, clock, client, lambda path: api("GET", path, secret), vault, workers, seen)
    machine = Machine(world)  # One story by hand, so that no draw can leave a verdict out.
    for step, *arguments in [
        (machine.halt_it, "pause"),
        (machine.worker_does, 0, "lie"),
        (machine.worker_does, 1, "stopped"),
        (machine.worker_does, 2, "end"),
        (machine.the_server_acts, 11),
        (machine.the_gateway_reports, 0),
        (machine.resume,),
    ]:
        step(*arguments), machine.all_agree()
    machine.teardown()
    assert seen.keys() >= {"contradicted", "claimed", "held", "ended", "fenced", "a message"}
    run_state_machine_as_test(lambda: Machine(world), settings=settings(max_examples=5, stateful_step_count=20))
