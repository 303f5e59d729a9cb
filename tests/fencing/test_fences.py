import threading

import pytest

from fleetcontrol.escalation.calling import sound_fence_alarms
from fleetcontrol.fencing.applying import FENCES
from fleetcontrol.fencing.backends import Refused
from fleetcontrol.fencing.credentials import assign_backend, attach_credential, detach_credential
from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.models import Credential, Delivery, Entry, Escalation, Target
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.sweep.auto_fencing import keep_fences
from fleetcontrol.validation.refusals import Conflict, Forbidden, Invalid
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.leaving import sign_off
from tests.jobs import claim_ready, run_on_this_thread
from tests.needs import eventually


def fence(fleet, *workers):
    fence_workers(actor=fleet.owner, workers=[worker.pk for worker in workers], reason="by hand")


def lift(fleet, worker):
    lift_worker(actor=fleet.owner, worker=worker.pk, reason="mended")


def test_fenced_means_read_back(fleet, vault, attach, run):
    worker, bare = attach("b", attach("a", fleet.enrol())), fleet.enrol()
    vault.stuck.add("b")
    fence(fleet, worker, bare)
    assert fleet.verdict(worker) == "running"
    run(20)
    assert (vault.off, fleet.verdict(worker), fleet.verdict(bare)) == ({"a", "b"}, "running", "running")
    vault.stuck.clear()
    run(20)
    assert (fleet.verdict(worker), fleet.verdict(bare)) == ("fenced", "running")
    attach("c", worker)
    assert fleet.verdict(worker) == "running"
    run()
    assert fleet.verdict(worker) == "fenced"
    vault.down = True
    run(20)
    assert fleet.verdict(worker) == "running"


def test_each_step_is_in_the_history_under_the_records_revocation_ref(fleet, attach, run):
    attach("a", fleet.enrol())
    record = fleet.stop()
    run()
    fleet.resume()
    run()
    steps = Entry.objects.filter(action__startswith="fence.").order_by("pk")
    assert [each.action.removeprefix("fence.") for each in steps] == [
        *("requested", "gate_closed", "applied", "read_back", "completed"),
        *("released", "lapsed", "gate_opened", "lifted"),
    ]
    assert {each.details["revocation_ref"] for each in steps} == {record.revocation_ref}


def test_a_fence_that_comes_undone_is_applied_again_and_escalated(fleet, vault, attach, run):
    worker, _ = attach("a", fleet.enrol()), fleet.stop()
    run()
    vault.off.clear()
    run(8)
    assert (vault.off, Entry.objects.filter(action="fence.lapsed").count()) == ({"a"}, 1)
    run()
    assert "came undone" in Escalation.objects.get(closed_at=None).concerns["fleet"]
    lift(fleet, worker)
    run()
    assert vault.off == set()


def test_a_reference_is_refused_when_attached_and_fails_loudly_if_it_vanishes(fleet, vault, attach, run):
    with pytest.raises(Invalid, match="No credential 'typo'"):
        attach("typo", worker := fleet.enrol())
    attach("a", worker)
    vault.known.clear()
    fleet.stop()
    run()
    assert (fleet.verdict(worker), "No credential" in Target.objects.get().error) == ("waiting", True)
    assert "could not be fenced" in Escalation.objects.get().concerns["fleet"]


def test_a_failed_fence_is_paged_though_its_halt_ends_just_after_the_alarm(fleet, vault, attach, run, receiver):
    fleet.channel(receiver.url()), attach("a", fleet.enrol()), fleet.stop()
    vault.down = True
    keep_fences(), run_on_this_thread(FENCES), sound_fence_alarms()
    fleet.resume(), run()
    assert "could not be fenced" in Delivery.objects.get(event="escalation.paged").body


def test_a_shared_credential_fences_all_its_workers_until_no_fence_needs_it(fleet, vault, attach, run):
    one, two, three = (fleet.enrol(name) for name in "123")
    attach("a")
    fence(fleet, one, two)
    run()
    later = fleet.enrol()
    run()
    assert {fleet.verdict(each) for each in (one, two, three, later)} == {"fenced"}
    with pytest.raises(Conflict, match="another fence needs"):
        lift(fleet, three)
    lift(fleet, one)
    run()
    assert vault.off == {"a"}
    lift(fleet, two)
    assert fleet.verdict(three) == "running"
    run()
    assert vault.off == set()


def test_a_lift_restores_what_was_there_before(fleet, vault, attach, run):
    vault.off.add("b")
    fence(fleet, worker := attach("b", attach("a", fleet.enrol())))
    run()
    lift(fleet, worker)
    run()
    assert vault.off == {"b"}


@pytest.mark.parametrize("step", ["fence", "lift"])
@pytest.mark.parametrize("reversed_meanwhile", [False, True])
def test_a_crash_between_applying_and_recording_still_ends_right(fleet, vault, attach, run, step, reversed_meanwhile):
    fence(fleet, worker := attach("a", fleet.enrol()))
    if step == "lift":
        run()
        lift(fleet, worker)
    FENCES.attempt(*claim_ready(FENCES))
    if reversed_meanwhile:
        fence(fleet, worker) if step == "lift" else lift(fleet, worker)
    run(8)
    fenced = (step == "fence") != reversed_meanwhile
    assert (vault.off, fleet.verdict(worker)) == (({"a"}, "fenced") if fenced else (set(), "running"))
    lift(fleet, worker)
    run()
    assert vault.off == set()


def test_the_gate_counts_only_for_a_gated_token_and_once_every_process_has_heard(fleet, run):
    gated = fleet.enrol(token=add_scope_token(actor=fleet.owner, kind="join", scope="fleet", gated=True))
    fence(fleet, gated, plain := fleet.enrol())
    run()
    assert fleet.verdict(gated) == "running"
    run(1)
    assert (fleet.verdict(gated), fleet.verdict(plain)) == ("fenced", "running")


def test_fencing_a_parent_fences_its_descendants_even_those_born_later(fleet, vault, attach, run, api):
    def child_of(parent):
        enrolled = enrol_from(actor=fleet.row(parent), application=Application(parent.secret, "child"))
        enrolled.worker.secret = enrolled.secret
        return enrolled.worker

    grandchild = attach("a", child_of(child_of(parent := fleet.enrol())))
    fence(fleet, parent)
    assert api("GET", "/gate", (later := child_of(grandchild)).secret).status_code == 403
    run()
    assert (vault.off, api("GET", "/gate", later.secret).status_code) == ({"a"}, 403)
    lift(fleet, parent)
    run()
    assert (vault.off, api("GET", "/gate", later.secret).status_code) == (set(), 200)


def test_a_worker_with_a_credential_of_its_own_leaves_only_by_being_retired(fleet, attach):
    sign_off(actor=(worker := attach("a", fleet.enrol())))
    assert fleet.verdict(worker) == "running"


def test_a_failing_credential_cannot_be_detached_to_make_a_worker_look_fenced(fleet, vault, attach, run):
    fence(fleet, attach("b", attach("a", fleet.enrol())))
    with pytest.raises(Conflict):
        detach_credential(actor=fleet.owner, credential_id=Credential.objects.get(target__ref="b").pk)


def test_a_scopes_admin_uses_only_a_back_end_that_was_assigned(fleet, vault):
    attaching = {"actor": fleet.person("admin"), "backend": " Vault", "ref": "a", "worker": fleet.enrol().pk}
    assign_backend(actor=fleet.owner, backend="vault", scope="fleet/a")
    with pytest.raises(Forbidden):
        attach_credential(**attaching)
    assign_backend(actor=fleet.owner, backend="vault", scope="fleet")
    assert attach_credential(**attaching) == attach_credential(**attaching)


def test_a_credential_whose_fence_may_not_hold_is_refused_but_once_attached_is_still_fenced(
    fleet, vault, attach, run, monkeypatch
):
    def preflight(ref):
        raise Refused("It is a group.")

    worker = attach("a", fleet.enrol())
    monkeypatch.setattr(vault, "preflight", preflight)
    with pytest.raises(Invalid, match="It is a group"):
        attach("b", worker)
    fleet.stop(), run()
    assert vault.off == {"a"}


def test_the_sweep_has_a_back_end_that_is_in_use_stand_by(fleet, vault, attach, run, monkeypatch):
    asked = threading.Event()
    monkeypatch.setattr(vault, "stand_by", asked.set)
    attach("a")
    eventually(lambda: run() or asked.is_set())


def test_a_clock_that_is_set_back_delays_no_fence_and_widens_none(fleet, vault, attach, run, clock):
    worker, sibling = attach("a", fleet.enrol()), fleet.enrol("sibling")
    run(4), clock.shift(-3600), fence(fleet, worker), run(1)
    assert (vault.off, fleet.row(sibling).gate_closed_at) == ({"a"}, None)


def test_an_alarm_outside_a_halt_is_called_off_when_the_back_end_recovers(fleet, vault, attach, run, receiver):
    fleet.channel(receiver.url())
    worker = attach("a", fleet.enrol())
    vault.down = True
    fence(fleet, worker), run(8)
    assert [each.event for each in Delivery.objects.order_by("pk")] == ["fence.failed"]
    vault.down = False
    run(20), run(20)
    assert [each.event for each in Delivery.objects.order_by("pk")] == ["fence.failed", "fence.recovered"]


@pytest.mark.parametrize(("cuts_off", "verdict"), [(True, "fenced"), (False, "waiting")])
def test_deleting_a_disabled_credential_keeps_its_fence_only_where_that_surely_cuts_it_off(
    fleet, vault, attach, run, cuts_off, verdict
):
    vault.deleting_cuts_off = cuts_off
    worker = attach("a", fleet.enrol())
    fleet.stop(), run()
    vault.known.clear()
    run(20)
    assert fleet.verdict(worker) == verdict
