import pytest

from fleetcontrol.epochs.models import LOCAL
from fleetcontrol.federation.lineage import lineage_of, mark_of
from fleetcontrol.federation.upstreams import end_upstream
from fleetcontrol.guard.connection import CallFailed
from fleetcontrol.models import Entry, Upstream
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.validation.refusals import Conflict, Invalid
from tests.board.reading import errors_beside, url
from tests.needs import free_port


def test_an_address_is_taken_as_people_paste_it_and_only_once(fleet, upstream):
    pasted = {"url": f" HTTP://{upstream.host}/api/v1/ ", "token": f" {upstream.join_token}\r\n"}
    assert fleet.follow(upstream, " Fleet/A ", **pasted).url == upstream.url
    with pytest.raises(Conflict, match="already follows"):
        fleet.follow(upstream, "fleet/a")
    assert upstream.enrolments == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("url", each) for each in ("127.0.0.1", "ftp://127.0.0.1", "http://a:b@127.0.0.1", "http://a..b", "closed")),
        *(("token", each) for each in ("wrong", "two words", "fcu_" + "a" * 40)),
        ("worker_id", "fcj_" + "a" * 40),
    ],
)
def test_a_mistake_is_refused_by_field_and_halts_nothing(fleet, upstream, field, value):
    with pytest.raises(Invalid) as refused:
        fleet.follow(upstream, **{field: f"http://127.0.0.1:{free_port()}" if value == "closed" else value})
    assert (refused.value.field, Upstream.objects.count(), upstream.enrolments) == (field, 0, 0)


def test_tokens_appear_nowhere_even_if_upstream_quotes_them(fleet, upstream, link, api, board, caplog):
    link.hear("pause", reason=f"{upstream.join_token} {upstream.rows[0]}")
    upstream.status = 500
    with pytest.raises(CallFailed) as failure:
        link.follower.listen()
    link.follower.note("trouble", str(failure.value))
    form = {"scope": "fleet/a", "url": upstream.url, "token": upstream.join_token, "worker_id": "us"}
    refused = board().post(url("add-upstream"), form)
    assert "answered 500" in errors_beside(refused, "url")
    pages = [refused, board().get(url("upstreams")), board().get(url("end-upstream", link.pk))]
    pages += [api("GET", path, fleet.secret_of(fleet.owner)) for path in ("/upstreams", "/audit", "/epochs")]
    shown = "".join(page.text for page in pages) + caplog.text
    assert "Cannot serve [masked]" in shown
    assert upstream.join_token not in shown
    assert upstream.rows[0] not in shown


@pytest.mark.parametrize(
    ("theirs", "ours", "left"), [("pause", None, "pause"), ("stop", "pause", "stop"), ("pause", "stop", "stop")]
)
def test_ending_a_halted_link_leaves_an_unbroken_local_halt_that_an_owner_can_lift(fleet, link, theirs, ours, left):
    if ours:
        fleet.publish(ours)
    link.hear(theirs)
    halt = fleet.standing().halt
    for _ in range(2):
        end_upstream(actor=fleet.owner, upstream_id=link.pk)
    link.hear("run")
    assert (fleet.standing().own_record(LOCAL).state, fleet.standing().halt) == (left, halt)
    assert Entry.objects.filter(action="upstream.ended").count() == 1
    fleet.resume()
    assert fleet.standing().state == "run"


def test_an_ended_link_hears_nothing_forgets_its_tokens_and_lets_its_scope_retire(fleet, upstream, link, clock):
    other = fleet.follow(upstream, "fleet/b")
    with pytest.raises(Conflict, match="End that link first"):
        retire_scope(actor=fleet.owner, scope="fleet/b")
    for pk in (link.pk, other.pk):
        end_upstream(actor=fleet.owner, upstream_id=pk)
    retire_scope(actor=fleet.owner, scope="fleet/b")
    link.follower.report()
    clock.shift(600)
    fleet.sweep()
    assert (link.row.status, link.row.join_token, link.row.row_token, link.states()) == ("ended", "", "", [])


def test_unlinking_during_a_halt_withdraws_the_claim_and_signs_off_only_after_it(fleet, api):
    row = fleet.enrol("them")
    fleet.pause()
    fleet.ack(row, seq=9)
    for _ in range(2):
        assert api("POST", "/workers/me/unlink", row.secret, {"seq": 2}).json() == {"left": False}
    assert fleet.verdict(row) == "draining"
    fleet.resume()
    assert api("POST", "/workers/me/unlink", row.secret, {}).json() == {"left": True}
    assert (fleet.verdict(row), Entry.objects.filter(action="worker.unlinked").count()) == (None, 1)


def test_of_links_that_closed_a_loop_unnoticed_only_the_newest_ends(fleet, upstream, link, clock):
    link.hear("pause")
    upstream.lineage = {mark_of("fleet"): "9" * 20}
    link.said()
    assert link.row.status == "following"
    upstream.lineage = {mark_of("fleet"): "0" * 20}
    clock.shift(1)
    link.follower._traced_at -= 60
    link.follower.report()
    assert (link.row.status, "loop" in link.row.ended_because, fleet.standing().state) == ("ending", True, "pause")


def test_a_lineage_holds_what_is_followed_from_above_and_names_no_scope(fleet, upstream):
    upstream.lineage = {"abc:def": ""}
    fleet.follow(upstream, "fleet/a")
    assert ("abc:def" in lineage_of("fleet/a/eu"), "abc:def" in lineage_of("fleet/b")) == (True, False)
    assert "fleet" not in str(lineage_of("fleet/a/eu"))
