from datetime import datetime, timedelta

import pytest
from django.utils import timezone

from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.schedules import live_schedules, schedule_drill, start_scheduled_drills, unschedule_drill
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.models import Drill, Entry, Uptime
from fleetcontrol.validation.refusals import Invalid
from tests.board.reading import url

DAY = 86_400


@pytest.fixture
def daily(clock, fleet):
    return schedule_drill(actor=fleet.owner, scope="fleet", kind="roll_call", every_days=1)


@pytest.fixture
def after(clock):
    """Move the clock, with a server that has by then been up for so long, and start what is due."""

    def after(seconds, up_for=600):
        clock.shift(seconds)
        Uptime.objects.create(started_at=timezone.now() - timedelta(seconds=up_for), last_at=timezone.now())
        start_scheduled_drills()
        return list(Drill.objects.values_list("started_by", flat=True))

    return after


def test_it_starts_once_at_its_time_and_keeps_its_time_of_day(daily, after):
    assert after(DAY - 1) == []
    assert after(30) == after(1) == [f"drill-schedule:{daily.pk}"]
    assert live_schedules().get().next_at == daily.next_at + timedelta(days=1)


def test_its_first_time_can_have_an_offset_that_postgresql_refuses(clock, fleet):
    first_at = datetime.fromisoformat("2026-11-06T00:00+23:59")
    schedule_drill(actor=fleet.owner, scope="fleet", kind="roll_call", every_days=1, first_at=first_at)
    assert live_schedules().get().next_at.isoformat() == "2026-11-05T00:01:00+00:00"


def test_a_server_process_starts_it(daily, after, clock):
    after(DAY - 1)
    clock.shift(1)
    attend_drills()
    assert Drill.objects.get().record.authority_ref == f"drill-schedule:{daily.pk}"


def test_during_a_halt_it_is_skipped_and_the_history_says_why(daily, after, fleet):
    fleet.pause("fleet/a")
    assert after(DAY) == []
    assert "under a real pause" in Entry.objects.get(action="drill.skipped").details["reason"]
    fleet.resume("fleet/a")
    assert after(1) == []


def test_it_waits_for_a_lease_after_a_restart(daily, after):
    assert after(DAY, up_for=59) == []
    assert after(1, up_for=60)


def test_turns_that_were_missed_are_not_made_up_in_the_night(daily, after):
    assert after(3.5 * DAY) == []
    assert live_schedules().get().next_at == daily.next_at + timedelta(days=3)


def test_it_waits_for_a_drill_that_is_in_its_way(daily, after, fleet):
    start_drill(actor=fleet.owner, scope="fleet", kind="roll_call")
    assert len(after(DAY)) == 1
    Drill.objects.update(ended_at=timezone.now())
    assert len(after(5)) == 2


def test_a_new_schedule_replaces_the_old_and_an_ended_one_starts_nothing(daily, after, fleet, board):
    board().post(
        url("schedule-drill", "fleet"), {"kind": "roll_call", "every_days": " 7", "first_at": "2026-11-04 14:00"}
    )
    weekly = live_schedules().get()
    assert (weekly.every_days, weekly.next_at.isoformat()) == (7, "2026-11-04T14:00:00+00:00")
    unschedule_drill(actor=fleet.owner, schedule_id=weekly.pk)
    assert after(DAY + 4 * 3600) == []


def test_a_bad_interval_or_a_time_in_the_past_is_refused(daily, fleet):
    for bad in ({"every_days": 0}, {"every_days": 366}, {"every_days": 1, "first_at": timezone.now()}):
        with pytest.raises(Invalid):
            schedule_drill(actor=fleet.owner, scope="fleet", kind="roll_call", **bad)
    assert live_schedules().get() == daily


def test_one_that_fails_raises_an_alarm_that_the_next_pass_calls_off(daily, after, fleet, clock, receiver):
    fleet.channel(receiver.url())
    after(DAY)
    attend_drills(), fleet.sweep()
    [alarm] = receiver.taken()
    assert (alarm["type"], alarm["title"]) == ("drill.failed", "The scheduled roll call of fleet failed")
    assert url("drill", Drill.objects.get().pk) in alarm["text"]
    worker = fleet.enrol()
    for _ in range(2):
        start_drill(actor=fleet.owner, scope="fleet", kind="roll_call")
        fleet.ack(worker, stopped=False)
        attend_drills(), fleet.sweep()
    assert receiver.events() == ["drill.failed", "drill.passed"]


def test_one_that_an_owner_started_and_sees_fail_alarms_nobody(fleet, receiver):
    fleet.channel(receiver.url())
    start_drill(actor=fleet.owner, scope="fleet", kind="roll_call")
    attend_drills(), fleet.sweep()
    assert (Drill.objects.get().passed, receiver.events()) == (False, [])
