import csv
import io

import pytest

from fleetcontrol.models import DealtWith, Interruption
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.workers import interruptions


@pytest.fixture
def owner(fleet):
    return fleet.secret_of(fleet.owner)


@pytest.fixture
def tell(fleet, api):
    def tell(worker, *outcomes, **fields):
        ack = {"worker_id": worker.worker_id, "enforced_epoch": fleet.standing().stop_epoch, "believes_stopped": False}
        told = [{"task": "a task", "outcome": "failed"} | each for each in outcomes]
        ack |= {"seq": fleet.row(worker).highest_seq + 1, "outcomes": told} | fields
        assert api("POST", "/acks", worker.secret, ack).status_code == 201

    return tell


@pytest.fixture
def listed(api, owner):
    def listed(*names, query="", token=owner):
        rows = api("GET", f"/interruptions?{query}", token).json()["results"]
        return [tuple(each[name] for name in names) for each in rows]

    return listed


def test_unknown_effects_come_first_on_every_page(fleet, api, owner, tell, listed):
    worker = fleet.enrol()
    fleet.stop()
    tell(worker, *({"task": effect, "effect": effect} for effect in ("none", " Unknown ", "done", "no such effect")))
    assert listed("effect") == [("unknown",), ("unknown",), ("done",), ("none",)]
    assert "offset=3" in api("GET", "/interruptions?limit=3", owner).json()["next"]
    assert listed("task", query="offset=3") == listed("task", query="effect=NONE&scope=Fleet") == [("none",)]


def test_an_older_guards_failures_in_a_halt_are_unknown_and_no_others_are_listed(fleet, tell, listed):
    worker = fleet.enrol()
    tell(worker, {"task": "failed by itself"})
    fleet.stop()
    tell(worker, {"task": "finished", "outcome": "completed"}, {"task": "cut", "outcome": "canceled"})
    assert listed("task", "effect") == [("cut", "unknown")]


def test_a_worker_that_lists_effects_is_not_believed_that_it_had_none(fleet, tell, listed):
    tell(fleet.enrol(), {"effect": "none", "effects": ["send: mail"]})
    assert listed("effect", "stop_epoch") == [("unknown", None)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("agent", "proxy", "stands"),
    [("unknown", "unknown", "unknown"), ("none", "unknown", "unknown"), ("unknown", "done", "done")],
)
def test_a_call_that_two_have_seen_is_listed_once_and_never_as_less(fleet, tell, listed, agent, proxy, stands, order):
    told = [
        (fleet.enrol("agent", "fleet/a"), {"effect": agent, "call": "c", "ref": "run-7"}),
        (fleet.enrol("proxy", "fleet/b"), {"effect": proxy, "call": "c"}),
    ]
    fleet.stop()
    for worker, outcome in told[::order] * 2:
        tell(worker, outcome)
    assert (listed("effect", "ref"), Interruption.objects.count()) == ([(stands, "run-7")], 2)
    auditor = fleet.secret_of(fleet.person("auditor", "fleet/b"))
    assert listed("worker_id", "effect", "ref", token=auditor) == [("proxy", proxy, "")]
    assert ("none",) not in listed("effect", query="scope=fleet/a")


def test_what_a_process_said_as_it_died_does_not_speak_for_the_next_in_its_row(fleet, api, tell, listed):
    def start(process):
        body = {"worker_id": "worker", "instance": "a", "process": process}
        assert api("POST", "/workers", worker.secret, body).json()["id"] == worker.pk

    worker = fleet.enrol()
    start("host:1"), tell(worker, dying=True), start("host:2"), fleet.end(worker)
    assert listed("effect") == [("unknown",)]


def test_a_flood_is_bounded_and_crowds_out_no_unknown_effect(fleet, tell, listed, monkeypatch, clock):
    monkeypatch.setattr(interruptions, "MOST_IN_A_DAY", 3)
    worker = fleet.enrol()
    fleet.stop()
    for turn in range(3):
        tell(worker, *({"effect": "none", "call": f"{turn} {number}"} for number in range(5)))
    tell(worker, {"effect": "unknown", "effects": [str(number) for number in range(100)]})
    assert listed("effect", "action")[:2] == [("unknown", ""), ("none", "More, not listed")]
    assert (Interruption.objects.count(), listed("effects")[0][0][-1]) == (5, "and 80 more")
    clock.shift(86_401)
    tell(worker, {"effect": "none", "call": "the next day"})
    assert Interruption.objects.count() == 6


def test_a_witnessed_end_lists_what_the_worker_was_last_known_to_be_doing(fleet, tell, listed):
    running, draining, idle, dying = map(fleet.enrol, ("running", "draining", "idle", "dying"))
    tell(running, in_flight=[{"kind": "send", "description": "long over", "age": 1}])
    fleet.end(running, "OOMKilled")
    fleet.pause()
    tell(draining, in_flight=[{"kind": "send", "description": "the refund", "age": 1.5}])
    fleet.ack(idle)
    tell(dying, {"effect": "unknown", "action": "write: its own word"}, dying=True)
    for worker in draining, idle, dying:
        fleet.end(worker)
    assert sorted(listed("worker_id", "action", "effect")) == [
        ("draining", "send: the refund", "unknown"),
        ("dying", "write: its own word", "unknown"),
        ("running", "Whatever it had in flight, which it never told", "unknown"),
    ]


def test_an_owner_deals_with_one_and_a_weightier_word_on_it_is_listed_anew(fleet, api, owner, tell, listed):
    worker = fleet.enrol()
    tell(worker, {"effect": "none", "call": "c"})
    [(pk,)] = listed("id")
    for note in "ran it again", "a repeat":
        marked = api("POST", f"/interruptions/{pk}/dealt-with", owner, {"note": note}).json()
        assert (marked["dealt_with_by"], marked["note"]) == ("ops-lead", "ran it again")
    assert (listed("id", query="dealt_with=false"), listed("id", query="dealt_with=true")) == ([], [(pk,)])
    tell(worker, {"effect": "done", "call": "c"})
    assert listed("effect", query="dealt_with=false") == [("done",)]


def test_the_export_keeps_workers_text_as_text(fleet, api, owner, tell):
    hostile = {"task": "=cmd|'/c calc'!A1", "ref": "+1", "action": "a;@b", "effects": ["-2"], "reason": 'é,"\n=3'}
    tell(fleet.enrol("=worker"), {"effect": "none", "task": "plain"}, {"effect": "unknown", **hostile})
    body = b"".join(api("GET", "/interruptions/export", owner).streaming_content)
    first, second = csv.DictReader(io.StringIO(body.decode("utf-8-sig"), newline=""))
    cells = [first[name] for name in ("worker_id", *hostile)]
    assert cells == ["'=worker", "'=cmd|'/c calc'!A1", "'+1", "a;'@b", "'-2", "é,\"\n'=3"]
    assert second["task"] == "plain"


def test_the_report_has_those_of_its_halt_even_if_they_were_told_after_the_resume(fleet, api, owner, tell):
    worker = fleet.enrol()
    tell(worker, {"task": "before", "effect": "unknown"})
    epoch = fleet.stop().stop_epoch
    fleet.resume()
    tell(worker, {"task": "late", "effect": "done", "epoch": epoch}, {"task": "after", "effect": "unknown"})
    assert [each["task"] for each in api("GET", f"/epochs/{epoch}/report", owner).json()["interruptions"]] == ["late"]


def test_work_in_flight_is_cut_to_twenty_masked_and_never_costs_the_claim(fleet, api, owner, tell):
    worker, key = fleet.enrol(), "ghp_" + "a1" * 20
    fleet.pause()
    tell(worker, in_flight=[{"kind": "Send", "description": f"with {key}", "age": age} for age in (-1, 1e300) * 15])
    ack = api("GET", f"/workers/{worker.pk}", owner).json()["ack"]
    assert (len(ack["in_flight"]), ack["in_flight"][0]) == (
        20,
        {"kind": "send", "description": "with [masked]", "age": 0},
    )
    assert fleet.row(worker).ack.work_in_flight[1]["since"].year > 2000
    assert verify(Authority(fleet.owner)).intact


@pytest.mark.parametrize(
    ("model", "change"), [(Interruption, {"effect": "none"}), (DealtWith, {"by": "someone else"}), (DealtWith, None)]
)
def test_verifying_finds_one_that_was_altered(fleet, tell, drop_triggers, model, change):
    tell(fleet.enrol(), {"effect": "unknown", "effects": ["send: é"]})
    interruptions.deal_with(actor=fleet.owner, interruption=Interruption.objects.get().pk)
    assert verify(Authority(fleet.owner)).intact
    drop_triggers()
    model.objects.update(**change) if change else model.objects.all().delete()
    assert not verify(Authority(fleet.owner)).intact
