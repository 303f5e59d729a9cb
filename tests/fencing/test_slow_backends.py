"""A back end that goes on accepting a credential for a while after it has disabled it."""

import pytest

from fleetcontrol.models import Entry, Escalation
from tests.board.reading import url, words


@pytest.fixture
def worker(fleet, vault, attach, run):
    vault.delay_seconds = 60
    worker = attach("a", fleet.enrol())
    fleet.stop()
    return worker


def alarms():
    return [*Entry.objects.filter(action__in=["fence.failed", "fence.undone"]), *Escalation.objects.all()]


def test_a_worker_is_fenced_only_after_the_delay_and_the_board_says_until_when(worker, fleet, vault, run, client):
    client.force_login(fleet.owner.user)
    for seconds in (0, 30, 29):
        run(seconds)
        assert (vault.off, fleet.verdict(worker)) == ({"a"}, "waiting")
    for page in (url("worker", worker.pk), url("scope", "fleet")):
        assert "until 2026-11-03 10:01:00 UTC" in words(client.get(page))
    run(1)
    assert (fleet.verdict(worker), alarms()) == ("fenced", [])


def test_the_delay_starts_again_if_the_credential_is_enabled_meanwhile(worker, fleet, vault, run):
    run()
    vault.off.clear()
    run(50), run(1), run(59)
    assert (vault.off, fleet.verdict(worker)) == ({"a"}, "waiting")
    run(1)
    assert fleet.verdict(worker) == "fenced"


def test_each_fence_waits_out_a_delay_of_its_own(worker, fleet, run):
    run(), run(60), fleet.resume(), run(), fleet.stop(), run(), run(59)
    assert fleet.verdict(worker) == "waiting"


def test_a_change_that_is_slow_to_show_raises_an_alarm_only_after_the_delay(worker, vault, run):
    vault.stuck.add("a")
    for _ in range(6):
        run(9)
    assert alarms() == []
    for _ in range(6):
        run(9)
    assert "only partly fenced" in Escalation.objects.get().concerns["fleet"]
