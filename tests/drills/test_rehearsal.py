"""Each thing broken in turn. The server is in this process, so that a test can reach in and break it."""

from contextlib import nullcontext

import pytest
from django.db import connections

from fleetcontrol.drills import rehearsal
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.spares import set_spare
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.guard import Guard
from fleetcontrol.jobs import runner
from fleetcontrol.models import Drill, InForce, Scope, Token, Worker
from fleetcontrol.notifications.channels import remove_channel
from fleetcontrol.sweep.steps import sweep
from fleetcontrol.verdicts import gate
from tests.jobs import run_until_done
from tests.needs import eventually


@pytest.fixture
def fleet(committed_fleet, live_server, settings, monkeypatch):
    settings.SERVED_AT = live_server.url
    # Short, so that a poll that is still held ends soon after the test.
    monkeypatch.setitem(rehearsal.SETTINGS, "lease_seconds", 3)
    monkeypatch.setitem(rehearsal.SETTINGS, "ack_within_seconds", 1)
    monkeypatch.setattr(runner, "FIRST_RETRY_SECONDS", 0.1)
    yield committed_fleet
    connections.close_all()


def rehearse(fleet, *, sweeping=True, meanwhile=lambda: None):
    """The step at which it failed, and why. However it ends, nothing of it is left."""
    drill = start_drill(actor=fleet.owner, scope="fleet", kind="rehearsal")

    def ended():
        if sweeping:
            sweep(start_jobs=run_until_done)
        attend_drills()
        meanwhile()
        return Drill.objects.filter(pk=drill.pk, ended_at__isnull=False).first()

    drill = eventually(ended, timeout=90)
    assert Scope.objects.get(name="fleet/drill:rehearsal").retired_at
    assert not Worker.objects.filter(worker_id__startswith="drill-", retired_at=None).exists()
    assert not Token.objects.filter(name="Drill", revoked_at=None).exists()
    assert not InForce.objects.filter(record__drill=True, record__state="pause").exists()
    assert drill.passed is False
    return next((each["name"], each["detail"]) for each in drill.checks if each["result"] == "failed")


def test_a_dead_sweep(fleet):
    _, why = rehearse(fleet, sweeping=False)
    assert why == "The sweep has not run at all, so nothing is escalated or fenced."


def test_a_dead_channel_beside_one_that_works(fleet, receiver):
    receiver.answers["dead"] = 500
    fleet.channel(receiver.url()), fleet.channel(receiver.url("dead"), name="pager")
    assert rehearse(fleet) == ("delivered", "pager is failing: It answered with status 500.")


def test_a_channel_that_is_removed_before_it_has_delivered(fleet, receiver, monkeypatch):
    # So that it is removed before it has failed often enough to count as dead.
    monkeypatch.setattr(runner, "FIRST_RETRY_SECONDS", 60)
    receiver.answers["hook"] = 500
    channel = fleet.channel(receiver.url(), name="pager")

    def remove_once_it_is_paged():
        if channel.deliveries.filter(event="escalation.paged", due_at__isnull=False).exists():
            remove_channel(actor=fleet.owner, channel_id=channel.pk)

    dropped = "A message to pager was dropped before it had been delivered."
    assert rehearse(fleet, meanwhile=remove_once_it_is_paged) == ("delivered", dropped)


def test_no_channel(fleet):
    assert rehearse(fleet) == ("delivered", "Nobody was paged, since no channel takes this scope's alarms.")


def test_a_guard_that_does_not_check(fleet, monkeypatch):
    monkeypatch.setattr(Guard, "action", lambda *_: nullcontext())
    assert rehearse(fleet) == ("online", "Its guard admitted an action during the pause.")


def test_a_gate_that_lets_a_paused_worker_through(fleet, monkeypatch):
    monkeypatch.setattr(gate, "_refusal", lambda *_, is_present: None)
    assert rehearse(fleet) == ("caught", "The gate did not refuse a paused worker.")


def test_a_back_end_that_will_not_fence(fleet, vault, monkeypatch):
    set_spare(actor=fleet.owner, scope="fleet", backend="vault", ref="c")

    def fence(*_):
        raise PermissionError("denied")

    monkeypatch.setattr(vault, "fence", fence)
    step, why = rehearse(fleet)
    assert (step, why[:37], "denied" in why) == ("fenced", "The spare vault c could not be fenced", True)


def test_a_spare_that_a_real_worker_was_given_since(fleet, vault):
    set_spare(actor=fleet.owner, scope="fleet", backend="vault", ref="c")
    attach_credential(actor=fleet.owner, backend="vault", ref="c", worker=fleet.enrol().pk)
    step, why = rehearse(fleet)
    assert (step, "A real worker or join token holds vault c" in why, vault.off) == ("started", True, set())


def test_a_real_halt_that_begins_meanwhile(fleet):
    def halt_once_it_has_paused():
        if Drill.objects.get().record_id and not fleet.standing().halt:
            fleet.pause()

    _, why = rehearse(fleet, meanwhile=halt_once_it_has_paused)
    assert why == "A halt began meanwhile: 'fleet' is under a real pause, epoch 2."
    assert fleet.standing().state == "pause"


def test_a_slow_back_ends_delay_does_not_fail_the_fence_of_the_spare(fleet, vault):
    vault.delay_seconds = 3600
    set_spare(actor=fleet.owner, scope="fleet", backend="vault", ref="a")
    step, _ = rehearse(fleet)
    assert (step, vault.off) == ("delivered", set())
