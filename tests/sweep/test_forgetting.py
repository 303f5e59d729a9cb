from datetime import timedelta

import pytest
from django.utils import timezone

from fleetcontrol.epochs.counter import note_ahead
from fleetcontrol.models import Entry, Worker
from fleetcontrol.sweep.uptime import note_up, up_since
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.feed import note_contact


@pytest.fixture
def up_for(fleet, clock):
    fleet.scope("short", forget_after_seconds=20)

    def run(seconds):
        note_up()
        for _ in range(seconds // 2):
            clock.shift(2), note_up()
        fleet.sweep()

    return run


def test_only_a_long_silent_worker_that_nothing_holds_is_forgotten(fleet, up_for):
    silent, heard, credentialed, ahead = (fleet.enrol(name, "short") for name in "abcd")
    declared, patient = declare(actor=fleet.owner, worker_id="e", scope="short").worker, fleet.enrol("f")
    Worker.objects.filter(pk=credentialed.pk).update(has_own_credentials=True)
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
