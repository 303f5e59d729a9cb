import pytest

from fleetcontrol.models import Entry


def about_halts(receiver, name="hook"):
    return [event for event in receiver.events(name) if event != "epoch.published"]


@pytest.mark.parametrize("seconds", [301, 601], ids=["the first deadline", "both deadlines"])
def test_a_missed_deadline_is_told_though_the_halt_ended_before_any_sweep(fleet, clock, after, hook, receiver, seconds):
    hook()
    fleet.enrol("silent")
    prompt = fleet.enrol("prompt")
    fleet.pause(), fleet.ack(prompt), clock.shift(seconds), fleet.resume()
    after(), after(1), after(1)
    assert about_halts(receiver) == ["workers.overdue", "workers.accounted_for"]
    [alarm] = receiver.taken(event="workers.overdue")
    assert alarm["title"] == "1 worker went unaccounted for in fleet, which has been resumed since"
    assert [(each["worker_id"], each["verdict"]) for each in alarm["data"]["workers"]] == [("silent", "overdue")]
    assert (alarm["data"]["halt_epoch"], alarm["data"]["expected"], alarm["data"]["unaccounted"]) == (1, 2, 1)
    assert Entry.objects.filter(action="deadline.missed").count() == 1


def test_so_is_a_late_answer(fleet, clock, after, hook, receiver):
    hook()
    worker = fleet.enrol("slow")
    fleet.pause(), clock.shift(301), fleet.ack(worker), fleet.resume()
    after(), after(1)
    assert about_halts(receiver) == ["workers.late"]


def test_so_is_a_deadline_that_a_worker_had_missed_when_it_was_vouched_for(fleet, clock, after, hook, receiver):
    hook()
    worker = fleet.enrol("silent")
    fleet.pause(), clock.shift(301), fleet.attest(worker, "gone"), fleet.resume()
    after(), after(1)
    assert "Missed the deadline: silent" in receiver.taken(event="workers.late")[0]["text"]


def test_so_is_one_that_was_missed_before_a_later_halt_that_no_sweep_saw_either(fleet, clock, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause(), clock.shift(301), fleet.resume()
    fleet.pause(), fleet.ack(worker), fleet.resume()
    after(), after(1)
    assert [each["data"]["halt_epoch"] for each in receiver.taken(event="workers.overdue")] == [1]


def test_a_liar_that_was_fenced_alarms_nobody_again_at_the_resume(fleet, vault, clock, after, hook, receiver):
    hook()
    liar = fleet.enrol("liar")
    fleet.pause(), fleet.lie(liar), after(1), fleet.fence(liar), after(1), clock.shift(400), fleet.resume()
    after(), after(1)
    assert about_halts(receiver) == ["escalation.paged", "escalation.closed"]


def test_so_is_a_contradiction(fleet, after, hook, receiver):
    hook()
    liar = fleet.enrol("liar")
    fleet.pause(), fleet.lie(liar), fleet.resume()
    after(), after(1)
    assert "liar (acted after the halt)" in receiver.taken(event="workers.overdue")[0]["text"]


def test_a_halt_that_ended_before_its_deadline_alarms_nobody(fleet, clock, after, hook, receiver):
    hook()
    fleet.enrol()
    fleet.pause(), clock.shift(299), fleet.resume()
    after(600), after(1)
    assert about_halts(receiver) == []


def test_one_that_a_sweep_saw_is_not_told_twice(fleet, clock, after, hook, receiver):
    hook()
    fleet.enrol()
    fleet.pause(), after(301), fleet.stop(), clock.shift(301), fleet.resume()
    after(), after(1)
    assert about_halts(receiver) == ["workers.overdue", "workers.accounted_for"]


def test_an_all_clear_does_not_cover_a_deadline_that_was_missed_after_it(fleet, clock, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause(), after(301), fleet.ack(worker), after(1)
    fleet.stop(), clock.shift(301), fleet.resume()
    after(), after(1)
    assert about_halts(receiver) == ["workers.overdue", "workers.accounted_for"] * 2


def test_a_lower_scopes_channel_learns_only_of_its_own_workers(fleet, clock, after, hook, receiver):
    hook("a", "fleet/a"), hook("eu", "fleet/a/eu")
    fleet.enrol("ours", "fleet/a"), fleet.enrol("theirs", "fleet/b")
    fleet.pause(), clock.shift(301), fleet.resume()
    after(), after(1)
    [alarm] = receiver.taken("a", "workers.overdue")
    assert (b"ours" in alarm.body, b"theirs" in alarm.body, alarm["data"]["expected"]) == (True, False, 1)
    assert about_halts(receiver, "eu") == []
