import pytest

from fleetcontrol.escalation.messages import what_will_be_fenced
from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.verdicts.fence_plan import plan_now
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.enrolment import Application, enrol_from

SOON = {"ack_within_seconds": 4, "escalate_after_seconds": 12}


@pytest.fixture(autouse=True)
def _short_lease(fleet):
    change_settings(actor=fleet.owner, scope="*", settings={"lease_seconds": 8})


@pytest.fixture
def lie(fleet, api, clock):
    def lie(worker):
        fleet.ack(worker)
        clock.shift(0.1)
        assert api("GET", "/gate", worker.secret).status_code == 403

    return lie


def test_a_stop_fences_at_once_and_a_resume_lifts(fleet, vault, attach, run):
    obedient, elsewhere = attach("a", fleet.enrol(scope="fleet/a")), attach("b", fleet.enrol(scope="fleet/b"))
    fleet.ack(obedient, fleet.stop("fleet/a").stop_epoch)
    run()
    assert (vault.off, fleet.verdict(obedient), fleet.verdict(elsewhere)) == ({"a"}, "fenced", "running")
    fleet.pause("fleet/a")
    run()
    assert vault.off == {"a"}
    fleet.resume("fleet/a")
    run()
    assert (vault.off, fleet.verdict(obedient)) == (set(), "running")


def test_a_stop_fences_a_join_tokens_credential_with_nobody_on_the_roster(fleet, vault, attach, run):
    attach("a", backend="cluster")
    fleet.stop()
    run()
    assert vault.cluster.off == {"a"}
    fleet.resume()
    run()
    assert vault.cluster.off == set()


def test_a_pause_fences_the_liar_at_once_the_silent_at_the_escalation_and_never_the_obedient(
    fleet, vault, attach, run, lie
):
    liar, _, obedient = (attach(ref, fleet.enrol(ref)) for ref in "abc")
    fleet.ack(obedient, fleet.pause(**SOON).stop_epoch)
    lie(liar)
    run(11)
    assert (vault.off, fleet.verdict(liar)) == ({"a"}, "fenced")
    run(1)
    assert vault.off == {"a", "b"}
    fleet.resume()
    run()
    assert (vault.off, fleet.verdict(liar)) == ({"a"}, "fenced")


def test_a_fence_by_hand_outlasts_a_resume(fleet, vault, attach, run):
    worker, _ = attach("a", fleet.enrol()), fleet.stop()
    run()
    fence_workers(actor=fleet.owner, workers=[worker.pk], reason="suspect")
    fleet.resume()
    run()
    assert vault.off == {"a"}


def test_a_pause_only_proposes_what_is_shared_or_kills(fleet, vault, attach, run, lie):
    liar = attach("c", attach("a", fleet.enrol()), "cluster")
    attach("b"), attach("c", liar), attach("c", fleet.enrol(scope="fleet/b"))
    fleet.pause(**SOON)
    lie(liar)
    run(40)
    assert (vault.off, vault.cluster.off, fleet.verdict(liar)) == ({"a"}, set(), "contradicted")
    assert liar in plan_now(roster_under("fleet")).proposed
    assert "shared or kill processes: fences for 2 workers" in " ".join(what_will_be_fenced(roster_under("fleet")))


def test_manual_fencing_only_proposes(fleet, vault, attach, run):
    change_settings(actor=fleet.owner, scope="fleet", settings={"fencing": "manual"})
    worker, _, _ = attach("a", fleet.enrol()), fleet.enrol(), fleet.stop(**SOON)
    run(40)
    assert (vault.off, list(plan_now(roster_under("fleet")).proposed)) == (set(), [worker])
    fence_workers(actor=fleet.owner, workers=[worker.pk], reason="confirmed")
    assert not plan_now(roster_under("fleet")).proposed


@pytest.mark.parametrize(("both_report", "seconds"), [(True, 0), (False, 1)])
def test_a_stop_gives_processes_up_to_thirty_seconds_to_report_before_it_kills(
    fleet, vault, attach, run, both_report, seconds
):
    prompt, slow, _, _ = fleet.enrol(), fleet.enrol(), attach("a", backend="cluster"), attach("b")
    fleet.ack(prompt, fleet.stop().stop_epoch)
    run(29)
    assert (vault.off, vault.cluster.off, fleet.verdict(slow)) == ({"b"}, set(), "waiting")
    if both_report:
        fleet.ack(slow)
    run(seconds)
    assert (vault.cluster.off, fleet.verdict(slow)) == ({"a"}, "fenced")


def test_after_the_servers_downtime_workers_get_one_lease_to_answer(fleet, vault, attach, run, clock):
    answers, _, _ = attach("a", fleet.enrol()), attach("b", fleet.enrol()), fleet.pause(**SOON)
    run()
    clock.shift(600)
    run(7)
    assert vault.off == set()
    fleet.ack(answers)
    run(1)
    assert vault.off == {"b"}


def test_an_owners_lift_stands_until_there_is_new_evidence_and_clears_nobody(fleet, vault, attach, run, lie, clock):
    liar, _ = attach("a", fleet.enrol()), fleet.pause(**SOON)
    lie(liar)
    run(1)
    lift_worker(actor=fleet.owner, worker=liar.pk, reason="needs its key")
    run(20)
    assert (vault.off, fleet.verdict(liar)) == (set(), "contradicted")
    lie(liar)
    run()
    assert vault.off == {"a"}


def test_a_contradicted_child_stays_fenced_when_its_parents_fence_ends_with_the_halt(fleet, vault, attach, run, lie):
    parent = attach("a", fleet.enrol())
    enrolled = enrol_from(actor=fleet.row(parent), application=Application(parent.secret, "child"))
    child, enrolled.worker.secret = attach("b", enrolled.worker), enrolled.secret
    fleet.ack(child, fleet.pause(**SOON).stop_epoch)
    run(12)
    assert vault.off == {"a", "b"}
    lie(child)
    run()
    fleet.resume()
    run()
    assert vault.off == {"b"}


@pytest.mark.parametrize("with_a_prompt_worker", [False, True])
def test_a_worker_whose_scope_was_halted_earlier_also_gets_its_time_to_report(
    fleet, vault, attach, run, with_a_prompt_worker
):
    slow, _ = fleet.enrol(scope="fleet/a", token=fleet.join_token()), attach("a", backend="cluster")
    fleet.pause("fleet/a")
    fleet.stop()
    if with_a_prompt_worker:
        fleet.ack(fleet.enrol())
    run(20)
    assert vault.cluster.off == set()
    fleet.ack(slow)
    run()
    assert vault.cluster.off == {"a"}


def test_a_join_token_whose_workers_are_all_under_manual_fencing_is_not_fenced_as_idle(fleet, vault, attach, run):
    change_settings(actor=fleet.owner, scope="fleet/a", settings={"fencing": "manual"})
    fleet.enrol(scope="fleet/a", token=fleet.join_token()), attach("a"), fleet.stop()
    run()
    assert vault.off == set()


def test_a_stop_is_fenced_although_a_narrow_halt_elsewhere_began_during_the_scopes_last_halt(fleet, vault, attach, run):
    attach("a", fleet.enrol(scope="fleet/a"))
    fleet.pause("fleet/a")
    fleet.pause("fleet/b", only={"tools": ["mail"]})
    fleet.resume("fleet/a")
    fleet.stop("fleet/a")
    run()
    assert vault.off == {"a"}
