"""A rehearsal's scope beside the real ones, with no test worker running."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleetcontrol.drills.rehearsal import pause, set_up, take_down
from fleetcontrol.drills.results import Ended
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.spares import set_spare, spare_for
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.escalation.calling import call_people
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Delivery, Drill, Escalation, Scope
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.sweep import steps
from fleetcontrol.validation.refusals import Conflict, Forbidden, Invalid
from fleetcontrol.verdicts.gate import Attempt, ask_gate
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.enrolment import Application, enrol_from
from tests.board.reading import url, words
from tests.fencing.switchboard import run_server

STAGE = "fleet/a/drill:rehearsal"


@pytest.fixture
def rehearsal(clock, fleet):
    """One that some other process conducts, just after its pause. `worker` is its one test worker."""
    drill = start_drill(actor=fleet.owner, scope="fleet/a", kind="rehearsal")
    Drill.objects.update(conducted_at=drill.started_at)
    drill.worker = set_up(drill, ["drill-ignores"])[0].worker
    pause(drill, drill.worker.scope)
    return drill


def disobey(fleet, worker, clock):
    fleet.ack(worker)
    clock.shift(1)
    ask_gate([Attempt(worker.pk, timezone.now(), "")])


def test_real_scopes_look_neither_halted_nor_accounted_for(rehearsal, fleet, board, api, clock):
    real = fleet.enrol("real", "fleet/a")
    clock.shift(5)
    for scope in ("*", "fleet", "fleet/a"):
        report = api("GET", f"/reconciliation?scope={scope}", fleet.secret_of(fleet.owner)).json()
        assert (report["state"], report["expected"], [row["id"] for row in report["results"]]) == ("run", 0, [real.pk])
    overview = words(board().get("/"))
    assert "Nothing is halted. 1 worker on the roster." in overview
    assert "A drill is under way." in overview
    assert "Running. 1 worker on the roster." in words(board().get(url("scope", "fleet/a")))
    for address in (url("scope", STAGE), url("worker", rehearsal.worker.pk), url("epoch", rehearsal.record_id)):
        assert "This is a drill." in words(board().get(address)), address


def test_a_real_halt_does_not_count_test_workers_and_outlasts_the_rehearsal(rehearsal, fleet, board, clock):
    fleet.ack(rehearsal.worker, fleet.stop("fleet").stop_epoch)
    assert "No halted workers are known" in words(board().get(url("scope", "fleet")))
    take_down(rehearsal)
    clock.shift(700)
    fleet.sweep()
    assert (fleet.standing("fleet/a").state, Escalation.objects.count()) == ("stop", 0)
    fleet.resume("fleet")
    fleet.sweep()
    assert (fleet.standing(STAGE).halt, roster_under(STAGE).workers().count()) == (None, 0)


def test_no_real_worker_token_or_decision_gets_into_its_scope(rehearsal, fleet):
    parent = fleet.enrol("parent", "fleet/a")
    for attempt in (
        lambda: fleet.enrol("real", STAGE, token=fleet.join_token()),
        lambda: enrol_from(actor=parent, application=Application(parent.secret, "child", STAGE)),
        lambda: fleet.join_token(STAGE),
        lambda: fleet.resume(STAGE),
    ):
        with pytest.raises(Forbidden, match="only a drill's test workers"):
            attempt()
    for name in ("fleet/b/drill:rehearsal", f"{STAGE}/below"):
        with pytest.raises(Invalid, match="kept for drills"):
            fleet.scope(name)


def test_when_its_process_dies_another_puts_everything_back(rehearsal, fleet, vault, clock, receiver):
    receiver.answers["dead"] = 500
    fleet.channel(receiver.url()), fleet.channel(receiver.url("dead"))
    attach_credential(actor=SYSTEM, backend="vault", ref="c", worker=rehearsal.worker.pk)
    disobey(fleet, rehearsal.worker, clock)
    run_server(clock)
    fleet.sweep()
    attend_drills()
    assert (vault.off, Drill.objects.get().ended_at) == ({"c"}, None)
    clock.shift(9)
    attend_drills()
    assert Drill.objects.get().failure.startswith("The server process that ran the rehearsal stopped.")
    receiver.answers.clear()
    run_server(clock, 10)
    fleet.sweep()
    assert (vault.off, fleet.standing(STAGE).state) == (set(), "run")
    assert Scope.objects.get(name=STAGE).retired_at
    assert not Delivery.objects.filter(ringing=True).exists()
    assert (len(receiver.pages()), receiver.pages("dead")) == (1, [])
    # Had it only been frozen, it could not touch the next rehearsal's scope.
    with pytest.raises(Ended):
        take_down(rehearsal)


def test_its_escalation_is_marked_and_only_calling_it_off_is_retried_afterwards(
    rehearsal, fleet, clock, receiver, board
):
    receiver.answers["hook"] = 500
    fleet.channel(receiver.url())
    disobey(fleet, rehearsal.worker, clock)
    call_people()
    assert "Drill. Escalated" in words(board().get("/"))
    Delivery.objects.update(claimed_until=timezone.now() + timedelta(seconds=1))
    take_down(rehearsal)
    clock.shift(2)
    fleet.sweep()
    assert list(Delivery.objects.exclude(due_at=None).values_list("event", flat=True)) == ["escalation.closed"]


def test_evidence_that_comes_in_the_middle_of_a_sweep_is_escalated_before_it_is_fenced(rehearsal, fleet, clock):
    disobey(fleet, rehearsal.worker, clock)
    steps.keep_fences()
    fleet.sweep()
    assert (fleet.row(rehearsal.worker).fenced_at is not None, Escalation.objects.count()) == (True, 1)


def test_a_spare_is_inherited_and_is_one_that_nobody_holds(fleet, vault):
    attach_credential(actor=fleet.owner, backend="vault", ref="a", token=fleet.join_token()[0].pk)
    for backend, ref, refusal, why in (
        ("vault", "a", Conflict, "A real worker or join token holds vault a"),
        ("vault", "z", Invalid, "No credential 'z'"),
        ("cluster", "b", Invalid, "kills"),
    ):
        with pytest.raises(refusal, match=why):
            set_spare(actor=fleet.owner, scope="fleet", backend=backend, ref=ref)
    with pytest.raises(Invalid, match="Those that can: none"):
        set_spare(actor=fleet.person("admin"), scope="fleet", backend="vault", ref="b")
    set_spare(actor=fleet.owner, scope="fleet/a", backend=" Vault ", ref=" b ")
    set_spare(actor=fleet.owner, scope="fleet", backend="vault", ref="c")
    assert [spare_for(fleet.standing(name).scope).ref for name in ("fleet/a/eu", "fleet/b")] == ["b", "c"]
    start_drill(actor=fleet.owner, scope="fleet", kind="rehearsal")
    with pytest.raises(Conflict, match="using the spare"):
        start_drill(actor=fleet.owner, scope="fleet/b", kind="rehearsal")


def test_a_scope_with_no_room_below_it_cannot_be_rehearsed(fleet):
    with pytest.raises(Invalid, match="no room"):
        start_drill(actor=fleet.owner, scope=fleet.scope("a/b/c/d/e/f/g/h").name, kind="rehearsal")
