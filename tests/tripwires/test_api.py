import json

import pytest

from fleetcontrol.models import Count, Entry, Record
from fleetcontrol.tripwires import alarms
from fleetcontrol.tripwires.reports import take_reports
from fleetcontrol.workers.usage import UseReport
from tests.tripwires.conftest import halts, latest

WIRE = {"scope": "fleet", "measure": "usd", "limit": 2.5, "per_seconds": 60}


@pytest.fixture
def admin(fleet):
    return fleet.secret_of(fleet.owner)


def test_a_tripwire_is_added_once_listed_with_its_figure_and_removed(fleet, api, admin):
    made = api("POST", "/tripwires", admin, WIRE).json()
    typed = WIRE | {"scope": " Fleet/", "measure": "USD ", "limit": "2.50", "each": "Scope", "kind": None}
    assert api("POST", "/tripwires", admin, typed).json() == made
    assert made.items() >= (WIRE | {"each": "scope", "then": "pause", "figure": None}).items()
    fleet.use(fleet.enrol(), usd_micros=1_250_000, unpriced=1)
    [listed] = api("GET", "/tripwires", admin).json()["results"]
    assert (listed["figure"], listed["unpriced"]) == (1.25, 1)
    assert api("GET", "/tripwires", fleet.secret_of(fleet.person("auditor", "fleet/a"))).json()["results"] == []
    assert [api("DELETE", f"/tripwires/{made['id']}", admin).status_code for _ in range(2)] == [204, 404]


def test_a_bad_tripwire_is_refused_by_its_field(api, admin):
    faults = [{"limit": each} for each in (0, -1, "inf", "nan", "many", True, None, 1e300, 10**400)]
    faults += [{"per_seconds": each} for each in (0, -5, 0.5, 10**9)]
    faults += [{"measure": "euros"}, {"kind": "send"}, {"each": "fleet"}, {"then": "stop"}, {"limits": 3}]
    faults += [{"kind": "mail", "measure": "actions"}, {"limit": 2.5, "measure": "tokens"}]
    for fault in faults:
        answer = api("POST", "/tripwires", admin, WIRE | fault)
        assert (answer.status_code, list(answer.json()["errors"])) == (400, list(fault)[:1]), fault


def test_a_report_with_a_negative_infinite_or_non_numeric_amount_is_refused_whole(fleet, api):
    worker = fleet.enrol()
    for amounts in ("[0, -1]", "[5, 4]", "[0, Infinity]", "[0, 1e999]", '[0, "3"]', "[0, 1.5]", "[0, null]", "7"):
        body = f'{{"instance": "a", "counts": {{"requests": [0, 1], "tokens": {amounts}}}}}'
        assert api("POST", "/usage", worker.secret, body.encode()).status_code == 400, amounts
    assert not Count.objects.exists()
    counts = {"requests": [0, 1], "of_a_later_release": [0, 1], "repeats:a\u0000#1": [0, 1]}
    assert api("POST", "/usage", worker.secret, {"instance": "a", "counts": counts}).status_code == 201
    assert [each.name for each in Count.objects.all()] == ["requests"]


def test_the_pace_of_reports_follows_the_tripwires_and_the_size_of_the_fleet(fleet):
    def receipt(*rows):
        return json.loads(take_reports([(pk, UseReport("a", {})) for pk in rows])[0])

    worker = fleet.enrol(scope="fleet/a")
    fleet.tripwire("tokens", 5, scope="fleet/b")
    assert receipt(worker.pk) == {"stored": True, "within_seconds": 2, "sooner_at": {}}
    for terms in (("actions", 200), ("actions", 4000), ("usd", 1, 40)):
        fleet.tripwire(*terms)
    sooner_at = {"actions": 50, "usd_micros": 250_000}
    assert receipt(worker.pk) == {"stored": True, "within_seconds": 0.25, "sooner_at": sooner_at}
    fleet.crowd(500)
    assert receipt(*type(worker).objects.values_list("pk", flat=True))["within_seconds"] == 20


def alarm(api, worker, **body):
    return api("POST", "/workers/me/alarm", worker.secret, {"reason": "I am looping"} | body)


def child_of(api, parent, worker_id):
    made = api("POST", "/workers", parent.secret, {"worker_id": worker_id}).json()
    row = type(parent).objects.get(pk=made["id"])
    row.secret = made["token"]
    return row


def test_an_alarm_pauses_that_worker_and_its_descendants_and_calls_a_person_once(fleet, api, receiver):
    fleet.channel(receiver.url())
    parent, bystander = fleet.enrol("parent"), fleet.enrol("bystander")
    grandchild = child_of(api, child := child_of(api, parent, "child"), "grandchild")
    answers = [alarm(api, child, id=name, reason="<@everyone> I am looping").json() for name in ("a", "a", "b")]
    assert answers == [{"stop_epoch": latest().pk}] * 3
    verdicts = [fleet.verdict(each) for each in (parent, bystander, child, grandchild)]
    assert verdicts == ["running", "running", "waiting", "waiting"]
    fleet.sweep()
    [message] = receiver.taken(event="worker.alarmed")
    assert "<@" not in message["text"]

    fleet.resume(only={"workers": ["child"]})
    assert (alarm(api, child, id="a").json(), halts()) == (answers[0], [])
    alarm(api, child, id="c", reason="")
    assert halts() == [("fleet", "child")]


def test_a_worker_cannot_halt_another_by_taking_its_name(fleet, api, receiver):
    fleet.channel(receiver.url())
    fleet.enrol("victim")
    fleet.enrol("below", "fleet/a")
    for impostor in (child_of(api, fleet.enrol("rogue"), "victim"), fleet.enrol("below"), fleet.gateway()):
        answer = alarm(api, impostor).json()
        assert (answer["stop_epoch"], len(answer["warnings"])) == (None, 1)
    fleet.sweep()
    assert (halts(), receiver.events()) == ([], ["worker.alarmed"] * 3)


def test_a_flood_of_alarms_is_put_off_and_keeps_no_other_scope_from_raising_one(fleet, api, clock, monkeypatch):
    monkeypatch.setattr(alarms, "MOST_ALARMS", 2)
    workers = [fleet.enrol(f"w{number}", "fleet/a") for number in range(3)] + [fleet.enrol("w", "fleet/b")]
    assert [alarm(api, each).status_code for each in workers] == [201, 201, 429, 201]
    clock.shift(601)
    assert alarm(api, workers[2]).status_code == 201
    assert Record.objects.count() == Entry.objects.filter(action="worker.alarmed").count() == 4
