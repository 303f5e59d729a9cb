import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleetcontrol.epochs.counter import last_epoch, move_counter, note_ahead
from fleetcontrol.epochs.models import MAX_EPOCH
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.models import Entry, Scope
from fleetcontrol.validation.refusals import Conflict, Forbidden, Invalid, KeyReused, NotFound
from fleetcontrol.verdicts.decisions import publish


def test_the_server_fills_in_owner_authority_and_times(fleet, clock):
    record = fleet.pause(
        "fleet/a", actor=fleet.person("responder"), reason=" provider incident ", decision_ref="INC-1207"
    )
    assert record.as_published() == {
        "stop_epoch": 1,
        "state": "pause",
        "scope": "fleet/a",
        "issued_at": "2026-11-03T10:00:00Z",
        "effective_at": "2026-11-03T10:00:00Z",
        "stop_owner": "responder",
        "reason": "provider incident",
        "authority_ref": "role:responder@fleet",
        "ack_required_by": "2026-11-03T10:05:00Z",
        "escalate_at": "2026-11-03T10:10:00Z",
        "revocation_ref": "stop-epoch-1",
        "decision_ref": "INC-1207",
        "source": "local",
    }


def test_resuming_a_child_leaves_it_paused_by_its_parent(fleet):
    fleet.stop("fleet/a")
    fleet.pause("fleet")
    fleet.resume("fleet/a")
    standing = fleet.standing("fleet/a/eu")
    assert (standing.state, standing.stop_epoch, standing.owed, standing.halt.epoch) == ("pause", 3, 2, 1)


def test_a_name_that_only_starts_the_same_is_not_below(fleet):
    fleet.scope("fleet/ab")
    fleet.stop("fleet/a")
    assert fleet.standing("fleet/ab").state == "run"


@pytest.mark.parametrize(("halt", "looser"), [("pause", "run"), ("stop", "run"), ("stop", "pause")])
def test_no_accidental_resume(fleet, halt, looser):
    stale, current = fleet.publish(halt), fleet.publish(halt)
    for seen in (None, 0, stale.stop_epoch, current.stop_epoch + 1):
        with pytest.raises(Conflict):
            fleet.publish(looser, seen_epoch=seen)
    with pytest.raises((Conflict, Forbidden)):
        fleet.publish(looser, actor=fleet.person("responder"), seen_epoch=current.stop_epoch)
    assert (fleet.standing().state, last_epoch()) == (halt, current.stop_epoch)
    fleet.publish(looser, seen_epoch=current.stop_epoch)
    assert fleet.standing().state == looser


def test_tightening_or_repeating_is_never_stale(fleet):
    states = ["run", "run", "pause", "pause", "stop", "stop"]
    assert [fleet.publish(state, seen_epoch=999).stop_epoch for state in states] == [1, 2, 3, 4, 5, 6]


def test_an_unknown_scope_suggests_only_names_that_the_caller_can_see(fleet):
    fleet.scope("fleet/b/research")
    fleet.scope("fleet/a/research")
    with pytest.raises(NotFound, match=r"^No scope 'fleet/a/reserch'. Did you mean 'fleet/a/research'") as refusal:
        publish(actor=fleet.person("owner", "fleet/a"), scope="fleet/a/reserch", state="pause", reason="a typo")
    assert "fleet/b" not in refusal.value.message
    assert not Scope.objects.filter(name="fleet/a/reserch").exists()


def test_a_key_publishes_once_for_each_caller_and_refuses_another_body(fleet):
    first = fleet.pause(idempotency_key="k", seen_epoch=None)
    fleet.stop()
    assert fleet.pause(idempotency_key="k", seen_epoch=None) == first
    with pytest.raises(KeyReused):
        fleet.pause(idempotency_key="k", seen_epoch=None, reason="another")
    assert fleet.stop(idempotency_key="k", actor=fleet.person("owner")).stop_epoch == 3


def test_a_replayed_resume_does_not_lift_a_later_halt(fleet):
    seen = fleet.pause().stop_epoch
    resume = fleet.resume(idempotency_key="k", seen_epoch=seen)
    fleet.pause()
    assert (fleet.resume(idempotency_key="k", seen_epoch=seen), fleet.standing().state) == (resume, "pause")


def test_a_secret_in_a_reason_is_masked_and_the_halt_goes_out(fleet, api):
    body = {"scope": "fleet", "state": "stop", "reason": "leaked AKIAIOSFODNN7EXAMPLE"}
    answer = api("POST", "/epochs", fleet.secret_of(fleet.owner), body).json()
    assert (answer["reason"], len(answer["warnings"]), fleet.standing().state) == ("leaked [masked]", 1, "stop")
    assert "AKIA" not in repr(list(Entry.objects.values()))


def test_publishing_does_no_work_for_each_worker(fleet):
    fleet.pause()
    with CaptureQueriesContext(connection) as alone:
        fleet.pause()
    for number in range(20):
        fleet.enrol(f"w{number}")
    with CaptureQueriesContext(connection) as crowded:
        fleet.pause()
    assert len(crowded) == len(alone)


def test_the_past_can_be_read_as_it_stood(fleet):
    eu = Scope.objects.get(name="fleet/a/eu")
    fleet.pause("fleet/a")
    fleet.stop("fleet")
    fleet.resume("fleet/a")
    fleet.resume("fleet")
    fleet.pause("*")
    past = [standing_of(eu, as_of=epoch) for epoch in range(6)]
    assert [each.state for each in past] == ["run", "pause", "stop", "stop", "run", "pause"]
    assert [each.halt and each.halt.epoch for each in past] == [None, 1, 1, 1, None, 5]


def ahead(fleet, epoch):
    worker = fleet.enrol(scope="fleet/a")
    note_ahead(actor=worker.actor, worker=worker.pk, worker_id=worker.worker_id, scope=worker.scope, epoch=epoch)


def test_a_worker_that_is_ahead_blocks_a_run_on_its_chain_only_and_never_a_halt(fleet):
    ahead(fleet, 2)
    for scope in ("*", "fleet", "fleet/a"):
        fleet.stop(scope)
        with pytest.raises(Conflict, match="restored backup"):
            fleet.resume(scope)
    assert fleet.resume("fleet/b").stop_epoch == 4


@pytest.mark.parametrize(("before", "after"), [("run", "pause"), ("stop", "stop")])
def test_moving_the_counter_halts_everything_and_loosens_nothing(fleet, before, after):
    fleet.publish(before, "*")
    ahead(fleet, 50)
    record = move_counter(actor=fleet.person("admin", "*"), reason="restored")
    assert (record.stop_epoch, record.scope.name, record.state) == (51, "*", after)
    assert fleet.resume("*").stop_epoch == 52


def test_a_worker_cannot_trick_an_admin_into_using_up_the_counter(fleet):
    ahead(fleet, MAX_EPOCH)
    with pytest.raises(Invalid, match="Retire the worker"):
        move_counter(actor=fleet.owner, reason="restored")
