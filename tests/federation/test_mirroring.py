import pytest

from fleetcontrol.federation import mirroring
from fleetcontrol.federation.following import Follower, Replaced, hold_links
from fleetcontrol.models import Entry
from tests.board.reading import url, words


def test_each_upstream_change_is_one_local_record_that_names_it(fleet, upstream, link):
    fleet.pause("fleet/b")
    for state, epoch in (("pause", 40), ("pause", 41), ("stop", 42), ("run", 50)):
        link.hear(state, epoch, decision_ref="INC-1")
        link.hear()
        assert fleet.standing("fleet/a/eu").state == state
    assert [(r.stop_epoch, r.authority_ref) for r in link.records()] == [
        (local, f"upstream:{upstream.url}/epochs/{theirs}") for local, theirs in ((2, 40), (3, 41), (4, 42), (5, 50))
    ]
    assert {(r.stop_owner, r.reason, r.decision_ref) for r in link.records()} == {
        (f"them at {upstream.host}", "theirs", "INC-1")
    }


def test_a_link_to_a_halted_scope_halts_at_once(fleet, upstream):
    upstream.publish("stop")
    fleet.follow(upstream)
    assert fleet.standing().state == "stop"


def test_local_owners_can_be_stricter_and_never_looser(fleet, link, board):
    link.hear("pause")
    fleet.resume()
    assert fleet.standing().state == "pause"
    fleet.stop()
    assert "so no resume here lifts it" in words(board().get(url("publish", scope="fleet", state="run")))
    link.hear("run")
    assert fleet.standing().state == "stop"


def test_local_deadlines_are_no_later_than_upstreams(link):
    times = {"effective_at": "2020-01-01T00:00:00Z", "ack_required_by": "2020-01-01T00:00:07Z"}
    link.hear("pause", **times, escalate_at="2021-01-01T00:00:00Z")
    (record,) = link.records()
    assert [(due - record.effective_at).seconds for due in (record.ack_required_by, record.escalate_at)] == [7, 600]


def test_a_fault_before_the_commit_loses_the_reading_with_the_record(link, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(mirroring, "enact", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            link.hear("pause")
    assert (link.row.epoch, link.states()) == (0, [])
    link.hear()
    link.hear()
    assert link.states() == ["pause"]


@pytest.mark.parametrize(("epoch", "echoes"), [(9, True), (10, True), (11, False)], ids=["lower", "same", "cached"])
def test_a_stale_answer_never_loosens_and_renews_no_lease(fleet, upstream, link, clock, epoch, echoes):
    link.hear("stop", 10)
    heard_at, upstream.echoes = link.row.heard_at, echoes
    clock.shift(1)
    link.hear("run", epoch)
    link.hear("pause", epoch)
    assert (link.states(), link.row.heard_at, bool(link.row.trouble)) == (["stop"], heard_at, True)


def test_a_restored_upstream_can_still_halt_and_is_answered(fleet, link):
    worker = fleet.enrol()
    link.hear("run", 10)
    link.hear("pause", 3)
    link.hear()
    fleet.ack(worker)
    assert (link.states(), link.said()) == (["pause"], (3, True))
    link.hear("run", 4)
    assert link.states() == ["pause"]


def test_an_answer_that_took_a_lease_does_not_resume(upstream, link, clock):
    link.hear("pause")
    answer = upstream.answer
    upstream.answer = lambda request: (clock.shift(60), answer(request))[1]
    link.hear("run")
    assert link.states() == ["pause"]


def test_silence_for_a_lease_pauses_visibly_until_upstream_is_back(fleet, link, clock, board):
    clock.shift(59)
    fleet.sweep()
    assert link.states() == []
    clock.shift(1)
    fleet.sweep()
    fleet.sweep()
    assert (link.states(), link.row.status) == (["pause"], "unreachable")
    assert "is unreachable" in words(board().get(url("overview")))
    assert "is unreachable" in words(board(fleet.person("auditor", "fleet/a")).get(url("overview")))
    link.hear()
    link.hear()
    assert (link.states(), link.row.status) == (["pause", "run"], "following")
    assert "is unreachable" not in words(board().get(url("overview")))
    history = Entry.objects.filter(subject=link.source).order_by("pk").values_list("action", flat=True)
    assert list(history) == ["upstream.added", "upstream.unreachable", "upstream.reached"]


def test_a_link_whose_follower_never_starts_pauses(fleet, upstream, clock):
    fleet.follow(upstream)
    clock.shift(60)
    fleet.sweep()
    assert fleet.standing().state == "pause"


def test_silence_never_loosens_a_mirrored_stop(fleet, link, clock):
    link.hear("stop")
    clock.shift(60)
    fleet.sweep()
    link.hear()
    assert link.states() == ["stop"]


def test_a_halt_published_during_the_silence_follows_the_pause_with_no_gap(fleet, link, clock):
    clock.shift(60)
    fleet.sweep()
    link.hear("stop")
    assert link.states() == ["pause", "stop"]


def test_a_401_enrols_again_and_reports_afresh(upstream, link):
    link.said()
    upstream.rows.clear()
    link.hear("pause")
    link.hear()
    assert (upstream.enrolments, link.states(), link.said()) == (2, ["pause"], (1, False))


@pytest.mark.parametrize(
    "text", [None, 7, "", "\x00\ud800", "<b>x</b>\u202e" * 900, "a ghp_" + "a" * 30], ids=lambda text: ascii(text)[:9]
)
def test_whatever_upstream_writes_the_halt_goes_out_as_clean_text(link, board, text):
    link.hear("pause", reason=text, stop_owner=text, decision_ref=text, effective_at=text, ack_required_by=text)
    (record,) = link.records()
    assert 0 < len(record.reason) <= 2000
    assert max(len(record.decision_ref), len(record.stop_owner) - 30) <= 200
    kept = record.reason + record.stop_owner + record.decision_ref
    assert kept.isprintable()
    assert "ghp_" not in kept
    assert "<b>x" not in board().get(url("scope", "fleet")).text


def test_one_process_holds_a_link_until_it_stops_renewing_and_then_can_change_nothing(upstream, link, clock):
    first = Follower(hold_links("first")[link.pk])
    for _ in range(4):
        clock.shift(2)
        assert (list(hold_links("first")), list(hold_links("second"))) == ([link.pk], [])
    clock.shift(3)
    assert (list(hold_links("second")), list(hold_links("first"))) == ([link.pk], [])
    upstream.publish("pause")
    for job in (first.listen, first.report):
        with pytest.raises(Replaced):
            job()
    assert link.states() == []


def test_an_upstreams_roll_call_is_not_mirrored_as_a_resume_unless_a_resume_was_missed(link):
    link.hear("pause", 1)
    link.hear("run", 3, drill=True)
    link.hear("run", 4, drill=True)
    assert (link.states(), link.row.ack_epoch) == (["pause", "run"], 4)
