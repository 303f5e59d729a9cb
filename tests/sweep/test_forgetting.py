from datetime import timedelta

import pytest
from django.utils import timezone

from fleetcontrol.epochs.counter import note_ahead
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Entry
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.sweep.health import note_up, up_since
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.feed import note_contact
from fleetcontrol.workers.leaving import sign_off


@pytest.fixture
def up_for(fleet, clock):
    fleet.scope("short", forget_after_seconds=20, lease_seconds=6)

    def run(seconds):
        note_up()
        for _ in range(seconds // 2):
            clock.shift(2), note_up()
        fleet.sweep()

    return run


def test_only_a_long_silent_worker_that_nothing_holds_is_forgotten(fleet, vault, up_for):
    silent, heard, credentialed, ahead = (fleet.enrol(name, "short") for name in "abcd")
    declared, patient = declare(actor=fleet.owner, worker_id="e", scope="short").worker, fleet.enrol("f")
    attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=credentialed.pk)
    note_ahead(actor=ahead.actor, worker=ahead.pk, worker_id="d", scope=ahead.scope, epoch=99)
    up_for(18)
    assert fleet.verdict(silent) == "running"
    note_contact([heard.pk], timezone.now())
    up_for(2), up_for(2)
    assert fleet.verdict(silent) is None
    assert {fleet.verdict(each) for each in (heard, credentialed, ahead, declared, patient)} == {"running"}
    assert Entry.objects.get(action="worker.forgotten").subject == silent.subject


def test_nobody_is_forgotten_during_a_halt(fleet, up_for):
    worker = fleet.enrol(scope="short")
    fleet.pause("*")
    up_for(40)
    assert fleet.row(worker).left_at is None


def test_the_servers_downtime_does_not_count_as_silence(fleet, clock, up_for):
    worker = fleet.enrol(scope="short")
    up_for(10)
    assert up_since() == timezone.now() - timedelta(seconds=10)
    clock.shift(3600), fleet.sweep()
    assert up_since() is None
    up_for(8)
    assert (fleet.verdict(worker), up_since()) == ("running", timezone.now() - timedelta(seconds=8))
    up_for(2)
    assert fleet.verdict(worker) is None


def test_nobody_is_forgotten_while_its_lease_could_let_it_act(fleet, up_for):
    worker = fleet.enrol(scope=fleet.scope("hasty", forget_after_seconds=1, lease_seconds=12).name)
    up_for(14)
    assert fleet.verdict(worker) == "running"
    up_for(2)
    assert fleet.verdict(worker) is None


def test_nor_while_a_lease_runs_that_has_been_shortened_since(fleet, api, up_for):
    worker = fleet.enrol(scope=fleet.scope("hasty", forget_after_seconds=1, lease_seconds=20).name)
    api("GET", "/feed", worker.secret)
    change_settings(actor=fleet.owner, scope="hasty", settings={"lease_seconds": 2})
    up_for(18)
    assert fleet.verdict(worker) == "running"
    up_for(2)
    assert fleet.verdict(worker) is None


def test_for_a_day_each_halt_lists_the_forgotten_as_presumed_gone_and_counts_none(fleet, api, client, clock, up_for):
    secret = fleet.secret_of(fleet.owner)
    client.force_login(fleet.owner.user)

    def listed():
        report = api("GET", "/reconciliation?scope=*", secret).json()
        assert (report["expected"], report["unaccounted"]) == (0, 0)
        return [row["worker_id"] for row in report["presumed_gone"]]

    fleet.enrol("silent", "short"), sign_off(actor=fleet.enrol("polite", "short")), up_for(22)
    assert listed() == []
    fleet.pause("short")
    assert listed() == ["silent"]
    assert "1 presumed gone" in client.get("/scopes/short").text
    fleet.resume("short"), clock.shift(86_399), fleet.stop("*")
    assert listed() == ["silent"]
    clock.shift(1)
    assert listed() == []
