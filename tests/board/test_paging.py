"""Escalations, channels, schedules and the machinery's health, on the board."""

import pytest

from fleetcontrol.audit.chain import rfc3339
from fleetcontrol.models import Channel, Escalation, Schedule
from fleetcontrol.notifications.channels import send_test
from tests.board.reading import url, words

ORDER = {"scope": "fleet", "state": "pause", "reason": "end of day", "zone": "Europe/Paris", "key": "k"}


def test_it_says_who_is_paged_next_and_when(fleet, board, clock, receiver):
    fleet.channel(receiver.url(), name="on-call"), fleet.channel(receiver.url(), name="lead", step=2)
    fleet.enrol(), fleet.pause(), clock.shift(470)
    assert "Pages on-call in 2:10" in words(board().get(url("scope", "fleet")))
    clock.shift(130), fleet.sweep()
    assert "Pages lead in 5:00" in words(board().get(url("scope", "fleet")))


def test_an_owner_sees_the_escalation_on_every_page_and_can_take_it(fleet, board, clock):
    fleet.enrol(scope="fleet/a"), fleet.pause("*"), clock.shift(600), fleet.sweep()
    client = board(fleet.person("owner", "fleet/a"))
    for name in ("overview", "account", "pulse"):
        assert "Escalated 0 s ago" in (text := words(client.get(url(name))))
        assert "Nobody can be called" in text
    taken = client.post(url("take-escalation", Escalation.objects.get().pk), follow=True)
    assert "Taken by owner" in words(taken)
    assert "1 of 1 unaccounted for" in words(taken)


def test_it_warns_before_any_halt_where_nobody_can_be_called(fleet, board, receiver):
    fleet.enrol(scope="fleet/a")
    assert "Nobody can be called if a worker in fleet/a" in words(board().get(url("overview")))
    fleet.channel(receiver.url())
    assert "Nobody can be called" not in words(board().get(url("overview")))


def test_it_shows_when_the_sweep_last_ran_and_warns_when_it_stops(fleet, board, clock):
    fleet.sweep(), clock.shift(2)
    assert "Last sweep 2 s ago" in (text := words(board().get(url("overview"))))
    assert "may be missed" not in text
    clock.shift(30)
    assert "Deadlines may be missed. The sweep last ran 32 s ago" in words(board().get(url("account")))


def test_a_channel_is_added_and_tested_and_every_attempt_shows(fleet, board, clock, receiver):
    client = board()
    added = client.post(url("add-channel"), {"scope": "fleet", "url": f" {receiver.url()} "})
    assert Channel.objects.get().secret in added.text
    client.post(url("test-channel", Channel.objects.get().pk))
    receiver.answers["hook"] = 500
    fleet.sweep()
    assert "Undelivered messages 1 failing" in words(client.get(url("overview")))
    receiver.answers.clear()
    clock.shift(3), fleet.sweep()
    text = words(client.get(url("channels")))
    assert "Delivered." in text
    assert "It answered with status 500." in text


def test_a_schedule_is_read_in_the_zone_that_the_form_names_and_a_double_click_makes_one(fleet, board, clock):
    for _ in range(2):
        board().post(url("add-schedule"), ORDER | {"effective_at": "2027-07-01T18:00"})
    assert rfc3339(Schedule.objects.get().effective_at) == "2027-07-01T16:00:00Z"
    assert "a pause of fleet in 240 days" in words(board().get(url("scope", "fleet/a")))


def test_a_form_sent_again_after_its_schedule_was_called_off_makes_a_new_one(fleet, board, clock):
    order = ORDER | {"effective_at": "2027-07-01T18:00"}
    board().post(url("add-schedule"), order)
    board().post(url("cancel-schedule", Schedule.objects.get().pk))
    board().post(url("add-schedule"), order), board().post(url("add-schedule"), order)
    assert [each.status for each in Schedule.objects.order_by("pk")] == ["cancelled", "pending"]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("2027-03-28T02:30", "There is no 02:30 on 2027-03-28 in Europe/Paris: the clocks go forward"),
        ("2027-10-31 02:30", "2027-10-31 00:30 for the first or 2027-10-31 01:30 for the second"),
        ("2027-10-31", "Use a date and a time"),
        ("2026-11-03T10:30", "That time has passed"),
    ],
)
def test_a_time_that_is_skipped_repeated_or_past_is_refused_with_the_reason(fleet, board, clock, typed, cause):
    assert cause in words(board().post(url("add-schedule"), ORDER | {"effective_at": typed}))
    assert not Schedule.objects.exists()


def test_a_channel_whose_test_was_given_up_is_marked_until_a_message_gets_through(fleet, board, clock, receiver):
    channel, receiver.answers["hook"] = fleet.channel(receiver.url(), name="on-call"), 500
    send_test(actor=fleet.owner, channel_id=channel.pk)
    for _ in range(4):
        fleet.sweep(), clock.shift(60)
    page = words(board().get(url("channels", show="undelivered")))
    for said in ("on-call failing", "Test of on-call", "Undelivered messages 1 failing"):
        assert said in page
    receiver.answers.clear()
    fleet.pause(), fleet.sweep()
    assert "failing" not in words(board().get(url("channels")))
