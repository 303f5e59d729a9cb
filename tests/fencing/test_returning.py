"""A fenced worker that still holds its join token enrols a new row."""

from django.utils import timezone

from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.workers.feed import note_contact


def fence(fleet, worker):
    fence_workers(actor=fleet.owner, workers=[worker.pk], reason="a test")


def is_shut_out(fleet, *workers):
    return [fleet.row(worker).gate_closed_at is not None for worker in workers]


def test_an_owners_fence_follows_it_until_that_is_lifted(fleet, vault, run):
    fence(fleet, first := fleet.enrol("crawler")), run(1)
    again, other = fleet.enrol("crawler"), fleet.enrol("another")
    elsewhere = fleet.enrol("crawler", "fleet/a")
    run()
    assert is_shut_out(fleet, first, again, other, elsewhere) == [True, True, False, False]
    lift_worker(actor=fleet.owner, worker=first.pk, reason="mended"), run()
    assert is_shut_out(fleet, first, again) == [False, False]


def test_an_owner_can_let_the_new_row_in_alone(fleet, vault, run):
    fence(fleet, first := fleet.enrol("crawler")), run(1)
    again = fleet.enrol("crawler")
    run()
    lift_worker(actor=fleet.owner, worker=again.pk, reason="a new build"), run(1)
    assert is_shut_out(fleet, first, again) == [True, False]


def test_a_name_that_live_replicas_share_fences_no_new_one(fleet, vault, run):
    first, replica = fleet.enrol("crawler"), fleet.enrol("crawler")
    run(1), fence(fleet, first), run(1)
    note_contact([replica.pk], timezone.now())
    new = fleet.enrol("crawler")
    run()
    assert is_shut_out(fleet, first, replica, new) == [True, False, False]
