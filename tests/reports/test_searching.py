from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from django.utils.http import urlencode

from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.reports.history import parse_span
from fleetcontrol.validation.refusals import Invalid

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.fixture
def ask(fleet, api):
    def ask(path="/audit", reader=fleet.owner, **query):
        return api("GET", f"{path}?{urlencode(query)}", fleet.secret_of(reader)).json()

    return ask


def actions(answer):
    return [entry["action"] for entry in answer["results"]]


def test_each_filter_narrows_the_history(story, fleet, ask):
    fleet.stop("fleet/b", actor=fleet.person("owner", name="dana"), reason='100% "sure"')
    assert actions(ask(person=" Dana ")) == ["user.added", "grant.added", "epoch.published"]
    assert [each["subject"] for each in ask(state="RESUME")["results"]] == ["epoch:2"]
    for text in ("anbieter STÖRUNG", '"sure"', "0%"):
        assert actions(ask(text=text)) == ["epoch.published"]
    assert actions(ask(text="%%")) == []
    assert actions(ask(scope="fleet/a", state="pause")) == ["epoch.published"]
    assert actions(ask(scope="fleet/a", state="stop")) == []
    moment = "2026-11-03T11:00:04+01:00"
    assert actions(ask(since=moment, until=moment, text="ack.")) == ["ack.stored"] * 2
    assert list(ask(since="2027-01-01T00:00:00Z", until=moment)["errors"]) == ["until"]


def test_a_workers_history_includes_the_batches_that_name_it(fleet, ask):
    first, second, other = (fleet.enrol(name) for name in ("first", "second", "other"))
    fleet.ack(first)
    fleet.ack(other)
    fence_workers(actor=fleet.owner, workers=[first.pk, second.pk], reason="why")
    assert actions(ask(worker="FIRST"))[:3] == ["worker.enrolled", "ack.stored", "fence.requested"]
    assert actions(ask(worker=other.subject)) == ["worker.enrolled", "ack.stored"]


def test_no_filter_reaches_a_siblings_workers(story, fleet, ask):
    reader = fleet.person("auditor", "fleet/a")
    assert actions(ask(reader=reader, worker="lies")) == actions(ask(reader=reader, text="wired")) == []
    assert actions(ask(reader=reader, state="pause")) == ["epoch.published"]


def test_what_was_in_force_counts_the_records_above(story, fleet, ask):
    def state(time):
        return ask("/in-force", scope="fleet/a/eu", at=f"2026-11-03T{time}Z").get("state")

    times = ("09:59:59", "10:00:00", "10:00:29", "10:00:30", "12:00:00")
    assert list(map(state, times)) == ["run", "pause", "pause", "run", None]


@pytest.mark.parametrize("typed", ["2026-11-03 11:00", " 2026-11-03t11:00:00 ", "2026-11-03 10:00:00 UTC"])
def test_a_time_is_read_in_the_named_zone_unless_it_has_its_own(typed):
    assert parse_span(typed, BERLIN, field="at")[0] == datetime(2026, 11, 3, 10, tzinfo=UTC)


def test_a_day_is_whole_even_when_the_clocks_change():
    first, last = parse_span("2026-10-25", BERLIN, field="until")
    assert round((last - first).total_seconds()) == 25 * 3600


@pytest.mark.parametrize("typed", ["03/11/2026", "2026-10-25 02:30", "2026-03-29 02:30", "0001-01-01", "2026-13-01"])
def test_a_time_that_is_ambiguous_or_never_was_is_refused(typed):
    with pytest.raises(Invalid):
        parse_span(typed, BERLIN, field="at")
