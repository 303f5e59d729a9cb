from collections import Counter
from unittest.mock import Mock, call

from django.utils import timezone
from kombu.exceptions import OperationalError

from fleetcontrol.jobs.runner import Outcome, claim, release, renew
from fleetcontrol.models import Delivery
from fleetcontrol.notifications.channels import send_test
from fleetcontrol.notifications.deliveries import DELIVERIES, Deliveries
from fleetcontrol.sweep.health import CELERY, sweep_health
from fleetcontrol.sweep.steps import sweep
from fleetcontrol.tasks import celery_tasks
from fleetcontrol.tasks.background import do_what_celery_does_not
from tests.jobs import claim_ready, run_until_done
from tests.needs import eventually
from tests.services.receiver import HANG


def record(fleet, url, count=1):
    channel = fleet.channel(url)
    return [send_test(actor=fleet.owner, channel_id=channel.pk) for _ in range(count)]


def test_a_claim_keeps_others_off_while_it_is_renewed_and_lapses_when_it_is_not(fleet, clock, receiver):
    record(fleet, receiver.url())
    [first] = claim_ready(DELIVERIES)
    clock.shift(5), renew([first]), clock.shift(5)
    assert claim_ready(DELIVERIES) == []
    clock.shift(1)
    [second] = claim_ready(DELIVERIES)
    release(DELIVERIES, first, Outcome(error="too late to matter"))
    release(DELIVERIES, second, Outcome())
    assert [each.error for each in second.attempts.all()] == ["Its sender stopped in mid-send.", ""]


def test_a_backlog_in_one_lane_leaves_room_for_the_others(fleet, receiver):
    record(fleet, receiver.url("busy"), 10), record(fleet, receiver.url("other"))
    assert sorted(Counter(row.lane for row in claim_ready(DELIVERIES)).values()) == [1, 4]


def test_an_attempt_that_never_ends_counts_as_failed(fleet, clock, receiver, monkeypatch):
    monkeypatch.setattr(Deliveries, "timeout_seconds", 0.3)
    receiver.answers["hook"] = HANG
    record(fleet, receiver.url())
    run_until_done(DELIVERIES)
    assert Delivery.objects.get().error == "No answer within 0.3 seconds."


def test_the_text_of_an_unexpected_error_is_neither_kept_nor_logged(fleet, clock, receiver, monkeypatch, caplog):
    record(fleet, receiver.url("hunter2"))
    monkeypatch.setattr(Deliveries, "attempt", lambda self, row: int(row.channel.url))
    run_until_done(DELIVERIES)
    assert Delivery.objects.get().error == "The server failed with ValueError. See its log."
    assert "ValueError" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_row_asked_for_again_during_an_attempt_stays_due(fleet, clock, receiver):
    record(fleet, receiver.url())
    [row] = claim_ready(DELIVERIES)
    clock.shift(1)
    Delivery.objects.update(due_at=timezone.now())
    release(DELIVERIES, row, Outcome(error="failed"))
    assert Delivery.objects.get().due_at == timezone.now()


def test_a_lanes_limit_holds_whoever_asks_for_its_jobs(fleet, clock, receiver):
    ids = [each.pk for each in record(fleet, receiver.url(), 6)]
    assert [len(claim(DELIVERIES, [pk])) for pk in (ids[0], *ids)] == [1, 0, 1, 1, 1, 0, 0]


def test_serve_runs_a_job_that_a_sweeping_celery_has_left_waiting(committed_fleet, clock, receiver, settings):
    def tick(seconds):
        clock.shift(seconds)
        sweep(by=CELERY, start_jobs=lambda kind: None)  # Its messages are all lost.
        do_what_celery_does_not()
        return Delivery.objects.get().tries

    settings.REDIS_URL = "redis://unused.invalid"
    record(committed_fleet, receiver.url())
    assert [tick(1), tick(0.9), tick(0.1)] == [0, 0, 1]
    eventually(lambda: Delivery.objects.get().delivered_at)
    assert sweep_health().ran_by == CELERY


def test_a_celery_worker_that_cannot_reach_the_broker_runs_the_job_itself(committed_fleet, receiver, monkeypatch):
    monkeypatch.setattr(celery_tasks.deliver, "delay", Mock(side_effect=OperationalError))
    record(committed_fleet, receiver.url())
    celery_tasks.sweep()
    eventually(lambda: Delivery.objects.get().delivered_at)
    assert celery_tasks.deliver.delay.call_args == call(Delivery.objects.get().pk)
