from datetime import timedelta

import pytest

from fleetcontrol.epochs.schedules import cancel_schedule
from fleetcontrol.models import Record, Schedule
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.validation.refusals import Conflict

ORDER = {"scope": " Fleet ", "state": "Pause", "reason": "end of day", "effective_at": "2026-11-03T19:00:00+01:00"}


def test_it_is_published_on_time_once_in_its_owners_name(fleet, clock):
    owner = fleet.person("owner")
    order = fleet.schedule(60, actor=owner, ack_within_seconds=7)
    revoke_grant(actor=fleet.owner, grant_id=order.grant_id)
    clock.shift(59), fleet.sweep()
    assert fleet.standing().state == "run"
    clock.shift(1), fleet.sweep(), fleet.sweep()
    record = Record.objects.get()
    assert (record.stop_owner, record.authority_ref) == ("owner", "role:owner@fleet")
    assert (record.issued_at, record.effective_at) == (order.issued_at, order.effective_at)
    assert record.ack_required_by == order.effective_at + timedelta(seconds=7)
    with pytest.raises(Conflict, match="already been published"):
        cancel_schedule(actor=fleet.owner, schedule_id=order.pk)


def test_those_missed_are_published_in_order_and_none_loosens(fleet, clock):
    fleet.schedule(30, "pause"), fleet.schedule(20, "stop"), fleet.schedule(10, "pause")
    clock.shift(60), fleet.sweep()
    assert [record.state for record in Record.objects.order_by("pk")] == ["pause", "stop"]
    assert Schedule.objects.order_by("pk").first().status == "skipped"


def test_the_api_makes_lists_and_calls_off_a_schedule(fleet, clock, api):
    secret, key = fleet.secret_of(fleet.owner), {"Idempotency-Key": "k"}
    made = api("POST", "/schedules", secret, ORDER, **key).json()
    assert (made["scope"], made["effective_at"]) == ("fleet", "2026-11-03T18:00:00Z")
    assert api("POST", "/schedules", secret, ORDER, **key).json() == made
    assert api("POST", "/schedules", secret, ORDER | {"state": "stop"}, **key).status_code == 422
    assert api("GET", "/schedules?scope=fleet/a", secret).json()["results"] == [made]
    assert api("DELETE", f"/schedules/{made['id']}", secret).status_code == 204
    assert api("GET", "/schedules", secret).json()["results"] == []
    clock.shift(86400), fleet.sweep()
    assert not Record.objects.exists()


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("state", "run", "Only a pause or a stop"),
        ("effective_at", "2026-11-03T09:00:00Z", "has passed"),
        ("effective_at", "2026-11-03T18:00:00", "no offset"),
    ],
)
def test_a_bad_order_is_refused(fleet, clock, api, field, value, cause):
    answer = api("POST", "/schedules", fleet.secret_of(fleet.owner), ORDER | {field: value})
    assert cause in answer.json()["errors"][field][0]


@pytest.mark.parametrize(("field", "limit"), [("reason", 2000), ("decision_ref", 200)])
def test_an_order_whose_text_grew_past_its_limit_by_masking_still_goes_out(fleet, clock, field, limit):
    order = fleet.schedule(10, **{field: " token=abcd".rjust(limit, "x")})
    clock.shift(10), fleet.sweep()
    assert getattr(Record.objects.get(), field) == getattr(order, field)
    assert fleet.standing().state == "pause"
