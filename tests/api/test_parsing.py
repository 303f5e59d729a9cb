import json

import pytest

from fleetcontrol.api.gate import ObservedEvent
from fleetcontrol.models import Activity, Record
from fleetcontrol.scopes.tokens import add_scope_token
from tests.board.reading import url

STOP = b'{"scope": "fleet", "state": "stop", "reason": %s}'
EVENT = {"id": "1", "at": "2020-01-01T00:00:00Z", "action": "sent", "worker_id": "w"}


@pytest.fixture
def post(api, fleet):
    secret = fleet.secret_of(fleet.owner)
    return lambda path, body: api("POST", path, secret, body)


@pytest.fixture
def observe(api, fleet):
    _, secret = add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")
    return lambda *events: api("POST", "/activity", secret, {"events": events})


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        (rb'"a\u0000b"', "ab"),
        (rb'"cut short \ud83d"', "cut short"),
        ('"cut short 🔥'.encode()[:-1] + b'"', "cut short"),
        (b'"two\r\nlines\tfrom a shell"', "two\nlines\tfrom a shell"),
    ],
)
def test_a_stop_goes_out_whatever_characters_its_text_has(post, written, kept):
    record = post("/epochs", STOP % (written + b', "decision_ref": ' + written)).json()
    assert (record["state"], record["reason"], record["decision_ref"]) == ("stop", kept, kept)


def test_so_does_one_from_the_board(client, fleet):
    client.force_login(fleet.owner.user)
    client.post(url("publish", scope="fleet", state="stop"), {"reason": "a\x00b", "decision_ref": "INC\x001"})
    assert list(Record.objects.values_list("state", "reason", "decision_ref")) == [("stop", "ab", "INC1")]


def test_a_body_in_utf_16_is_read(post):
    assert post("/epochs", (STOP.decode() % '"é"').encode("utf-16")).json()["reason"] == "é"


def test_a_name_with_a_stray_byte_is_refused_and_not_made_into_another(post):
    assert list(post("/workers", b'{"scope": "fleet", "worker_id": "w\xff"}').json()["errors"]) == ["worker_id"]


@pytest.mark.parametrize("number", [b"NaN", b"-Infinity", b"1e999", b"9" * 101, b"9" * 5000, b'[{"a": NaN}]'], ids=len)
def test_a_number_that_no_reader_keeps_is_refused_by_field(post, number):
    assert post("/epochs", STOP % number).json()["errors"] == {"reason": ["Use a finite number of at most 100 digits."]}


@pytest.mark.parametrize(("depth", "status"), [(20, 201), (21, 400)])
def test_a_body_can_be_nested_20_deep(post, depth, status):
    more = b"[" * (depth - 1) + b"1" + b"]" * (depth - 1)
    assert post("/epochs", STOP % (b'"why", "more": ' + more)).status_code == status


def test_a_time_can_have_any_offset(post):
    order = {"scope": "fleet", "state": "stop", "reason": "why", "effective_at": "2999-01-02T00:00:00+23:59"}
    assert post("/schedules", order).json()["effective_at"] == "2999-01-01T00:01:00Z"


def test_an_acknowledgement_whose_text_was_cut_inside_a_character_is_stored(api, fleet):
    enrolled = api("POST", "/workers", fleet.join_token("fleet")[1], {"worker_id": "w"}).json()
    ack = {"worker_id": "w", "enforced_epoch": 0, "believes_stopped": False, "last_completed_action": "sent é"}
    cut = json.dumps(ack, ensure_ascii=False).encode().replace(b"\xa9", b"")
    assert api("POST", "/acks", enrolled["token"], cut).status_code == 201
    shown = api("GET", f"/workers/{enrolled['id']}", fleet.secret_of(fleet.owner)).json()
    assert shown["ack"]["last_completed_action"] == "sent"


def test_evidence_is_not_lost_for_a_character_in_its_action(observe):
    assert observe(EVENT | {"action": "se\x00nt\ud800"}).status_code == 201
    assert Activity.objects.get().action == "sent"


def test_too_many_events_are_refused_before_any_is_read(observe, monkeypatch):
    monkeypatch.setattr(ObservedEvent, "run_validation", lambda *_: pytest.fail("It read one."))
    assert list(observe(*[{}] * 5000).json()["errors"]) == ["events"]


def test_a_bad_event_is_named_by_its_place(observe):
    assert list(observe(EVENT, EVENT | {"at": "soon"}, None).json()["unread"]) == ["events.1.at", "events.2"]
