import re

import pytest
from django.utils import timezone

from fleetcontrol.models import Grant
from fleetcontrol.reports.incident import Incident
from fleetcontrol.reports.verify_database import current_head
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.verdicts.events import Event
from fleetcontrol.verdicts.observers import report_activity
from fleetcontrol.verdicts.vouching import retire
from fleetcontrol.workers.leaving import sign_off
from tests.board.reading import url, words


@pytest.fixture
def report(fleet):
    return lambda epoch=1: Incident(Authority(fleet.owner), epoch)


def story_in(client):
    return re.search("fleetcontrol incident report(.*)Made for", words(client.get(url("download-epoch", 1))))[1]


def verdicts(report):
    return {row.worker_id: row.verdict for row in report.workers}


def test_the_report_tells_the_whole_story_whatever_happens_afterwards(story, fleet, board, clock):
    client = board()
    before = story_in(client)
    for told in (
        "2 of 5 were unaccounted for; 1 said they had stopped; 1 vouched for; 1 fenced.",
        "Given to ops-lead by system:server",
        "Acknowledgements due after 10 s: 2 of 5 accounted for.",
        "Said it stopped at 2026-11-03 10:00:04 UTCWas seen to act at 2026-11-03 10:00:12 UTCwired money",
        "Last action: sent reply 7",
        "Vouched for by ops-lead at 2026-11-03 10:00:12 UTChost is off",
        "ticket-8 obeys abandoned: halted",
        "Taken by ops-lead for fleet",
        "on-call fleet was paused by ops-lead Not delivered",
        "fence.read_back vault a",
        "fence.lifted vault a",
        "fleet by ops-lead at 2026-11-03 10:00:30 UTC all clear",
    ):
        assert told in before
    assert "long-gone" not in before

    clock.shift(60)
    sign_off(actor=story.obeys)
    retire(actor=fleet.owner, worker=story.vouched.pk, reason="gone")
    fleet.enrol("newcomer")
    fleet.stop()
    fleet.ack(story.silent)
    fleet.ack(story.silent, 1)
    assert story_in(client) == before


def test_the_download_is_one_file_that_needs_nothing_and_carries_a_checkpoint(story, board):
    response = board().get(url("download-epoch", 1))
    assert response["Content-Disposition"] == 'attachment; filename="fleetcontrol-epoch-1.html"'
    assert not re.findall(r'(?:href=|src=|url\()"(?!#)|<script|@import', response.text)
    assert str(current_head()) in response.text


def test_a_reader_of_a_child_sees_the_parents_record_and_nothing_of_the_siblings(story, fleet, board):
    page = words(board(fleet.person("auditor", "fleet/a")).get(url("epoch", 1)))
    assert "Störung beim Anbieter" in page
    assert "0 of 2 were unaccounted for" in page
    assert not re.findall("lies|silent|keyed|wired|fleet/b|on-call|vault|Given to", page)


def test_the_grant_is_shown_after_it_is_revoked(fleet, board):
    dana = fleet.person("responder", name="dana")
    fleet.pause(actor=dana)
    revoke_grant(actor=fleet.owner, grant_id=Grant.objects.get(user=dana.user).pk)
    assert re.search("Given to dana by ops-lead, [^.]+. Revoked by ops-lead", words(board().get(url("epoch", 1))))


def test_verdicts_are_right_during_a_halt_and_after_it_whether_or_not_a_sweep_has_run(clock, fleet, report):
    late, _ = fleet.enrol("late"), fleet.enrol("silent")
    fleet.pause()
    clock.shift(301)
    fleet.ack(late)
    fleet.ack(fleet.enrol("newcomer"))
    for step in (lambda: None, fleet.resume, fleet.sweep):
        step()
        assert verdicts(report()) == {"silent": "overdue", "late": "claimed", "newcomer": "claimed"}
        assert [row.worker_id for row in report().workers if row.late] == ["late"]


def test_a_scope_that_stays_halted_after_its_parents_resume_is_followed_to_its_own(fleet, report):
    held, freed = fleet.enrol("held", "fleet/a"), fleet.enrol("freed", "fleet/b")
    fleet.pause("fleet/a")
    fleet.pause()
    fleet.resume()
    fleet.ack(held)
    fleet.ack(freed)
    assert report(2).goes_on
    fleet.resume("fleet/a")
    fleet.sweep()
    assert verdicts(report(2)) == {"held": "claimed", "freed": "waiting"}
    assert ([each.stop_epoch for each in report(2).resumes], report(2).goes_on) == ([3, 4], False)


def test_evidence_that_arrives_after_the_resume_is_shown_beside_the_claim(clock, fleet, board):
    observer = Actor.of_token(add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[0])
    worker = fleet.enrol("sly")
    fleet.pause()
    fleet.ack(worker)
    clock.shift(10)
    event = Event(id="1", at=timezone.now(), action="wired money", worker_id="sly")
    clock.shift(10)
    fleet.resume()
    fleet.sweep()
    clock.shift(10)
    report_activity(actor=observer, events=[event])
    page = words(board().get(url("epoch", 1)))
    assert "There is evidence that 1 acted" in page
    assert "as was learned after the halt" in page


def test_the_plot_rises_with_each_claim_and_marks_both_deadlines(clock, fleet, report):
    worker, _ = fleet.enrol("first"), fleet.enrol("second")
    fleet.pause(ack_within_seconds=54, escalate_after_seconds=100)
    clock.shift(27)
    fleet.ack(worker)
    fleet.sweep()
    clock.shift(54)
    plot = report().plot
    assert plot.layers["claimed"] == "M0 100H25.00V50.00H75.00V100Z"
    assert plot.layers["fenced"] == "M0 100H75.00V100Z"
    assert [(mark.x, mark.accounted) for mark in plot.deadlines] == [(50, 1), (92.59, None)]


def test_a_crowd_is_paged_on_the_board_and_whole_in_the_download(fleet, board):
    fleet.pause()
    assert "No workers were known" in words(board().get(url("epoch", 1)))
    for number in range(10):
        fleet.enrol(f"w{number}")
    fleet.crowd(60)
    page, whole = (board().get(url(name, 1)) for name in ("epoch", "download-epoch"))
    assert [each.text.count('<tr id="worker-') for each in (page, whole)] == [50, 70]
    assert "4 more entries of worker.enrolled" in words(page)


def test_what_observers_saw_stands_beside_each_worker_and_in_the_export_though_it_is_no_evidence(
    fleet, clock, client, api
):
    fleet.enrol("silent"), fleet.enrol("idle"), fleet.pause(ack_within_seconds=2), clock.shift(1)
    fleet.observe({"worker_id": "silent", "action": "mailed a"}), clock.shift(4)
    fleet.observe({"worker_id": "silent", "action": "mailed b"}, {"worker_id": "stranger", "action": "paid c"})
    fleet.resume()
    client.force_login(fleet.owner.user)
    story = story_in(client)
    assert re.search("silent.*An observer saw 2 actions of it in the halt.{30,60}mailed b", story)
    assert re.search("stranger.*An observer saw 1 action of it in the halt.{30,60}paid c", story)
    assert story.count("Nothing was observed") == 1
    export = b"".join(api("GET", "/audit/export", fleet.secret_of(fleet.owner)).streaming_content)
    assert [action in export for action in (b"mailed a", b"mailed b", b"paid c")] == [True] * 3


def test_a_sign_off_after_the_scopes_own_deadline_is_late_as_on_the_board(fleet, clock, report):
    worker = fleet.enrol(scope=fleet.scope("fleet/quick", ack_within_seconds=5).name)
    fleet.pause(), clock.shift(6), sign_off(actor=worker), fleet.resume()
    assert [(row.verdict, row.late) for row in report().workers] == [("claimed", True)]
