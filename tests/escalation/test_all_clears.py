"""A channel's last word on a halt is never better than the truth."""

from fleetcontrol.models import Escalation
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.verdicts.observers import note_backlog


def about_workers(receiver):
    return [event for event in receiver.events() if event != "epoch.published"]


def test_workers_that_were_resumed_are_not_called_accounted_for_because_a_scope_below_stays_halted(
    fleet, after, hook, receiver
):
    hook()
    fleet.enrol("silent", "fleet/b")
    obedient = fleet.enrol("obedient", "fleet/a")
    fleet.pause(), fleet.pause("fleet/a"), fleet.ack(obedient)
    after(600)
    fleet.resume()
    after()
    [closed] = [message for message in receiver.taken("hook") if message["type"] == "escalation.closed"]
    assert closed["title"] == "Escalation closed: the halt of epoch 1 has ended in fleet"
    assert "That does not show that its workers had stopped." in closed["text"]
    assert "Some scopes below it stay halted" in closed["text"]
    assert Escalation.objects.get().closed_because == "resumed"


def test_a_worker_that_falls_overdue_after_the_all_clear_is_told_of(fleet, after, hook, receiver):
    hook()
    slow = fleet.enrol("slow")
    fleet.pause()
    after(300), fleet.ack(slow), after()
    fleet.enrol("newcomer")
    after(299)
    assert about_workers(receiver) == ["workers.overdue", "workers.accounted_for"]
    after(1), after(1)
    assert about_workers(receiver) == ["workers.overdue", "workers.accounted_for", "workers.overdue"]
    assert "Overdue: newcomer." in receiver.taken("hook")[-1]["text"]


def test_a_worker_that_keeps_changing_its_word_between_the_deadlines_leaves_the_alarm_on(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause(escalate_after_seconds=6000)
    after(300)
    for _ in range(8):
        fleet.ack(worker), after(1), fleet.ack(worker, stopped=False), after(1)
    assert about_workers(receiver) == ["workers.overdue", "workers.accounted_for"] * 3 + ["workers.overdue"]
    fleet.ack(worker), after(300)
    assert about_workers(receiver)[-1] == "workers.accounted_for"


def test_a_lower_channel_is_paged_again_at_once_while_others_keep_the_escalation_open(fleet, after, hook, receiver):
    hook(scope="fleet/a")
    fleet.enrol("silent", "fleet/b")
    worker = fleet.enrol("wavering", "fleet/a")
    fleet.pause()
    after(600), fleet.ack(worker), after(1)
    fleet.ack(worker, stopped=False), after(1), after(1)
    assert about_workers(receiver)[-2:] == ["escalation.closed", "escalation.paged"]


def test_the_last_word_on_a_halt_of_a_mistyped_tool_is_no_all_clear(fleet, after, hook, receiver):
    hook()
    fleet.ack(slow := fleet.enrol(), stopped=False, tools=["send_mail"])
    fleet.pause(only={"tools": ["sendmail"]})
    after(600), fleet.ack(slow), after()
    [closed] = [message for message in receiver.taken("hook") if message["type"] == "escalation.closed"]
    assert "so this is no all-clear" in closed["text"]


def test_the_last_word_says_so_if_an_observers_reports_wait_to_be_judged(fleet, after, hook, receiver):
    hook()
    slow, (_, secret) = fleet.enrol(), add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")
    fleet.pause()
    after(600), fleet.ack(slow), note_backlog([secret]), after()
    paged, closed = (message["text"] for message in receiver.taken("hook")[-2:])
    assert "reports are waiting to be judged" in closed
    assert "reports are waiting to be judged" not in paged
