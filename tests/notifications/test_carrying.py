from collections import Counter

from django.utils import timezone

from fleetcontrol.jobs.runner import Outcome, carry_out, claim, release, renew
from fleetcontrol.models import Delivery
from fleetcontrol.notifications.channels import send_test
from fleetcontrol.notifications.deliveries import DELIVERIES, Deliveries
from tests.services.receiver import HANG


def record(fleet, url, count=1):
    channel = fleet.channel(url)
    return [send_test(actor=fleet.owner, channel_id=channel.pk) for _ in range(count)]


def test_a_claim_keeps_others_off_while_it_is_renewed_and_lapses_when_it_is_not(fleet, clock, receiver):
    record(fleet, receiver.url())
    [first] = claim(DELIVERIES, Counter())
    clock.shift(5), renew([first]), clock.shift(5)
    assert claim(DELIVERIES, Counter()) == []
    clock.shift(1)
    [second] = claim(DELIVERIES, Counter())
    release(DELIVERIES, first, Outcome(error="too late to matter"))
    release(DELIVERIES, second, Outcome())
    assert [each.error for each in second.attempts.all()] == ["Its sender stopped in mid-send.", ""]


def test_a_backlog_in_one_lane_leaves_room_for_the_others(fleet, receiver):
    record(fleet, receiver.url("busy"), 10), record(fleet, receiver.url("other"))
    assert sorted(Counter(row.lane for row in claim(DELIVERIES, Counter())).values()) == [1, 4]


def test_an_attempt_that_never_ends_counts_as_failed(fleet, clock, receiver, monkeypatch):
    monkeypatch.setattr(Deliveries, "patience_seconds", 0.3)
    receiver.answers["hook"] = HANG
    record(fleet, receiver.url())
    carry_out(DELIVERIES)
    assert Delivery.objects.get().error == "No answer within 0.3 seconds."


def test_the_text_of_an_unexpected_error_is_neither_kept_nor_logged(fleet, clock, receiver, monkeypatch, caplog):
    record(fleet, receiver.url("hunter2"))
    monkeypatch.setattr(Deliveries, "attempt", lambda self, row: int(row.channel.url))
    carry_out(DELIVERIES)
    assert Delivery.objects.get().error == "The server failed with ValueError. See its log."
    assert "ValueError" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_row_asked_for_again_during_an_attempt_stays_due(fleet, clock, receiver):
    record(fleet, receiver.url())
    [row] = claim(DELIVERIES, Counter())
    clock.shift(1)
    Delivery.objects.update(due_at=timezone.now())
    release(DELIVERIES, row, Outcome(error="failed"))
    assert Delivery.objects.get().due_at == timezone.now()
