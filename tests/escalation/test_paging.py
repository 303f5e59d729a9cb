import pytest

from fleetcontrol.escalation.escalations import take
from fleetcontrol.escalation.paging import page_again
from fleetcontrol.models import Delivery, Entry, Escalation
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.sweep.health import note_up


def counts(receiver, *names):
    return [len(receiver.pages(name)) for name in names]


def test_the_first_channels_hear_who_is_overdue_once_and_not_before_the_deadline(fleet, after, hook, receiver):
    hook("first", step=2), hook("second", step=5)
    prompt = fleet.enrol("prompt")
    fleet.enrol("slow")
    fleet.pause()
    fleet.ack(prompt)
    after(299)
    assert receiver.events("first") == ["epoch.published"]
    after(1), after(1)
    assert receiver.events("first") == ["epoch.published", "workers.overdue"]
    assert "Overdue: slow." in receiver.taken("first")[1]["text"]
    assert receiver.events("second") == ["epoch.published"]
    assert not Escalation.objects.exists()


def test_a_deadline_missed_while_nothing_swept_is_still_told(fleet, clock, after, hook, receiver):
    hook()
    worker = fleet.enrol("slow")
    fleet.pause()
    clock.shift(400)
    fleet.ack(worker)
    after(), after(1)
    assert receiver.events() == ["epoch.published", "workers.late"]


def test_a_stop_after_a_pause_has_an_overdue_notice_of_its_own(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause()
    after(300)
    fleet.ack(worker)
    after()
    fleet.stop()
    after(300)
    about_workers = [event for event in receiver.events() if event.startswith("workers.")]
    assert about_workers == ["workers.overdue", "workers.accounted_for", "workers.overdue"]


def test_a_page_says_who_halted_what_and_why_and_who_may_still_act(fleet, after, hook, receiver):
    hook()
    fleet.enrol("crawler_1", "fleet/a")
    obedient = fleet.enrol("obedient")
    fleet.pause(reason="provider incident")
    fleet.ack(obedient)
    after(599)
    assert not receiver.pages()
    after(1)
    [page] = receiver.pages()
    *lines, last = page["text"].splitlines()
    assert lines == [
        "Escalation: 1 worker may still act in fleet",
        "fleet was paused by ops-lead at 2026-11-03 10:00:00 UTC (epoch 1). Reason: provider incident",
        "1 of 2 unaccounted for (overdue: 1, says it stopped: 1).",
        "May still act: crawler_1.",
        "Nothing can be fenced for 1 worker, with no credential attached.",
        "Take this escalation on the board to stop the paging.",
        "http://127.0.0.1:8000/scopes/fleet",
    ]
    number, digest = last.rpartition(" ")[2].split(":")
    assert Entry.objects.get(pk=number).hash == digest


def test_a_contradicted_worker_escalates_at_once(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol("liar")
    fleet.pause()
    fleet.lie(worker)
    after()
    assert "liar (acted after the halt)" in receiver.pages()[0]["text"]


def test_a_worker_that_is_caught_after_someone_took_the_escalation_pages_at_once(fleet, after, hook, receiver):
    hook()
    first, second, _ = fleet.enrol("first"), fleet.enrol("second"), fleet.pause()
    fleet.lie(first), after(1)
    take(actor=fleet.owner, escalation_id=Escalation.objects.get().pk)
    after(1), fleet.lie(first), after(1)
    assert len(receiver.pages()) == 1
    fleet.lie(second), after(), after(1)
    assert ["second (acted after the halt)" in page["text"] for page in receiver.pages()] == [False, True]


def test_a_halt_of_several_records_has_one_escalation(fleet, after, hook, receiver):
    hook()
    fleet.enrol()
    fleet.pause()
    after(590)
    fleet.stop()
    after(10)
    assert "fleet was stopped" in receiver.pages()[0]["text"]
    after(600)
    assert Escalation.objects.count() == 1


def test_it_climbs_the_steps_and_repeats_the_last(fleet, after, hook, receiver):
    hook("one", "fleet/a"), hook("four", "fleet", step=4), hook("nine", "*", step=9)
    fleet.enrol(scope="fleet/a")
    fleet.pause("fleet/a")
    seen = []
    for seconds in (600, 299, 1, 300, 300):
        after(seconds)
        seen.append(counts(receiver, "one", "four", "nine"))
    assert seen == [[1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 1, 2]]


def test_a_failing_step_is_skipped_at_once_unless_one_of_its_channels_works(fleet, after, hook, receiver):
    hook("dead"), hook("dead-too", step=2), hook("alive", step=2), hook("last", step=3)
    receiver.answers = {"dead": 500, "dead-too": 404}
    fleet.enrol()
    fleet.pause(ack_within_seconds=600)
    after(600), after(), after()
    assert counts(receiver, "alive", "last") == [1, 0]
    assert "workers.overdue" in receiver.events("alive")
    after(300)
    assert counts(receiver, "alive", "last") == [1, 1]


def test_a_dead_last_step_falls_back_and_finds_one_page_when_it_returns(fleet, after, hook, receiver):
    hook("first"), hook("last", step=2)
    receiver.answers["last"] = 503
    fleet.enrol()
    fleet.pause()
    after(600), after(300), after(), after(300)
    assert counts(receiver, "first", "last") == [3, 0]
    assert Delivery.objects.filter(recipient="last", event="escalation.paged").count() == 1


def test_a_channel_added_to_an_open_escalation_is_paged_at_once(fleet, after, hook, receiver):
    fleet.enrol()
    fleet.pause()
    after(600)
    assert Escalation.objects.get().closed_at is None
    hook()
    after(1)
    assert len(receiver.pages()) == 1


def test_taking_it_stops_the_paging_for_a_while_and_accounts_for_nobody(fleet, after, hook, receiver):
    hook("first"), hook("second", step=2)
    worker = fleet.enrol()
    fleet.pause()
    after(600)
    responder = fleet.person("responder")
    for _double_click in range(2):
        take(actor=responder, escalation_id=Escalation.objects.get().pk)
    after(1799)
    assert counts(receiver, "first", "second") == [1, 0]
    assert len(receiver.taken("first", "escalation.taken")) == 1
    assert (fleet.verdict(worker), Escalation.objects.get().closed_at) == ("overdue", None)
    after(1)
    assert counts(receiver, "first", "second") == [2, 0]


@pytest.mark.parametrize("how", ["claimed", "fenced", "resumed"])
def test_it_closes_itself_and_says_so_once(fleet, vault, after, hook, receiver, how):
    hook(), hook("never-paged", step=2)
    worker = fleet.enrol()
    fleet.pause()
    after(600)
    {
        "claimed": lambda: fleet.ack(worker),
        "fenced": lambda: fleet.fence(worker),
        "resumed": fleet.resume,
    }[how]()
    after(), after(900)
    [closed] = receiver.taken(event="escalation.closed")
    says = {"claimed": "says it stopped: 1", "fenced": "fenced: 1", "resumed": "does not show that its workers had"}
    assert says[how] in closed["text"]
    assert Escalation.objects.get().closed_because == ("resumed" if how == "resumed" else "accounted_for")
    assert counts(receiver, "hook", "never-paged") == [1, 0]
    assert not receiver.taken("never-paged", "escalation.closed")


def test_it_reopens_when_a_claim_is_taken_back_even_if_it_had_been_taken(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause()
    after(600)
    take(actor=fleet.owner, escalation_id=Escalation.objects.get().pk)
    fleet.ack(worker, seq=1)
    after(1)
    fleet.ack(worker, seq=2, stopped=False)
    after(1)
    assert receiver.events()[-2:] == ["escalation.closed", "escalation.paged"]
    assert Escalation.objects.get().closed_at is None


def test_a_worker_that_enrols_during_the_halt_reopens_it_only_at_its_own_deadline(fleet, after):
    worker = fleet.enrol()
    fleet.pause()
    after(600)
    fleet.ack(worker)
    after()
    fleet.enrol("newcomer")
    after(599)
    assert Escalation.objects.get().closed_at
    after(1)
    assert not Escalation.objects.get().closed_at


def test_a_worker_that_keeps_changing_its_word_cannot_flood_the_channel(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause()
    after(600)
    for seq in range(1, 22):
        fleet.ack(worker, seq=seq, stopped=seq % 2 == 1)
        after(1)
    assert len(receiver.pages()) == 4
    after(300)
    assert receiver.events()[-1] == "escalation.closed"


def test_an_all_clear_that_is_still_being_retried_never_arrives_after_a_new_alarm(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause()
    after(600)
    receiver.answers["hook"] = 500
    fleet.ack(worker, seq=1)
    after()
    fleet.ack(worker, seq=2, stopped=False)
    receiver.answers.clear()
    after(1), after(60)
    assert len(receiver.pages()) == 2
    assert not receiver.taken(event="escalation.closed")


def test_an_all_clear_waits_for_the_alarm_that_it_calls_off(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol()
    fleet.pause()
    receiver.answers["hook"] = 500
    after(600)
    fleet.ack(worker)
    after()
    assert "escalation.closed" not in [each["type"] for each in receiver.received["hook"]]
    receiver.answers.clear()
    after(60)
    assert receiver.events()[-1] == "escalation.closed"


def test_paging_again_reopens_it_and_holds_it_open_until_it_is_taken(fleet, after, hook, receiver):
    hook()
    worker = fleet.enrol(scope="fleet/a")
    assert page_again(actor=SYSTEM, scope=worker.scope, why="A fence came undone.") is None
    fleet.pause()
    after(600)
    fleet.ack(worker)
    after()
    for _repeat in range(2):
        escalation = page_again(actor=SYSTEM, scope=worker.scope, why="A fence came undone.")
        after(1)
    assert len(receiver.pages()) == 2
    assert "A fence came undone." in receiver.taken()[-1]["text"]
    take(actor=fleet.owner, escalation_id=escalation.pk)
    after()
    assert receiver.events()[-1] == "escalation.closed"


def test_5000_overdue_workers_make_one_page(fleet, after, hook, receiver):
    hook()
    fleet.crowd(5000)
    fleet.pause()
    after(600)
    assert sorted(receiver.events()) == ["epoch.published", "escalation.paged", "workers.overdue"]
    [page] = receiver.pages()
    assert page["title"] == "Escalation: 5,000 workers may still act in fleet"
    assert "and 4,990 more." in page["text"]
    assert len(page["text"]) < 1000


def test_a_monitor_that_repeats_its_pause_does_not_undo_a_take(fleet, after, hook, receiver):
    hook()
    fleet.enrol()
    fleet.pause()
    after(600)
    take(actor=fleet.owner, escalation_id=Escalation.objects.get().pk)
    for _ in range(3):
        fleet.pause(), after(300)
    assert len(receiver.taken(event="workers.overdue")) == 1
    after(900)
    assert (len(receiver.taken(event="workers.overdue")), len(receiver.pages())) == (2, 2)


def test_after_the_servers_downtime_an_installation_gets_a_moment_to_call_again(fleet, clock, after, hook, receiver):
    hook()
    installation, _ = fleet.enrol(), fleet.pause()
    fleet.ack(installation, counts={"claimed": 3}), clock.shift(700)
    for pages in (0, 0, 0, 1):
        note_up(), after(), clock.shift(4)
        assert len(receiver.pages()) == pages
