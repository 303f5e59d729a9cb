import random
from contextlib import suppress

import pytest
from django.db import IntegrityError, transaction

from fleetcontrol.fencing.fences import lift_worker
from fleetcontrol.models import Entry, VerdictChange
from fleetcontrol.validation.refusals import Refusal
from fleetcontrol.verdicts import log
from fleetcontrol.verdicts.log import changes_digest
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.leaving import sign_off
from tests.needs import eventually


def logged(worker):
    return list(worker.verdict_changes.order_by("pk").values_list("halt_epoch", "verdict"))


def test_each_change_is_logged_once(fleet, vault, clock):
    worker, running = fleet.enrol(scope="fleet/a"), fleet.enrol(scope="fleet/b")
    for change in (
        lambda: fleet.pause("fleet/a"),
        lambda: fleet.ack(worker, stopped=False),
        lambda: clock.shift(300),
        lambda: fleet.ack(worker),
        lambda: (fleet.lie(worker), clock.shift(1)),
        lambda: fleet.fence(worker),
        lambda: fleet.resume("fleet/a"),
    ):
        change()
        fleet.sweep(), fleet.sweep()
    verdicts = ["waiting", "draining", "overdue", "claimed", "contradicted", "fenced"]
    assert logged(worker) == [(1, verdict) for verdict in verdicts]
    assert logged(running) == []


def test_a_fence_that_is_lifted_just_before_the_resume_does_not_stand_in_the_log(fleet, vault, clock):
    worker, _ = fleet.enrol(), fleet.pause()
    fleet.fence(worker), fleet.sweep()
    lift_worker(actor=fleet.owner, worker=worker.pk, reason="a mistake")
    fleet.resume()
    assert logged(worker) == [(1, "fenced"), (1, "waiting")]


def test_a_halt_that_no_sweep_saw_ends_right(fleet, clock):
    obedient, silent = fleet.enrol("obedient"), fleet.enrol("silent")
    fleet.pause()
    fleet.ack(obedient)
    fleet.resume()
    fleet.ack(obedient, stopped=False)
    fleet.ack(silent, 1)
    newcomer = fleet.enrol("newcomer")
    clock.shift(1000)
    fleet.sweep()
    assert [logged(each) for each in (obedient, silent, newcomer)] == [[(1, "claimed")], [(1, "waiting")], []]


def test_each_batch_has_an_audit_entry_with_its_digest_and_cannot_be_changed(fleet, monkeypatch):
    monkeypatch.setattr(log, "BATCH", 4)
    monkeypatch.setattr(log, "_SECONDS_PER_SWEEP", 0)
    fleet.crowd(10, "fleet/a")
    fleet.pause(), fleet.resume(), fleet.pause()
    for _ in range(4):
        fleet.sweep()
    entries = Entry.objects.filter(action="verdicts.logged")
    assert sorted(entry.details["count"] for entry in entries) == [2, 4, 4, 10]
    for entry in entries:
        assert entry.details["digest"] == changes_digest(entry.verdict_changes.order_by("pk"))
    with pytest.raises(IntegrityError), transaction.atomic():
        VerdictChange.objects.update(verdict="claimed")


def test_a_large_fleet_is_logged_only_once_it_has_had_time_to_answer_and_holds_up_no_older_halt(fleet, clock):
    older = fleet.enrol(scope="fleet/b")
    fleet.crowd(501, "fleet/a")
    fleet.pause("fleet/b")
    clock.shift(4)
    fleet.pause("fleet/a")
    fleet.sweep()
    assert list(VerdictChange.objects.values_list("worker", flat=True)) == [older.pk]
    clock.shift(4)
    fleet.pause("fleet/a")
    eventually(lambda: fleet.sweep() or VerdictChange.objects.count() == 502)


@pytest.mark.parametrize("seed", range(6))
def test_the_log_ends_each_halt_with_the_verdict_that_the_board_last_showed(fleet, clock, seed):
    chance, scopes = random.Random(seed), ["fleet", "fleet/a", "fleet/b"]
    workers = [fleet.enrol(f"w{number}", scope, instance="first") for number, scope in enumerate(scopes)]
    expected = {}

    def resume(scope):
        before = {w: (halt.epoch, fleet.verdict(w)) for w in workers if (halt := fleet.standing(w.scope.name).halt)}
        fleet.resume(scope)
        for worker, (halt, verdict) in before.items():
            if verdict and not fleet.standing(worker.scope.name).halt:
                expected[worker.pk, halt] = verdict

    def restart(worker):
        application = Application(worker.secret, worker.worker_id, worker.scope.name, "again")
        enrol_from(actor=fleet.row(worker), application=application)

    acts = {
        lambda _: resume(chance.choice(scopes)): 5,
        lambda _: fleet.publish(chance.choice(["pause", "stop"]), chance.choice(scopes)): 3,
        lambda worker: fleet.ack(worker, stopped=chance.random() < 0.6, seq=chance.randrange(3)): 8,
        lambda _: clock.shift(160): 3,
        lambda _: workers.append(fleet.enrol(f"w{len(workers)}", chance.choice(scopes), instance="first")): 0.5,
        lambda worker: fleet.attest(worker, "saw it"): 1,
        lambda worker: sign_off(actor=fleet.row(worker)): 1,
        restart: 1,
        lambda _: fleet.sweep(): 1,
    }
    for act in chance.choices(list(acts), list(acts.values()), k=70):
        with suppress(Refusal):
            act(chance.choice(workers))
    for scope in scopes:
        resume(scope)
    last = {(c.worker_id, c.halt_epoch): c.verdict for c in VerdictChange.objects.order_by("pk")}
    assert expected
    assert {key: last.get(key) for key in expected} == expected
