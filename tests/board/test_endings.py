import pytest

from fleetcontrol.board.replicas import replica_name
from fleetcontrol.workers.acks import InFlight, Outcome
from fleetcontrol.workers.leaving import sign_off
from tests.board.reading import rows, url, words

SCOPE = url("scope", "fleet")


@pytest.mark.parametrize(
    ("worker_id", "name"),
    [
        ("crawler-7d9f8b6c5-x2x9z/agent", "crawler-*/agent"),
        ("nightly-29012345-b7k2p/job", "nightly-*/job"),
        ("indexer-12", "indexer-*"),
        ("ip-10-0-3-17/worker", "ip-*/worker"),
        ("3f2a9c81d0b4/python", "*/python"),
        ("celery@host7", "celery@host*"),
        ("gpt-4-writer", "gpt-4-writer"),
        ("mailer", "mailer"),
    ],
)
def test_replicas_are_told_by_their_names(worker_id, name):
    assert replica_name(worker_id) == name


def test_three_hundred_replicas_are_one_line_until_one_of_them_differs(fleet, board, clock):
    fleet.crowd(300)
    page = board().get(SCOPE)
    assert (rows(page), "crowd-* 300 replicas" in words(page)) == ([], True)
    odd = fleet.enrol("crowd-300", labels={"version": "2"})
    assert rows(board().get(SCOPE)) == ["crowd-300"]
    assert len(rows(board().get(url("scope", "fleet", like="crowd-*")))) == 50
    fleet.end(odd)
    clock.shift(61)
    assert len(rows(board().get(SCOPE))) == 50  # Each is out of contact.


def test_in_a_halt_those_that_are_unaccounted_for_have_lines_of_their_own_and_say_what_they_do(fleet, board, clock):
    busy, ended, *others = [fleet.enrol(f"pod-{number}") for number in range(8)]
    fleet.pause()
    fleet.ack(busy, stopped=False, in_flight=[InFlight("send", "<b>the refund</b>", 100)])
    fleet.end(ended, "OOMKilled")
    for each in others:
        fleet.ack(each)
    clock.shift(30)
    page = board().get(SCOPE)
    assert rows(page) == ["Unaccounted for", "pod-0", "Accounted for", "pod-1"]
    for said in "1 of 8 unaccounted for; 6 say they stopped; 1 seen to end.", "pod-* 6 replicas", "OOMKilled":
        assert said in words(page)
    for address in SCOPE, url("worker", busy.pk):
        assert "In flight: send: <b>the refund</b>, begun 2 min ago" in words(board().get(address))
    assert "In flight for 1 min 40 s: send: <b>the refund</b>" in words(board().get(url("epoch", 1)))


def test_after_a_resume_the_board_and_the_api_say_who_has_not_come_back(fleet, board, api, clock):
    back, replaced, killed, left, silent = map(fleet.enrol, ("back", "replaced", "killed", "left", "silent"))
    fleet.stop()
    fleet.end(replaced), fleet.end(killed), sign_off(actor=left)
    clock.shift(1)
    fleet.resume()
    clock.shift(1)
    fleet.ack(back, stopped=False), fleet.enrol("replaced")
    said = "2 of 5 are running again; 2 were ended by the stop; 1 has not been heard from since."
    assert f"{said} Not back: silent, killed, left." in words(board().get(SCOPE))
    assert api("GET", "/reconciliation?scope=fleet", fleet.secret_of(fleet.owner)).json()["returns"]["words"] == said
    fleet.ack(silent, stopped=False), fleet.enrol("killed"), fleet.enrol("left")
    assert "running again" not in words(board().get(SCOPE))


def test_an_owner_finds_what_was_cut_short_and_marks_it(fleet, board):
    worker, client = fleet.enrol(), board()
    fleet.stop()
    cut = [
        Outcome("harmless", "canceled", effect="none"),
        Outcome("<i>refund</i>", "failed", effect="unknown", ref="r-7"),
    ]
    fleet.ack(worker, outcomes=cut)
    assert "1 piece of work that was cut short in the last day" in words(client.get(SCOPE))
    for address in url("interruptions", scope="fleet"), url("epoch", 1):
        listed = words(client.get(address)).partition("Its effect")[2]
        assert listed.index("<i>refund</i> Ref: r-7 unknown") < listed.index("harmless did not happen")
    assert "Nothing was ticked" in words(client.post(url("deal-with"), {"note": "kept"}))
    ticked = {"interruption": worker.interruptions.get(effect="unknown").pk, "note": "it had gone out"}
    assert "refund" not in words(client.post(url("deal-with", scope="fleet"), ticked, follow=True))
    assert "it had gone out" in words(client.get(url("interruptions", all=1)))
    assert "cut short" not in words(client.get(SCOPE))


def test_a_wrong_witness_is_named_on_the_workers_page_and_in_the_report(fleet, board, api, clock):
    worker = fleet.enrol()
    fleet.pause()
    fleet.end(worker, "OOMKilled")
    assert "Seen to end." in words(board().get(url("worker", worker.pk)))
    clock.shift(5)
    api("GET", "/feed", worker.secret)
    for address in SCOPE, url("worker", worker.pk), url("epoch", 1):
        assert "witness was wrong" in words(board().get(address))
