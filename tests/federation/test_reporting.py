import json

from fleetcontrol.federation import following
from fleetcontrol.federation.following import Follower
from fleetcontrol.models import Upstream
from fleetcontrol.scopes.tokens import add_scope_token, revoke_token
from fleetcontrol.verdicts.observers import note_backlog


def test_it_claims_only_when_all_have_answered_the_mirrored_record_and_withdraws_for_a_newcomer(fleet, upstream, link):
    first, second = fleet.enrol("secret-name"), fleet.enrol("other", "fleet/a/eu")
    fleet.pause()
    fleet.ack(first)
    fleet.ack(second)
    assert link.said() == (0, False)
    link.hear("pause", 7)
    assert link.said() == (7, False)
    fleet.ack(first, last_completed_action="secret-action")
    assert link.said() == (7, False)
    fleet.ack(second)
    assert link.said() == (7, True)
    fleet.enrol("newcomer")
    assert link.said() == (7, False)
    assert {name: count for name, count in upstream.acks[-1]["counts"].items() if count} == {"claimed": 2, "waiting": 1}
    assert "secret" not in json.dumps([request.get_data(as_text=True) for request in upstream.requests])


def test_evidence_withdraws_the_claim(fleet, link, api, clock):
    worker = fleet.enrol()
    link.hear("pause")
    fleet.ack(worker)
    assert link.said() == (1, True)
    clock.shift(1)
    assert api("GET", "/gate", worker.secret).status_code == 403
    assert link.said() == (1, False)


def test_with_no_workers_it_claims_nothing(link):
    link.hear("stop")
    assert link.said() == (1, False)


def test_a_report_is_repeated_only_after_a_break_in_contact(upstream, link):
    for _ in range(3):
        link.hear()
        link.said()
    assert len(upstream.acks) == 1
    upstream.status = 503
    link.hear()
    upstream.status = None
    link.hear()
    link.said()
    assert len(upstream.acks) == 2


def test_while_running_counts_go_up_only_now_and_then(fleet, upstream, link, monkeypatch):
    monkeypatch.setitem(following._COUNTS_SECONDS, False, 3600)
    link.said()
    fleet.enrol()
    link.said()
    assert len(upstream.acks) == 1
    monkeypatch.setitem(following._COUNTS_SECONDS, False, 0)
    link.said()
    link.said()
    assert [ack["counts"]["running"] for ack in upstream.acks] == [0, 1]


def test_after_a_restore_here_its_next_report_still_outranks_the_last(upstream, link):
    link.hear("pause")
    link.said()
    Upstream.objects.update(seq=0)
    link.follower = Follower(link.row)
    link.hear()
    link.said()
    assert [ack["seq"] for ack in upstream.acks] == [1, 2]


def test_held_goes_up_as_a_claim_unless_upstream_says_that_it_knows_the_verdict(fleet, upstream, link, monkeypatch):
    monkeypatch.setattr(following, "_LINEAGE_SECONDS", 0)
    monkeypatch.setitem(following._COUNTS_SECONDS, True, 0)
    gateway, _ = fleet.gateway(), fleet.agent()
    link.hear("pause")
    fleet.report(gateway)
    assert link.said() == (1, True)
    assert (upstream.acks[-1]["counts"]["claimed"], "held" in upstream.acks[-1]["counts"]) == (2, False)
    upstream.verdicts = ["claimed", "held"]
    link.said(), link.said()
    assert (upstream.acks[-1]["counts"]["claimed"], upstream.acks[-1]["counts"]["held"]) == (1, 1)


def test_a_verdict_of_a_newer_release_is_taken_and_shown(fleet, api, board):
    them, epoch = fleet.enrol("them"), fleet.pause().stop_epoch
    body = {"worker_id": "them", "enforced_epoch": epoch, "believes_stopped": True, "counts": {"parked": 2}}
    assert api("POST", "/acks", them.secret, body).status_code == 201
    assert "it says: 2 parked." in board().get("/scopes/fleet").text


def test_it_claims_nothing_while_a_worker_could_be_going_on_unseen(fleet, link):
    worker, (token, _) = fleet.enrol(), fleet.join_token_that(may_continue=True)
    link.hear("pause"), fleet.ack(worker)
    assert link.said() == (1, False)
    revoke_token(actor=fleet.owner, token_id=token.pk)
    assert link.said() == (1, True)


def test_it_claims_nothing_while_an_observers_reports_wait_to_be_judged(fleet, link, clock):
    worker, (_, secret) = fleet.enrol(), add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")
    link.hear("pause"), fleet.ack(worker), note_backlog([secret])
    assert link.said() == (1, False)
    clock.shift(3)
    assert link.said() == (1, True)
