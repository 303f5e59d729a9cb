"""Whole stories of halts that reach part of a scope."""

import json

import pytest

from fleetcontrol.epochs.only import Only
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Escalation, Fence, Record
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.reports.incident import Incident
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.verdicts.fence_plan import plan_now
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.enrolment import Application, declare, enrol_from
from fleetcontrol.workers.gateways import GatewayFeed

BAD, GOOD = {"version": "1.4.2"}, {"version": "1.4.3"}
THE_BAD, SENDING = {"labels": BAD}, {"kinds": ["send"]}


@pytest.fixture
def pair(fleet):
    return fleet.enrol("bad", labels=BAD, instance="a"), fleet.enrol("good", labels=GOOD)


@pytest.fixture
def call(fleet, api):
    secret = fleet.secret_of(fleet.owner)
    return lambda method, path, **body: api(method, path, secret, body or None)


@pytest.fixture
def pause(call):
    return lambda only, **body: call(
        "POST", "/epochs", **{"scope": "fleet", "state": "pause", "reason": "r", "only": only} | body
    )


def report(fleet, record):
    incident = Incident(Authority(fleet.owner), record.stop_epoch)
    return {row.worker_id: row.verdict for row in incident.workers}, incident.goes_on


def restart(fleet, worker, labels):
    enrol_from(actor=fleet.row(worker), application=Application(worker.secret, "bad", instance="a", labels=labels))


def test_only_the_reached_worker_is_missed_paged_about_and_reported(fleet, pair, after, hook, receiver):
    hook()
    record = fleet.pause(only=THE_BAD)
    after(601)
    assert list(map(fleet.verdict, pair)) == ["overdue", "running"]
    assert receiver.taken(event="epoch.published")[0]["title"] == (
        "fleet (only workers with version=1.4.2) was paused by ops-lead"
    )
    [page] = receiver.taken(event="escalation.paged")
    assert [each["worker_id"] for each in page["data"]["workers"]] == ["bad"]
    fleet.resume(only=THE_BAD), after()
    assert Escalation.objects.get().closed_at
    fleet.ack(pair[0]), fleet.pause(), fleet.ack(pair[0])
    assert report(fleet, record) == ({"bad": "overdue"}, False)
    assert not verify(Authority(fleet.owner)).findings


def test_a_deadline_missed_in_a_narrow_halt_that_no_sweep_saw_is_told(fleet, pair, clock, after, hook, receiver):
    hook()
    fleet.pause(only=THE_BAD), clock.shift(301), fleet.resume(only=THE_BAD), after()
    assert [each["worker_id"] for each in receiver.taken(event="workers.overdue")[0]["data"]["workers"]] == ["bad"]


def test_a_narrow_halt_outlasts_a_resume_of_the_whole_scope_and_needs_its_own_epoch(fleet, pair):
    fleet.pause(only=THE_BAD), (whole := fleet.pause()), fleet.resume()
    assert list(map(fleet.verdict, pair)) == ["waiting", "running"]
    with pytest.raises(Conflict, match="only workers with version"):
        fleet.resume(only=THE_BAD, seen_epoch=whole.stop_epoch)
    assert report(fleet, whole) == ({"bad": "waiting", "good": "waiting"}, True)


@pytest.mark.parametrize(("first", "second"), [(THE_BAD, None), (None, THE_BAD), (SENDING, THE_BAD)])
def test_handing_a_worker_from_one_halt_to_another_hides_no_lie_and_moves_no_deadline(fleet, clock, first, second):
    liar, silent = fleet.enrol("liar", labels=BAD), fleet.enrol("silent", labels=BAD)
    fleet.pause(only=first), fleet.ack(liar), clock.shift(10)
    fleet.observe({"worker_id": "liar", "kind": "send"}), clock.shift(280)
    fleet.pause(only=second), fleet.resume(only=first), fleet.ack(liar), clock.shift(11)
    assert (fleet.verdict(liar), fleet.verdict(silent)) == ("contradicted", "overdue")


def test_a_late_starter_gets_its_own_time_and_a_tokens_labels_win(fleet, clock):
    token = add_scope_token(actor=fleet.owner, kind="join", scope="fleet", labels={" Version ": "1.4.2"})
    fleet.pause(only=THE_BAD), clock.shift(1000)
    late = fleet.enrol("late", token=token, labels=GOOD)
    assert (late.labels, fleet.verdict(late)) == (BAD, "waiting")
    clock.shift(301)
    assert fleet.verdict(late) == "overdue"


def test_a_worker_that_restarts_with_the_fix_runs_and_stays_in_the_report(fleet, pair):
    record = fleet.pause(only=THE_BAD)
    restart(fleet, pair[0], GOOD)
    assert (fleet.feed(pair[0]).state, fleet.feed(pair[0]).stop_epoch) == ("run", record.stop_epoch)
    assert report(fleet, record) == ({"bad": "running"}, True)
    # A guard of the first release obeys the pause that it remembers until a higher epoch comes.
    assert fleet.resume(only=THE_BAD).stop_epoch == fleet.feed(pair[0]).stop_epoch > fleet.feed(pair[1]).stop_epoch
    assert report(fleet, record) == ({"bad": "running"}, False)


def test_a_report_keeps_a_worker_that_has_had_other_labels_since(fleet, pair):
    record = fleet.pause(only=THE_BAD)
    fleet.ack(pair[0]), fleet.resume(only=THE_BAD), restart(fleet, pair[0], GOOD)
    assert report(fleet, record) == ({"bad": "claimed"}, False)


@pytest.mark.parametrize(
    ("only", "said", "verdict"),
    [
        (SENDING, {}, "claimed"),
        (SENDING, {"kind": "spend"}, "claimed"),
        (SENDING, {"kind": "send"}, "contradicted"),
        ({"tools": ["Mail"]}, {"kind": "send", "tool": "search"}, "claimed"),
        ({"tools": ["Mail"]}, {"tool": "mail"}, "contradicted"),
        ({"side_effects": True}, {"kind": "write", "effect": False}, "claimed"),
        ({"side_effects": True}, {"kind": "write"}, "contradicted"),
        ({"side_effects": True}, {"effect": True}, "contradicted"),
    ],
)
def test_under_a_pause_of_some_actions_only_those_are_evidence_and_the_gate_is_none(fleet, clock, only, said, verdict):
    worker = fleet.enrol()
    fleet.pause(only=only), fleet.lie(worker), clock.shift(10), fleet.observe(said)
    assert fleet.verdict(worker) == verdict


def test_a_claim_about_some_actions_neither_answers_for_a_whole_pause_nor_accuses(fleet, clock):
    worker = fleet.enrol()
    fleet.pause(only=SENDING), fleet.ack(worker), clock.shift(10), fleet.pause(), clock.shift(10)
    fleet.observe({"kind": "spend"})
    assert fleet.verdict(worker) == "waiting"


def test_vouching_ends_when_more_actions_are_barred(fleet):
    worker = fleet.enrol()
    fleet.pause(only=SENDING), fleet.attest(worker)
    assert fleet.verdict(worker) == "attested"
    fleet.pause()
    assert fleet.verdict(worker) == "waiting"
    fleet.attest(worker), fleet.stop(), fleet.pause(only={"tools": ["mail"]})
    assert fleet.verdict(worker) == "attested"
    fleet.resume(), fleet.pause()
    assert fleet.verdict(worker) == "waiting"


def test_a_lasting_ban_on_a_tool_keeps_neither_a_stops_fences_nor_its_report_open(fleet, vault, attach, run):
    worker = attach("a", fleet.enrol())
    fleet.pause(only={"tools": ["mail"]})
    stop = fleet.stop()
    fleet.ack(worker), run()
    assert vault.off == {"a"}
    fleet.resume(), run(1)
    later = fleet.enrol("later")
    fleet.pause(), fleet.resume()
    assert (vault.off, fleet.verdict(later)) == (set(), "waiting")
    assert report(fleet, stop) == ({"worker": "fenced"}, False)


def test_a_narrow_stop_takes_own_credentials_and_only_proposes_one_that_others_use(fleet, pair, vault, attach, run):
    attach("a", pair[0]), attach("b", pair[1]), attach("c")
    fleet.stop(only=THE_BAD), run()
    assert (vault.off, list(plan_now(roster_under("fleet")).proposed)) == ({"a"}, [pair[0]])
    assert (fleet.verdict(pair[1]), fleet.row(pair[1]).gate_closed_at) == ("running", None)
    fleet.resume(only=THE_BAD), run()
    assert vault.off == set()


@pytest.mark.parametrize(("labels", "off"), [(BAD, {"c"}), (None, set())])
def test_a_narrow_stop_takes_a_tokens_credential_only_if_it_reaches_all_who_could_join(fleet, vault, run, labels, off):
    token = add_scope_token(actor=fleet.owner, kind="join", scope="fleet", labels=labels)
    attach_credential(actor=fleet.owner, backend="vault", ref="c", token=token[0].pk)
    fleet.enrol(token=token, labels=BAD), fleet.stop(only=THE_BAD), run()
    assert vault.off == off


@pytest.mark.parametrize("state", ["pause", "stop"])
def test_resuming_all_but_the_culprit_gives_the_others_their_shared_credential_back(
    fleet, pair, vault, attach, run, state
):
    attach("a", pair[0]), attach("c"), fleet.stop(), run()
    fleet.publish(state, only=THE_BAD), run()
    assert vault.off == {"a", "c"}
    fleet.resume(), run(2)
    assert (vault.off, fleet.verdict(pair[1]), fleet.row(pair[1]).gate_closed_at) == ({"a"}, "running", None)
    fences = Fence.objects.count()
    fleet.resume(only=THE_BAD), run(2)
    assert (vault.off, Fence.objects.count()) == (set(), fences)
    assert not verify(Authority(fleet.owner)).findings


def test_a_credential_of_two_stopped_workers_comes_back_only_once_one_may_act(fleet, pair, vault, attach, run):
    for worker in [attach("c", each) for each in pair]:
        fleet.stop(only={"workers": [worker.worker_id]})
    run(), fleet.pause(only={"workers": ["good"]}), run(2)
    assert vault.off == {"c"}
    fleet.resume(only={"workers": ["good"]}), run(2)
    assert vault.off == set()


def test_a_narrow_stop_takes_nothing_that_a_child_shares_with_a_worker_that_goes_on(fleet, pair, vault, attach, run):
    child = enrol_from(actor=pair[0], application=Application(pair[0].secret, "child")).worker
    attach("a", pair[0]), attach("c", child), attach("c", pair[1])
    fleet.stop(only=THE_BAD), run(2)
    assert vault.off == {"a"}


def test_a_process_with_labels_of_its_own_keeps_those_that_its_row_was_declared_with(fleet):
    declared = declare(actor=fleet.owner, worker_id="bad", scope="fleet", labels={"team": "mail"} | BAD)
    (worker := declared.worker).secret = declared.secret
    fleet.pause(only={"labels": {"team": "mail"}}), restart(fleet, worker, GOOD)
    assert (fleet.feed(worker).state, fleet.row(worker).labels) == ("pause", {"team": "mail"} | GOOD)


def test_a_child_that_restarts_is_bound_by_the_labels_that_its_parent_has_now(fleet):
    parent = fleet.enrol("bad", labels=GOOD, instance="a")

    def start_child(process):
        application = Application(parent.secret, "child", instance="b", process=process)
        return enrol_from(actor=fleet.row(parent), application=application).worker

    child = start_child("host:1")
    fleet.pause(only=THE_BAD), restart(fleet, parent, BAD)
    assert start_child("host:2") == child
    assert (fleet.feed(child).state, fleet.verdict(child)) == ("pause", "waiting")


@pytest.mark.parametrize(
    ("only", "misses"),
    [
        ({"tools": ["mial"]}, True),
        ({"tools": ["mail"]}, False),
        ({"workers": ["crawler", "mailr"]}, True),
        ({"workers": ["crawler", "mailer"]}, False),
    ],
)
def test_one_mistyped_name_is_no_all_clear_in_any_scope_that_the_halt_reaches(fleet, call, only, misses):
    workers = {"search": fleet.enrol("crawler", "fleet/a"), "mail": fleet.enrol("mailer", "fleet/b")}
    record = fleet.pause(only=only)
    for tool, worker in workers.items():
        fleet.ack(worker, tools=[tool])
    for scope in ("fleet", "fleet/a"):
        assert call("GET", f"/reconciliation?scope={scope}").json()["fitting_nobody"] == [record.stop_epoch] * misses


def test_a_silent_worker_is_fenced_at_the_escalation_of_a_narrow_pause(fleet, pair, vault, attach, run):
    change_settings(actor=fleet.owner, scope="*", settings={"lease_seconds": 2})
    attach("a", pair[0]), attach("b", pair[1])
    fleet.pause(only={"workers": ["bad"]}, ack_within_seconds=1, escalate_after_seconds=3), run(5)
    assert (vault.off, fleet.verdict(pair[0])) == ({"a"}, "fenced")


def test_a_worker_that_no_halt_reaches_can_leave_during_one(fleet, pair, api):
    fleet.pause(only=THE_BAD)
    assert [api("DELETE", "/workers/me", each.secret).status_code for each in pair] == [204, 204]
    assert list(map(fleet.verdict, pair)) == ["claimed", None]


def test_an_agent_is_held_by_its_labels_while_its_gateway_and_the_others_run(fleet):
    gateway, bad, good = fleet.gateway(), fleet.agent("bad", labels=BAD), fleet.agent("good")
    fleet.pause(only=THE_BAD), fleet.pause(only=SENDING | {"workers": ["good"]}), fleet.report(gateway)
    assert list(map(fleet.verdict, (gateway, bad, good))) == ["running", "held", "held"]
    states = [[each["state"] for each in GatewayFeed.of(gateway, understands=able).agents] for able in (True, False)]
    assert states == [["pause", "run"], ["pause", "pause"]]


def test_a_schedule_takes_only_and_loosens_no_narrow_stop(fleet, pair, after):
    orders = [fleet.schedule(10, only=Only.parse(only)) for only in (THE_BAD, {"workers": ["good"]})]
    fleet.stop(only={"workers": ["good"]}), after(10)
    assert [each.refresh_from_db() or each.status for each in orders] == ["published", "skipped"]
    assert [fleet.feed(each).state for each in pair] == ["pause", "stop"]


def test_a_scope_with_a_narrow_halt_cannot_be_retired(fleet):
    fleet.pause("fleet/b", only=THE_BAD)
    with pytest.raises(Conflict, match="is halted"):
        retire_scope(actor=fleet.owner, scope="fleet/b")


@pytest.mark.parametrize(
    ("only", "cause"),
    [
        ({}, "names nothing"),
        ({"side_effects": False}, "names nothing"),
        ("bad", "Give an object"),
        ({"label": BAD}, "Did you mean 'labels'"),
        ({"workers": "bad"}, "give a list"),
        ({"workers": []}, "give a list"),
        ({"workers": [" "]}, "blank"),
        ({"workers": ["w"] * 1001}, "1,000"),
        ({"labels": {"version": 1.4}}, "object of texts"),
        ({"labels": {"version": ""}}, "needs a key and a value"),
        ({"kinds": ["sned"]}, "Did you mean 'send'"),
        ({"side_effects": "yes"}, "give true"),
    ],
)
def test_a_malformed_only_is_refused_with_its_cause(fleet, pause, only, cause):
    answer = pause(only)
    assert (answer.status_code, Record.objects.count()) == (400, 0)
    assert cause in answer.json()["errors"]["only"][0]


def test_a_stop_names_no_actions_and_spares_nobody(pause):
    assert [pause(SENDING, state="stop").status_code, pause(None, state="stop", spare_percent=5).status_code] == [
        400
    ] * 2


def test_an_only_typed_another_way_is_the_same_line(fleet, pause):
    worker = fleet.enrol(labels={"version": "RC1"})
    first = pause({"labels": {" VERSION": "rc1 "}, "kinds": ["Send", "write"]}).json()
    assert (first["only"], fleet.verdict(worker)) == (
        {"labels": {"version": "rc1"}, "kinds": ["send", "write"]},
        "waiting",
    )
    again = {"kinds": ["write", "send"], "labels": {"version": "RC1"}}
    assert "warnings" not in pause(again, state="run", seen_epoch=first["stop_epoch"]).json()
    assert fleet.verdict(worker) == "running"
    assert "nothing was resumed" in pause(again, state="run").json()["warnings"][0]


@pytest.mark.parametrize(
    ("only", "near"),
    [
        ({"labels": {"verison": "1.4.2"}}, "'version=1.4.2'"),
        ({"workers": ["Bad"]}, "'bad'"),
        ({"tools": ["send_emial"]}, "'send_email'"),
    ],
)
def test_a_mistyped_name_goes_out_with_near_names_and_is_no_all_clear(fleet, pair, pause, call, only, near):
    fleet.ack(pair[0], stopped=False, tools=["send_email"])
    answer = pause(only)
    assert (answer.status_code, f"Did you mean {near}" in " ".join(answer.json()["warnings"])) == (201, True)
    fleet.ack(pair[0]), fleet.ack(pair[1])
    assert call("GET", "/reconciliation?scope=fleet").json()["fitting_nobody"] == [answer.json()["stop_epoch"]]


def test_a_pause_of_a_tool_that_an_agent_runs_without_the_gateway_is_no_all_clear(fleet, call):
    gateway, _ = fleet.gateway(), fleet.agent()
    record = fleet.pause(only={"tools": ["bash"]})
    fleet.report(gateway)
    assert call("GET", "/reconciliation?scope=fleet").json()["fitting_nobody"] == [record.stop_epoch]


def test_reconciliation_keeps_the_whole_scopes_state_and_counts_by_record(fleet, pair, call):
    labelled, sending = fleet.pause(only=THE_BAD), fleet.pause(only=SENDING)
    whole, part = (call("GET", f"/reconciliation?scope=fleet&epoch={each}").json() for each in ("", labelled.pk))
    assert [each["stop_epoch"] for each in whole["records"]] == [labelled.pk, sending.pk]
    assert (whole["state"], whole["expected"], whole["only_some_actions"], whole["fitting_nobody"]) == ("run", 2, 1, [])
    assert (part["expected"], [each["labels"] for each in part["results"]]) == (1, [BAD])


def test_a_poll_is_served_a_plain_pause_unless_it_says_that_it_understands(fleet, pair, api):
    fleet.pause(only=SENDING)
    plain, able = (
        json.loads(api("GET", f"/feed{query}", pair[0].secret).text) for query in ("", "?understands=actions")
    )
    assert (plain["state"], able["state"], able["records"][0]["only"]) == ("pause", "run", SENDING)
