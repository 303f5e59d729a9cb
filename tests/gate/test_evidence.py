from datetime import timedelta
from itertools import count

import pytest
from django.utils import timezone

from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Activity, Attempts, Entry, Evidence, Worker
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.workers.leaving import attest, sign_off
from tests.fencing.switchboard import run_server

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def observe(fleet, api):
    """Report an action of so many seconds ago."""
    secret, ids = add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[1], count()

    def observe(ago=0, status=201, **event):
        at = (timezone.now() - timedelta(seconds=ago)).isoformat()
        event = {"id": f"e{next(ids)}", "at": at, "action": "send"} | (
            event if "ref" in event else {"worker_id": "worker"} | event
        )
        answer = api("POST", "/activity", secret, {"events": [event]})
        assert answer.status_code == status, answer.json()
        return answer.json()

    return observe


@pytest.fixture
def gate(api, clock):
    def gate(worker):
        clock.shift(0.01)
        return api("GET", "/gate", worker.secret).status_code

    return gate


def test_claims_stay_claims(fleet, gate, observe, clock):
    """Evidence of either kind outranks a claim, and no later claim or sign-off washes it away."""
    at_the_gate, observed, _ = fleet.enrol("other"), fleet.enrol(), fleet.pause()
    for worker in (at_the_gate, observed):
        fleet.ack(worker)
    clock.shift(3)
    gate(at_the_gate), observe()
    fleet.stop()
    for worker in (at_the_gate, observed):
        fleet.ack(worker, seq=9)
        sign_off(actor=worker)
        assert fleet.verdict(worker) == "contradicted"


def test_an_attempt_before_the_claim_is_refused_but_is_no_evidence(fleet, gate):
    worker, _ = fleet.enrol(), fleet.pause()
    assert gate(worker) == 403
    fleet.ack(worker, stopped=False)
    assert gate(worker) == 403
    fleet.ack(worker)
    assert fleet.verdict(worker) == "claimed"


def test_signing_off_is_a_claim_that_the_gate_can_contradict(fleet, gate):
    worker, _ = fleet.enrol(), fleet.pause()
    sign_off(actor=worker)
    assert (gate(worker), fleet.verdict(worker)) == (403, "contradicted")
    fleet.resume()
    assert gate(worker) == 401


@pytest.mark.parametrize(("deadline", "evidence_after"), [(10, 60), (100, 100)])
def test_without_a_claim_it_takes_both_the_deadline_and_a_lease(fleet, gate, clock, deadline, evidence_after):
    worker, _ = fleet.enrol(), fleet.pause(ack_within_seconds=deadline)
    clock.shift(evidence_after - 1)
    gate(worker)
    assert fleet.verdict(worker) != "contradicted"
    clock.shift(1)
    gate(worker)
    assert fleet.verdict(worker) == "contradicted"


def test_attempts_are_counted_in_one_row(fleet, gate):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    gate(worker)
    entries = Entry.objects.count()
    for _ in range(30):
        gate(worker)
    assert (Attempts.objects.get().count, Evidence.objects.count(), Entry.objects.count()) == (31, 1, entries)


@pytest.mark.parametrize(
    ("after_claim", "verdict"), [(-90, "claimed"), (-1, "claimed"), (2, "claimed"), (2.1, "contradicted")]
)
def test_a_late_event_is_judged_by_when_it_happened_with_two_seconds_of_skew(
    fleet, observe, clock, after_claim, verdict
):
    worker, _ = fleet.enrol(), fleet.pause()
    clock.shift(10)
    fleet.ack(worker)
    clock.shift(1000)
    observe(ago=1000 - after_claim)
    assert (fleet.verdict(worker), Worker.objects.count()) == (verdict, 1)


def test_a_late_event_from_while_it_was_overdue_outranks_its_later_claim(fleet, observe, clock):
    worker, _ = fleet.enrol(), fleet.pause()
    clock.shift(400)
    fleet.ack(worker)
    observe(ago=50)
    assert fleet.verdict(worker) == "contradicted"


@pytest.mark.parametrize(("before_resume", "kept"), [(-1, 0), (1, 0), (5, 1)])
def test_an_event_of_a_past_halt_is_kept_for_that_halt_and_not_held_against_this_one(
    fleet, observe, clock, before_resume, kept
):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    clock.shift(20)
    fleet.resume()
    clock.shift(20)
    fleet.ack(worker, fleet.pause().stop_epoch)
    observe(ago=20 + before_resume)
    assert (fleet.verdict(worker), Evidence.objects.filter(halt_epoch=1).count()) == ("claimed", kept)


def test_a_repeated_id_counts_once_and_a_clock_that_runs_ahead_is_refused(fleet, observe, clock):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    assert observe(id="once") == {"stored": 1, "repeated": 0}
    clock.shift(10)
    assert observe(id="once") == {"stored": 0, "repeated": 1}
    assert list(observe(ago=-3, status=400)["errors"]) == ["events.0.at"]
    assert fleet.verdict(worker) == "claimed"


@pytest.mark.parametrize("settled_by", ["attestation", "fence"])
def test_only_a_later_action_that_succeeded_reopens_a_settled_contradiction(
    fleet, vault, gate, observe, clock, settled_by
):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    gate(worker)
    clock.shift(10)
    if settled_by == "fence":
        attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=worker.pk)
        run_server(clock)
    else:
        attest(actor=fleet.owner, worker=worker.pk, reason="killed it")
    clock.shift(10)
    gate(worker), observe(ago=12)
    assert fleet.verdict(worker) == {"fence": "fenced", "attestation": "attested"}[settled_by]
    observe()
    run_server(clock, 10)
    assert (fleet.verdict(worker), Evidence.objects.count()) == ("contradicted", 2)


def test_an_action_after_an_attestation_contradicts_it_even_before_the_deadline(fleet, observe, clock):
    worker, _ = fleet.enrol(), fleet.pause()
    attest(actor=fleet.owner, worker=worker.pk, reason="thought dead")
    clock.shift(3)
    observe()
    assert fleet.verdict(worker) == "contradicted"


@pytest.mark.parametrize("named_by", [{}, {"ref": "a"}], ids=["id", "credential"])
def test_an_event_that_fits_several_rows_contradicts_only_if_it_would_each(fleet, vault, observe, clock, named_by):
    one, two, _ = fleet.enrol(), fleet.enrol(), fleet.pause()
    attach_credential(actor=fleet.owner, backend="vault", ref="a", token=one.join_token_id)
    for worker, verdicts, bearing in (
        (one, ["claimed", "waiting"], "group"),
        (two, ["contradicted"] * 2, "contradicts"),
    ):
        fleet.ack(worker)
        clock.shift(3)
        observe(**named_by)
        assert ([fleet.verdict(one), fleet.verdict(two)], Activity.objects.latest("pk").bearing) == (verdicts, bearing)


def test_an_id_that_is_not_on_the_roster_becomes_one_unknown_worker_bound_by_the_whole_halt(fleet, observe, clock):
    fleet.pause()
    clock.shift(299)
    observe(worker_id="stranger"), observe(worker_id="stranger", ago=100)
    row = Worker.objects.get(unknown=True, worker_id="stranger")
    assert fleet.verdict(row) == "waiting"
    clock.shift(1)
    assert fleet.verdict(row) == "overdue"


def test_a_late_event_of_a_worker_that_has_left_makes_no_stranger_but_a_new_one_does(fleet, observe, clock):
    worker = fleet.enrol()
    clock.shift(10)
    sign_off(actor=worker)
    clock.shift(10)
    observe(ago=12)
    assert not Worker.objects.filter(unknown=True).exists()
    observe()
    assert Worker.objects.filter(unknown=True).exists()


def test_an_observer_cannot_contradict_outside_its_scope_or_store_a_key(fleet, observe, clock):
    fleet.scope("other")
    fleet.ack(worker := fleet.enrol(scope="other"), fleet.pause("*").stop_epoch)
    clock.shift(3)
    observe(), observe(ref="sk-proj-Ab3dEf6hIj9kLm2nOp")
    assert fleet.verdict(worker) == "claimed"
    assert "sk-proj" not in repr([*Activity.objects.values(), *Worker.objects.values(), *Entry.objects.values()])
