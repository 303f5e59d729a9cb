"""`ended` needs a witness, and lasts only while nothing says otherwise."""

import pytest
from django.utils import timezone

from fleetcontrol.federation.following import report_of
from fleetcontrol.models import Interruption, Worker
from fleetcontrol.operations.after_restore import recheck_workers
from fleetcontrol.reports.incident import Incident
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.enrolment import declare

HOST = "a" * 32


@pytest.fixture
def observer(fleet):
    return add_scope_token(actor=fleet.owner, kind="observer", scope="fleet/a")[1]


@pytest.fixture
def enrol(fleet, api):
    def enrol(worker_id="worker", token=None, **body):
        answer = api("POST", "/workers", token or fleet.join_token("fleet/a")[1], {"worker_id": worker_id, **body})
        assert answer.status_code == 201, answer.json()
        row = Worker.objects.get(pk=answer.json()["id"])
        row.secret, row.predecessors = answer.json()["token"], answer.json()["predecessors"]
        return row

    return enrol


@pytest.fixture
def say_ended(api, observer):
    def say(row, token=None, **body):
        return api("POST", f"/workers/{row.pk}/ended", token or observer, {"reason": "OOMKilled", **body}).status_code

    return say


def is_intact(fleet):
    return verify(Authority(fleet.owner)).intact


def test_outside_a_halt_an_ended_worker_leaves_and_is_not_even_presumed_gone(fleet, clock):
    seen, silent = fleet.enrol("seen"), fleet.enrol("silent")
    fleet.end(seen)
    fleet.pause()
    clock.shift(301)
    assert (fleet.verdict(seen), fleet.verdict(silent)) == (None, "overdue")
    assert not roster_under("fleet").presumed_gone()


def test_in_a_halt_it_is_accounted_for_pages_nobody_and_leaves_with_the_halt(fleet, clock):
    worker = fleet.enrol()
    record = fleet.pause()
    fleet.ack(worker, stopped=False)
    fleet.end(worker, "OOMKilled")
    clock.shift(601)
    fleet.sweep()
    assert (fleet.verdict(worker), roster_under("fleet").workers().count()) == ("ended", 1)
    assert not Incident(Authority(fleet.owner), record.stop_epoch).escalations()
    fleet.resume()
    [told] = Incident(Authority(fleet.owner), record.stop_epoch).workers
    assert (fleet.verdict(worker), told.verdict, told.end.reason) == (None, "ended", "OOMKilled")
    assert is_intact(fleet)


def test_a_declared_row_stays_and_is_ended_in_each_halt_until_a_process_takes_it_up(fleet, enrol, clock):
    declared = declare(actor=fleet.owner, worker_id="cron", scope="fleet/a")
    row = enrol("cron", declared.secret, instance="first", process="one")
    fleet.end(row, "Completed")
    assert fleet.verdict(row) == "running"
    record = fleet.pause()
    assert Incident(Authority(fleet.owner), record.stop_epoch).workers[0].end.reason == "Completed"
    clock.shift(1000)
    assert fleet.verdict(row) == "ended"
    assert enrol("cron", declared.secret, instance="second", process="two").pk == row.pk
    assert (fleet.verdict(row), fleet.row(row).witness_wrong_at) == ("waiting", None)
    assert is_intact(fleet)


def test_a_fenced_worker_that_was_busy_is_fenced_once_it_is_seen_to_end(fleet, vault):
    worker = fleet.enrol()
    fleet.pause()
    fleet.ack(worker, stopped=False)
    fleet.fence(worker)
    assert fleet.verdict(worker) == "draining"
    fleet.end(worker)
    assert fleet.verdict(worker) == "fenced"
    fleet.resume()
    assert fleet.verdict(worker) is not None


@pytest.mark.parametrize("halted_first", [True, False])
@pytest.mark.parametrize("call", ["feed", "gate", "acks", "enrol"])
def test_a_worker_that_is_heard_from_again_is_back_and_its_witness_wrong(fleet, api, enrol, clock, call, halted_first):
    row = enrol(instance="i", process="p")
    if halted_first:
        fleet.pause()
    fleet.end(row)
    if not halted_first:
        fleet.pause()
    clock.shift(3)
    if call == "enrol":
        assert enrol(token=row.secret, instance="i", process="p").pk == row.pk
    else:
        body = {"worker_id": "worker", "enforced_epoch": 0, "believes_stopped": False} if call == "acks" else None
        assert api("POST" if body else "GET", f"/{call}", row.secret, body).status_code != 401
    shown = api("GET", f"/workers/{row.pk}", fleet.secret_of(fleet.owner)).json()
    assert (shown["verdict"], shown["ended"], bool(shown["witness_wrong_at"])) == ("waiting", None, True)
    assert is_intact(fleet)


def test_a_call_that_was_on_its_way_when_the_process_died_does_not_bring_it_back(fleet, api, clock):
    worker = fleet.enrol()
    fleet.pause()
    fleet.end(worker)
    clock.shift(1)
    assert (api("GET", "/feed", worker.secret).status_code, fleet.verdict(worker)) == (401, "ended")


def test_evidence_outranks_a_witness_and_a_second_witness_settles_nothing(fleet, clock):
    worker = fleet.enrol()
    fleet.pause()
    clock.shift(5)
    fleet.end(worker)
    fleet.observe({"at": timezone.now()})
    assert fleet.verdict(worker) == "ended"
    clock.shift(5)
    fleet.observe()
    assert (fleet.verdict(worker), bool(fleet.row(worker).witness_wrong_at)) == ("contradicted", True)
    fleet.end(worker)
    assert fleet.verdict(worker) == "contradicted"


def test_a_row_that_is_seen_to_act_before_the_halt_is_not_ended_in_it(fleet, enrol, clock):
    row = enrol("worker", declare(actor=fleet.owner, worker_id="worker", scope="fleet/a").secret, instance="i")
    fleet.end(row)
    clock.shift(10)
    fleet.observe()
    clock.shift(10)
    fleet.pause()
    assert fleet.verdict(row) == "waiting"


def test_the_end_of_a_process_is_not_held_against_the_one_that_has_taken_up_its_row(fleet, enrol, say_ended):
    row = enrol(instance="kept in the state folder", process="old")
    fleet.pause()
    assert enrol(token=row.secret, instance="kept in the state folder", process="new").pk == row.pk
    assert (say_ended(row, process="old"), fleet.verdict(row)) == (409, "waiting")
    assert [each.effect for each in Interruption.objects.all()] == ["unknown"]
    assert (say_ended(row, process="new"), fleet.verdict(row)) == (200, "ended")
    enrol(token=row.secret, instance="kept in the state folder", process="third")
    assert (fleet.verdict(row), fleet.row(row).witness_wrong_at) == ("waiting", None)


def test_a_workers_token_is_witness_only_for_itself_its_children_and_its_predecessor(fleet, enrol, say_ended):
    earlier = enrol(instance="1", process=f"{HOST}:1:1")
    others = [
        enrol("another name", instance="2", process=f"{HOST}:2:1"),
        enrol(instance="3", process=f"{'b' * 32}:1:1"),
        enrol(instance="4"),
        enrol(token=fleet.join_token()[1], scope="fleet/a", instance="5", process=f"{HOST}:5:1"),
    ]
    witness = enrol(instance="6", process=f"{HOST}:6:1")
    child = enrol("child", witness.secret)
    others += [enrol("grandchild", child.secret), enrol(instance="7", process=f"{HOST}:7:1")]
    assert witness.predecessors == [{"id": earlier.pk, "process": f"{HOST}:1:1"}]
    assert {say_ended(row, witness.secret) for row in others} | {say_ended(witness, child.secret)} == {403}
    assert [say_ended(row, witness.secret) for row in (earlier, child, witness)] == [200] * 3


def test_an_observer_is_witness_only_in_its_scope_and_sees_only_its_pods(fleet, api, enrol, observer, say_ended):
    place = {"instance": "i", "process": "p", "pod_uid": " ABC "}
    ours, theirs = enrol(**place), enrol(token=fleet.join_token("fleet/b")[1], **place)
    enrol("in no pod", instance="j", process="q")
    assert [each["id"] for each in api("GET", "/processes", observer).json()["results"]] == [ours.pk]
    assert [each["id"] for each in api("GET", "/processes?pod_uid=x,Abc", observer).json()["results"]] == [ours.pk]
    assert (say_ended(theirs), say_ended(ours), say_ended(ours)) == (404, 200, 200)
    assert api("GET", "/processes", observer).json()["results"] == []


def test_a_parents_end_says_nothing_of_its_children(fleet, enrol):
    parent = enrol("parent")
    child = enrol("child", parent.secret)
    fleet.end(parent)
    fleet.pause()
    assert (fleet.verdict(parent), fleet.verdict(child)) == (None, "waiting")


def test_an_ended_gateway_holds_no_agent_and_stays_until_it_is_retired(fleet):
    gateway, agent = fleet.gateway(), fleet.agent()
    fleet.report(gateway, open=1, at_provider=1)
    fleet.end(gateway)
    fleet.gateway("its successor")
    fleet.stop()
    fleet.report(Worker.objects.get(worker_id="its successor"))
    fleet.sweep()
    assert (fleet.verdict(gateway), fleet.verdict(agent)) == ("ended", "waiting")
    fleet.resume()
    assert fleet.verdict(gateway) == "running"


def test_no_process_ends_an_agent_or_an_installation(fleet, enrol, say_ended):
    agent, installation = fleet.agent(scope="fleet/a"), enrol()
    fleet.pause()
    fleet.ack(installation, stopped=False, counts={"waiting": 3})
    assert (say_ended(agent), say_ended(installation)) == (409, 409)


def test_an_upstream_that_does_not_know_the_verdict_is_told_of_a_claim(fleet, upstream):
    link, worker = fleet.follow(upstream), fleet.enrol()
    fleet.pause()
    fleet.end(worker)
    old, new = report_of(link).counts, report_of(link, ["held", "ended"]).counts
    assert ("ended" in old, old["claimed"], new["ended"], new["claimed"]) == (False, 1, 1, 0)


def test_a_restore_forgets_the_ends_on_the_roster_since_their_rows_may_have_been_taken_up(fleet):
    worker = fleet.enrol()
    fleet.pause()
    fleet.end(worker)
    recheck_workers(timezone.now())
    assert (fleet.verdict(worker), is_intact(fleet)) == ("waiting", True)


@pytest.mark.parametrize("forged", ["end", "reason", "return"])
def test_verifying_finds_an_end_that_nobody_saw(fleet, api, clock, forged):
    worker = fleet.enrol()
    if forged != "end":
        fleet.end(worker)
    if forged == "return":
        clock.shift(3)
        api("GET", "/feed", worker.secret)
    change = {"ended_reason": "Completed"} if forged == "reason" else {"ended_at": timezone.now()}
    Worker.objects.filter(pk=worker.pk).update(**change)
    assert not is_intact(fleet)
