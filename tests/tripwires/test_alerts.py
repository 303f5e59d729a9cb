import pytest

from fleetcontrol.models import Delivery, Entry, Record
from fleetcontrol.tripwires.alerts import STORM
from fleetcontrol.validation.refusals import Conflict
from tests.tripwires.conftest import halts, latest

START = "2026-11-03T09:59:00.123Z"
# The shape that Grafana's documentation gives for its webhook.
GRAFANA = {
    "receiver": "fleetcontrol",
    "status": "firing",
    "orgId": 1,
    "alerts": [
        {
            "status": "firing",
            "labels": {"alertname": "Refunds", "grafana_folder": "agents", "fleetcontrol_scope": "fleet/b"},
            "annotations": {"description": "Over 40 refunds in a minute"},
            "startsAt": "2026-11-03T11:59:00.157076+02:00",
            "endsAt": "0001-01-01T00:00:00Z",
            "generatorURL": "https://grafana.example.com/alerting/1afz29v7z/edit",
            "fingerprint": "c6eadffa33fcdf37",
            "silenceURL": "https://grafana.example.com/alerting/silence/new",
            "dashboardURL": "",
            "panelURL": "",
            "values": {"B": 44.2, "C": 1},
        }
    ],
    "groupLabels": {},
    "commonLabels": {"grafana_folder": "agents"},
    "commonAnnotations": {},
    "externalURL": "https://grafana.example.com/",
    "version": "1",
    "groupKey": "{}:{}",
    "truncatedAlerts": 0,
    "title": "[FIRING:1] Refunds",
    "state": "alerting",
    "message": "**Firing**",
}


def alert(name="Spend", status="firing", start=START, **labels):
    labels = {"alertname": name} | {f"fleetcontrol_{key}": value for key, value in labels.items()}
    return {"status": status, "labels": labels, "startsAt": start, "fingerprint": str(labels)}


@pytest.fixture
def send(fleet, api):
    secret = fleet.secret_of(fleet.person("responder"))

    def send(*alerts, scope="fleet/a", expect=200, **body):
        answer = api("POST", f"/alerts?scope={scope}", secret, {"version": "4", "alerts": alerts} | body)
        assert answer.status_code == expect, answer.content
        return answer.json()

    return send


def test_grafanas_webhook_pauses_the_scope_in_its_label_with_no_warning(send):
    answer = send(**GRAFANA)
    assert (halts(), "warnings" in answer) == ([("fleet/b",)], False)
    [record] = answer["records"]
    assert record["reason"] == "An alert is firing: Refunds: Over 40 refunds in a minute."
    assert record["authority_ref"] == "role:responder@fleet"


def test_one_firing_pauses_once_even_after_a_resume_and_its_resolution_resumes_nothing(fleet, send):
    send(alert(), alert())
    assert send(alert(status="resolved"))["resolved"] == 1
    assert halts() == [("fleet/a",)]
    fleet.resume("fleet/a")
    entries = Entry.objects.count()
    repeats = [alert(), alert(start="2026-11-03T10:59:00.123+01:00"), alert(status="resolved")]
    assert (send(*repeats)["repeated"], halts(), Entry.objects.count()) == (3, [], entries)
    send(alert(start="2026-11-03T12:00:00Z"))
    assert halts() == [("fleet/a",)]


def test_a_worker_in_a_label_is_paused_alone(fleet, send):
    named, other = fleet.enrol("crawler", "fleet/a/eu"), fleet.enrol("other", "fleet/a")
    send(alert(worker=" crawler ", scope="Fleet/A/"))
    assert (halts(), fleet.verdict(named), fleet.verdict(other)) == ([("fleet/a", "crawler")], "waiting", "running")


@pytest.mark.parametrize(
    ("labels", "why", "paused"),
    [
        ({"scope": "fleet/nowhere"}, "no scope 'fleet/nowhere'", ["fleet/a"]),
        ({"scope": "not a name!"}, "no scope 'not a name!'", ["fleet/a"]),
        ({"scope": "*"}, "no scope '*' that this token may pause", ["fleet/a"]),
        ({"worker": "ghost"}, "no worker 'ghost' in 'fleet/a'", ["fleet/a"]),
        ({"worker": "ghost", "scope": "fleet/b"}, "no worker 'ghost' in 'fleet/b'", ["fleet/a", "fleet/b"]),
    ],
)
def test_an_alert_that_names_something_unknown_pauses_the_scope_in_the_url_and_says_why(send, labels, why, paused):
    answer = send(alert(**labels))
    assert halts() == [(name,) for name in paused]
    assert why in answer["warnings"][0]
    assert all(why in record["reason"] for record in answer["records"])


def test_an_alert_with_nothing_usable_in_it_still_pauses_and_a_body_that_is_none_is_refused(fleet, send):
    for listed in (None, "firing", [1]):
        assert list(send(alerts=listed, expect=400)["errors"]) == ["alerts"]
    send(alert(), scope="", expect=400)
    send(alert(), scope="fleet/c", expect=404)
    assert (send()["records"], halts()) == ([], [])
    send({"labels": ["\ud800"], "annotations": 3, "startsAt": {}, "status": None}, {"labels": {"\0": "\ud800"}})
    assert halts() == [("fleet/a",)]


def test_alerts_that_the_sender_left_out_pause_the_scope_in_the_url_once(fleet, send):
    send(alert(scope="fleet/b"), truncatedAlerts=40)
    assert sorted(halts()) == [("fleet/a",), ("fleet/b",)]
    fleet.resume("fleet/a")
    send(alert(scope="fleet/b"), truncatedAlerts=41)
    assert halts() == [("fleet/b",)]


@pytest.mark.parametrize("per_message", [1000, 25])
@pytest.mark.parametrize("label", [None, "worker", "scope"])
def test_a_storm_of_a_thousand_alerts_makes_few_records_and_few_messages_and_misses_nobody(
    fleet, send, receiver, label, per_message
):
    fleet.channel(receiver.url())
    fleet.crowd(1000, "fleet/a")
    alerts = [alert(f"Spend{number}", **{label: f"crowd-{number}"} if label else {}) for number in range(1000)]
    for start in range(0, 1000, per_message):
        send(*alerts[start : start + per_message])
    assert 1 <= Record.objects.count() == Delivery.objects.count() <= STORM + 1
    assert halts()[-1] == ("fleet/a",)
    assert len(latest().reason) < 600


def test_a_storm_outside_the_scope_in_the_url_pauses_the_scope_that_it_names(fleet, send):
    fleet.crowd(20, "fleet/b")
    for number in range(20):
        send(alert(scope="fleet/b", worker=f"crowd-{number}"))
    assert halts() == [*(("fleet/b", f"crowd-{number}") for number in range(STORM)), ("fleet/b",)]


@pytest.mark.parametrize("state", ["pause", "stop"])
def test_a_new_alert_calls_off_a_resume_that_waits_for_its_second_owner(fleet, send, state):
    fleet.scope("fleet/c", owners_to_resume=2), fleet.publish(state, "fleet/c")
    request = fleet.resume("fleet/c")
    send(alert(), scope="fleet/c")
    request.refresh_from_db()
    assert (request.status, fleet.standing("fleet/c").state) == ("called_off", state)


def test_a_storm_that_falls_on_a_stopped_scope_calls_off_its_resume_too(fleet, send):
    fleet.scope("fleet/c", owners_to_resume=2)
    below = [fleet.scope(f"fleet/c/{number}").name for number in range(STORM + 1)]
    for name in below[:-1]:
        send(alert(scope=name), scope="fleet/c")
    fleet.stop("fleet/c")
    request = fleet.resume("fleet/c")
    assert send(alert(scope=below[-1]), scope="fleet/c")["records"] == []
    request.refresh_from_db()
    assert request.status == "called_off"


@pytest.mark.parametrize("named", [{}, {"worker": "w"}])
def test_an_alert_during_someone_elses_pause_is_not_resumed_with_it_unawares(fleet, send, named):
    worker, only = fleet.enrol("w", "fleet/a"), {"workers": ["w"]} if named else None
    deploy = fleet.pause("fleet/a", only=only)
    assert [len(send(alert(name, **named))["records"]) for name in ("Spend", "Loops")] == [1, 0]
    with pytest.raises(Conflict):
        fleet.resume("fleet/a", only=only, seen_epoch=deploy.pk)
    assert fleet.feed(worker).state == "pause"
