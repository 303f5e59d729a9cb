"""The board says what is so, in the ordinary cases where it is easy to mislead."""

import re

import pytest
from django.db import connection

from fleetcontrol.audit.actions import Action
from fleetcontrol.board.tags import duration
from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.schedules import schedule_drill, start_scheduled_drills
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Entry, Record
from fleetcontrol.reports.sentences import _SENTENCES
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.verdicts.resumes import approve
from fleetcontrol.workers.enrolment import declare
from tests.board.reading import errors_beside, url, words


def line_of(response, worker):
    found = re.search(rf'<tr id="worker-{worker.pk}".*?</tr>', response.text, re.DOTALL)[0]
    return " ".join(re.sub("<[^>]+>", " ", found).split())


def downloaded(response):
    return b"".join(response.streaming_content).decode()


def test_the_filters_count_what_the_search_leaves(fleet, board):
    mailer, *_ = (fleet.enrol(name) for name in ("mailer-a", "mailer-b", "crawler"))
    fleet.pause(), fleet.ack(mailer)
    said = words(board().get(url("scope", "fleet", q="mailer")))
    assert "2 of 3 unaccounted for" in said
    assert "All 2 Unaccounted for 1" in said


def test_vouching_returns_to_the_filtered_list(fleet, board):
    worker, epoch = fleet.enrol(), fleet.pause().stop_epoch
    body = {"worker": f"{worker.pk}:{epoch}", "reason": "saw it", "view": "verdict=waiting&q=w"}
    assert board().post(url("attest", "fleet"), body).url == url("scope", "fleet", verdict="waiting", q="w")


def test_a_resume_counts_a_worker_that_stays_fenced_once_and_not_as_freed(fleet, board, vault):
    suspect, *_ = (fleet.enrol(f"w{number}") for number in range(3))
    fleet.stop(), fleet.sweep(), fleet.fence(suspect)
    said = words(board().get(url("publish", scope="fleet", state="run")))
    assert "Lets 2 workers act again. 1 stays fenced." in said
    assert "1 fence stays" in said
    fleet.resume(), fleet.sweep()
    assert "0 of 1" not in words(board().get(url("overview")))


def test_pausing_everything_leaves_a_settled_pause_alone(fleet, board):
    responder, worker = fleet.person("responder", "fleet/a"), fleet.enrol(scope="fleet/a")
    fleet.pause("fleet/a", actor=responder), fleet.ack(worker)
    page = board(responder).post(url("pause-everything"), {"reason": "why"}, follow=True)
    assert "'fleet/a' was already paused" in words(page)
    assert (Record.objects.count(), fleet.verdict(worker)) == (1, "claimed")
    board(fleet.person("responder", "fleet/a", "another")).post(url("pause-everything"), {"reason": "another cause"})
    with pytest.raises(Conflict):
        fleet.resume("fleet/a", seen_epoch=1)


@pytest.mark.parametrize("state", ["pause", "stop"])
def test_pausing_everything_calls_off_a_resume_that_waits_for_its_second_owner(fleet, board, state):
    fleet.scope("fleet/c", owners_to_resume=2)
    fleet.publish(state, "fleet/c", actor=(second := fleet.person("owner", "fleet/c")))
    request = fleet.resume("fleet/c")
    board(second).post(url("pause-everything"), {"reason": "why"})
    with pytest.raises(Conflict):
        approve(actor=second, resume_id=request.pk)
    assert fleet.standing("fleet/c").state == state


def test_an_overdue_row_says_why_and_rows_of_one_id_differ(fleet, board, clock):
    busy, silent = fleet.enrol("twin"), fleet.enrol("twin")
    fleet.pause(ack_within_seconds=5), fleet.ack(busy, stopped=False)
    clock.shift(6)
    page = board().get(url("scope", "fleet"))
    assert f"row {busy.pk}, enrolled 6 s ago overdue still finishing work" in line_of(page, busy)
    assert f"row {silent.pk}," in line_of(page, silent)
    assert "finishing" not in line_of(page, silent)


def test_easing_under_a_stop_from_above_says_that_it_stays_stopped(fleet, board):
    fleet.stop("fleet/a")
    address = url("publish", scope="fleet/a", state="pause")
    assert "stays stopped" not in words(board().get(address))
    fleet.stop()
    assert "It stays stopped, by the stop of fleet in epoch 2" in words(board().get(address))


def test_a_report_puts_those_that_never_answered_before_the_obedient(fleet, board, vault):
    obeys, silent = fleet.enrol("a-obeys"), fleet.enrol("b-silent")
    epoch = fleet.stop().stop_epoch
    fleet.ack(obeys), fleet.fence(obeys, "a"), fleet.fence(silent, "b"), fleet.resume()
    page = board().get(url("epoch", epoch))
    assert "2 fenced, of which 1 had said they had stopped. 1 never answered." in words(page)
    assert re.findall(r'<tr id="worker-(\d+)"', page.text) == [str(silent.pk), str(obeys.pk)]
    assert "never answered" in line_of(page, silent)


def test_the_history_and_its_export_name_who_missed_a_deadline_or_was_fenced(fleet, board, clock, vault):
    obeys, silent = fleet.enrol("obeys"), fleet.enrol("silent")
    fleet.channel("http://127.0.0.1:9/hook")
    fleet.pause(ack_within_seconds=5), fleet.ack(obeys)
    clock.shift(6)
    fleet.sweep(), fleet.fence(silent)
    client = board()
    said = words(client.get(url("history", worker="silent")))
    assert "The deadline in the halt of epoch 1 was missed by silent." in said
    assert re.search(r"New verdicts: [^.]*silent \(overdue\)", said)
    assert "ops-lead requested a fence on silent. “a test”" in said
    assert "ops-lead paused fleet. “a test”" in words(client.get(url("history")))
    assert "was missed" not in words(client.get(url("history", worker="obeys")))
    lines = downloaded(client.get(url("export-history", format="csv"))).splitlines()
    assert [",silent," in line for line in lines if ",deadline.missed," in line] == [True]


def test_every_action_has_a_sentence():
    assert set(_SENTENCES) == set(Action)


def test_the_second_or_minute_in_which_a_pause_took_effect_reads_as_paused(fleet, board, clock):
    clock.shift(30.5)
    took_effect = fleet.pause().effective_at
    clock.shift(3600)
    for typed in (f"{took_effect:%F %T}", f"{took_effect:%F %R}"):
        said = words(board().get(url("in-force", scope="fleet", at=typed)))
        assert "was Paused" in said
        assert "It changed within the time that you gave" in said


@pytest.mark.parametrize("damage", ["details = '[]'", "details = '{\"record\": 5}'", "action = 'who.knows'"])
def test_a_damaged_entry_is_marked_and_hides_no_other(fleet, board, drop_triggers, damage):
    worker, epoch = fleet.enrol(), fleet.pause().stop_epoch
    fleet.end(worker), fleet.resume()
    client = board()
    drop_triggers()
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE {Entry._meta.db_table} SET {damage} WHERE action = 'worker.ended'")
    for address in (url("history"), url("epoch", epoch), url("worker", worker.pk)):
        assert words(client.get(address)).count("This entry was altered") == 1
    for format, heading in (("csv", 1), ("jsonl", 0)):
        lines = downloaded(client.get(url("export-history", format=format))).splitlines()
        assert len(lines) == Entry.objects.count() + heading


def test_readiness_says_that_a_drill_was_skipped(fleet, board, clock, run):
    schedule_drill(actor=fleet.owner, scope="fleet", kind="roll_call", every_days=1)
    fleet.pause()
    clock.shift(86_400)
    run(70), start_scheduled_drills()
    found = next(each for each in check_readiness(actor=fleet.owner, scope="fleet").checks if each["name"] == "drill")
    assert "was skipped" in found["detail"]
    assert "never been drilled" not in words(board().get(url("readiness", "fleet")))


def test_a_roll_call_is_no_resume(fleet, board):
    start_drill(actor=fleet.owner, scope="fleet", kind="roll_call")
    attend_drills()
    assert "ops-lead called the roll of fleet." in words(board().get(url("history")))
    assert "No entry that you can see matches" in words(board().get(url("history", state="run")))


def test_a_duration_is_exact():
    assert list(map(duration, (0, 59, 100, 120, 3660))) == ["0 s", "59 s", "1 min 40 s", "2 min", "1 h 1 min"]


def test_a_fence_in_a_running_scope_also_holds_the_guard(fleet, board):
    suspect, other, client = fleet.enrol("suspect"), fleet.enrol("other"), board()
    assert re.search(r'name="pause"[^>]* checked', client.get(url("fence-worker", suspect.pk)).text)
    client.post(url("fence-worker", suspect.pk), {"reason": "why", "pause": "on"})
    assert [fleet.feed(each).state for each in (suspect, other)] == ["pause", "run"]
    assert suspect.fences.exists()


def test_a_fence_is_placed_though_a_stop_has_overtaken_its_pause(fleet, board):
    suspect = fleet.enrol("suspect")
    fleet.stop(only={"workers": ["suspect"]})
    board().post(url("fence-worker", suspect.pk), {"reason": "why", "pause": "on"})
    assert (fleet.feed(suspect).state, suspect.fences.filter(reason="why").exists()) == ("stop", True)


def test_a_worker_cut_off_through_a_shared_credential_is_told_by_which_fence(fleet, board, vault):
    suspect, sharer = fleet.enrol("suspect", "fleet/a"), fleet.enrol("sharer", "fleet/b")
    attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=sharer.pk)
    fleet.fence(suspect)
    assert "disabled by the fence on suspect in fleet/a" in words(board().get(url("worker", sharer.pk)))
    said = words(board(fleet.person("owner", "fleet/b")).get(url("worker", sharer.pk)))
    assert "a fence in a scope that you cannot see" in said
    assert "suspect" not in said


def test_a_channel_above_is_said_to_cover_the_scope(fleet, board):
    client = board(fleet.person("auditor", "fleet/a"))
    assert "nobody is called" in words(client.get(url("channels")))
    fleet.channel("http://127.0.0.1:9/hook")
    assert "A channel above covers fleet/a" in words(client.get(url("channels")))


def test_a_declared_worker_that_never_started_is_not_running_and_a_second_is_warned_of(fleet, board):
    worker = declare(actor=fleet.owner, worker_id="nightly", scope="fleet").worker
    assert "not started" in line_of(board().get(url("scope", "fleet")), worker)
    page = board().post(url("declare-worker"), {"worker_id": "nightly", "scope": "fleet"})
    assert "fleet already has a worker called nightly" in words(page)


@pytest.mark.parametrize(
    ("address", "body", "field", "cause"),
    [
        (
            ("schedule-drill", "fleet"),
            {"kind": "roll_call", "every_days": 7, "first_at": "01/02/2027 14:00"},
            "first_at",
            "year first",
        ),
        (
            ("add-person",),
            {"username": "new", "role": "owner"},
            "scope",
            "Choose the scope in which they have that role",
        ),
    ],
)
def test_a_form_names_what_is_missing_or_ambiguous(board, address, body, field, cause):
    assert cause in errors_beside(board().post(url(*address), body), field)


def test_a_refused_channel_asks_for_its_url_again(board):
    page = board().post(url("add-channel"), {"scope": "fleet", "url": "slack://A/B/C", "step": "x"})
    assert "Paste the URL again" in words(page)
    assert "slack://A" not in page.text


def test_an_escalation_for_a_fence_that_came_undone_gives_that_cause(fleet, board, vault, attach, run):
    attach("a", fleet.enrol()), fleet.stop(), run()
    vault.off.clear()
    run(8), run()
    assert "came undone" in words(board().get(url("overview")))
