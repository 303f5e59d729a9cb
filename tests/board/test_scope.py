import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleetcontrol.board.summary import summaries
from fleetcontrol.models import Attestation, Worker
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.vouching import attest
from fleetcontrol.workers.acks import Outcome
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.leaving import sign_off
from tests.board.reading import errors_beside, hidden_fields, rows, url, words

SCOPE = "/scopes/fleet"
SILENT = "Unaccounted for, and out of contact since before the halt"


@pytest.fixture
def halted(clock, fleet, vault):
    """A pause, 40 seconds old, with a worker of each kind by its name."""
    workers = {"silent": fleet.enrol("silent")}
    clock.shift(600)
    workers |= {name: fleet.enrol(name, "fleet/a") for name in ("claimed", "fenced", "draining", "liar", "waiting")}
    fleet.pause(reason="provider incident")
    fleet.ack(workers["claimed"])
    fleet.ack(workers["draining"], stopped=False)
    fleet.fence(workers["fenced"])
    fleet.lie(workers["liar"])
    clock.shift(40)
    return workers


def test_the_page_leads_with_one_line_then_the_deadlines_and_the_record(halted, board):
    page = words(board().get(SCOPE))
    assert "Paused 40 s ago by ops-lead. 4 of 6 unaccounted for; 1 says it stopped; 1 fenced." in page
    assert "Acknowledgements are due in 4:20 Escalation is due in 9:20" in page
    assert page.index("provider incident") < page.index("liar")


def test_a_repeated_pause_postpones_no_countdown(halted, fleet, board, clock):
    fleet.pause()
    clock.shift(270)
    assert "Acknowledgements were due 10 s ago" in words(board().get(SCOPE))


def test_the_worst_come_first_and_the_long_silent_come_before_any_that_are_accounted_for(halted, board):
    assert rows(board().get(SCOPE)) == [
        *("Unaccounted for", "liar", "waiting", "draining"),
        *(SILENT, "silent"),
        *("Accounted for", "claimed", "fenced"),
    ]


def test_search_and_filter_are_in_the_address_and_take_any_letter_case(halted, board):
    assert rows(board().get(SCOPE, {"q": " AIM "})) == ["Accounted for", "claimed"]
    assert rows(board().get(SCOPE, {"verdict": "Waiting", "q": "fleet/A"})) == ["Unaccounted for", "waiting"]
    assert "claimed" not in rows(board().get(SCOPE, {"verdict": "unaccounted"}))
    assert "No worker fits" in words(board().get(SCOPE, {"q": "%"}))
    assert board().get("/scopes/FLEET/A/").status_code == 200


def test_a_refresh_keeps_a_row_in_use_that_no_longer_fits_but_none_from_another_scope(halted, board):
    keep = {"Board-Keep": f"{halted['claimed'].pk},{halted['silent'].pk}"}
    shown = rows(board().get("/scopes/fleet/a", {"verdict": "waiting"}, headers=keep))
    assert shown[1::2] == ["waiting", "claimed"]


def test_a_claim_never_has_the_look_of_a_fence(halted, board):
    claim, fence = (board().get(url("worker", halted[name].pk)) for name in ("claimed", "fenced"))
    assert "nothing has verified it" in words(claim)
    assert "is-fenced" not in claim.text
    assert "is-fenced" in fence.text


def test_a_halt_with_no_workers_is_not_all_clear(fleet, board):
    fleet.pause()
    for page in (board().get(SCOPE), board().get("/")):
        assert "nothing is confirmed stopped" in words(page)
        assert "0 of 0" not in words(page)


def test_a_running_scope_with_a_halted_child_says_so(fleet, board):
    fleet.enrol(scope="fleet/a/eu")
    fleet.pause("fleet/a/eu")
    assert "Running, but 1 scope below is halted. 1 of 1 unaccounted for." in words(board().get(SCOPE))
    assert "fleet Partly halted 1 worker" in words(board().get("/"))


def test_an_inherited_record_is_pinned_and_offers_no_resume(fleet, board):
    fleet.pause("*", reason="from the very top")
    page = board(fleet.person("owner", "fleet/a")).get("/scopes/fleet/a")
    assert "from the very top" in words(page)
    assert "Inherited from above. A resume here does not lift it." in words(page)
    assert "state=run" not in page.text


def test_one_worker_in_a_great_many_still_has_a_visible_part_of_the_bar(halted, fleet):
    summary = summaries(roster_under("fleet"))[fleet.standing().scope.pk]
    summary.tally.counts["claimed"] = 10_000
    assert min(segment.width for segment in summary.segments) > 1
    assert summary.segments[-1].start + summary.segments[-1].width == pytest.approx(100, abs=0.1)


def test_pages_hold_every_worker_once_and_take_no_more_queries_for_more_workers(halted, fleet, board):
    def queries():
        client, counts = board(), []
        for address in ("/", SCOPE, url("epoch", 1), url("publish", scope="fleet", state="run")):
            with CaptureQueriesContext(connection) as made:
                assert client.get(address).status_code == 200
            counts.append(len(made))
        return counts

    few = queries()
    for number in range(60):
        fleet.scope(f"fleet/b/{number}")
        fleet.ack(fleet.enrol(f"w{number}", f"fleet/b/{number}"))
    assert queries() == few
    shown = [name for page in (1, 999) for name in rows(board().get(SCOPE, {"page": page})) if name.islower()]
    assert sorted(shown) == sorted(Worker.objects.values_list("worker_id", flat=True))


def test_ticked_workers_are_vouched_for_together(halted, fleet, board):
    ticks = [f"{halted[name].pk}:1" for name in ("silent", "waiting")]
    response = board().post(url("attest", "fleet"), {"worker": ticks, "reason": ""})
    assert "required" in errors_beside(response, "reason")
    assert all(f'value="{tick}"' in response.text for tick in ticks)
    board().post(url("attest", "fleet"), {"worker": ticks, "reason": "pods deleted"})
    assert [fleet.verdict(halted[name]) for name in ("silent", "waiting", "draining")] == [
        *["attested"] * 2,
        "draining",
    ]
    assert "pods deleted" in words(board().get(url("worker", halted["silent"].pk)))


def test_nobody_is_vouched_for_if_one_was_ticked_in_an_earlier_halt(fleet, board):
    first, second = fleet.enrol("a", "fleet/a"), fleet.enrol("b", "fleet/b")
    ticks = [f"{each.pk}:{fleet.pause(each.scope.name).stop_epoch}" for each in (first, second)]
    fleet.resume("fleet/b")
    fleet.pause("fleet/b")
    response = board().post(url("attest", "fleet"), {"worker": ticks, "reason": "checked"})
    assert (response.status_code, Attestation.objects.count()) == (409, 0)
    assert "halted again since you looked" in words(response)


def test_evidence_is_settled_only_by_someone_who_was_shown_it(halted, fleet, board):
    address, body = url("attest", "fleet"), {"worker": f"{halted['liar'].pk}:1", "reason": "checked"}
    response = board().post(address, body)
    assert (response.status_code, fleet.verdict(halted["liar"])) == (409, "contradicted")
    assert re.search(r"liar in fleet/a, row \d+ acted after the halt", words(response))
    board().post(address, body | hidden_fields(response))
    assert fleet.verdict(halted["liar"]) == "attested"


def test_retiring_never_vouches_in_a_halt_that_began_under_its_confirmation(fleet, board):
    worker = fleet.enrol()
    epoch = fleet.pause().stop_epoch
    assert board().post(url("retire-worker", worker.pk), {"reason": "gone"}).status_code == 409
    assert fleet.verdict(worker) == "waiting"
    board().post(url("retire-worker", worker.pk), {"reason": "gone", "seen_halt": epoch})
    assert fleet.verdict(worker) == "attested"


def test_a_workers_page_has_its_claims_its_family_and_its_history(fleet, board):
    parent = fleet.enrol("parent")
    child = enrol_from(actor=parent, application=Application(parent.secret, "child", "fleet/a")).worker
    fleet.pause()
    fleet.ack(parent, outcomes=[Outcome("ticket 7", "canceled", "paused", ["one e-mail"])])
    page = words(board().get(url("worker", parent.pk)))
    assert "ticket 7: canceled (paused). Effects: one e-mail" in page
    assert "child fleet/a no answer yet" in page
    assert "worker.enrolled" in page
    assert "Parentparent" in words(board().get(url("worker", child.pk)))
    below = board(fleet.person("auditor", "fleet/a")).get(url("worker", child.pk))
    assert "In a scope that you cannot see" in words(below)


def test_an_epochs_page_stays_true_after_the_halt_and_shows_only_what_its_reader_may_see(fleet, board):
    obeyed, silent = fleet.enrol("obeyed", "fleet/a"), fleet.enrol("silent", "fleet/b")
    fleet.pause()
    fleet.ack(obeyed)
    fleet.resume()
    sign_off(actor=obeyed)
    fleet.enrol("newcomer")
    fleet.pause()
    fleet.ack(silent)
    page = words(board().get(url("epoch", 1)))
    assert f"obeyedfleet/a · {obeyed.subject}says it stoppedSaid it stopped" in page
    assert f"silentfleet/b · {silent.subject}no answer yetnever answeredNo acknowledgement" in page
    assert "Superseded byEpoch 2 Resumed" in page
    assert "newcomer" not in page
    assert rows(board(fleet.person("auditor", "fleet/a")).get(url("epoch", 1))) == ["obeyed"]


def test_what_workers_and_people_write_stays_text(fleet, board):
    markup = '"><img src=x onerror=alert(1)>'
    worker = fleet.enrol(markup)
    fleet.pause(reason=markup, decision_ref=markup)
    outcome = Outcome(markup, markup, markup, [markup])
    fleet.ack(worker, last_completed_action=markup, stop_log_ref=markup, outcomes=[outcome])
    attest(actor=fleet.owner, worker=worker.pk, reason=markup)
    client = board()
    pages = [client.post(url("add-token"), {"kind": "join", "scope": "fleet", "name": markup})]
    addresses = [
        *("/", url("scope", "fleet", q=markup), url("worker", worker.pk), url("retire-worker", worker.pk)),
        *(url("epochs"), url("epoch", 1), url("publish", scope="fleet", state="run"), url("tokens")),
        *(url("attest", "fleet", worker=f"{worker.pk}:1"), url("scope", markup)),
    ]
    pages += map(client.get, addresses)
    pages.append(client.post(url("retire-worker", worker.pk), {"reason": markup, "seen_halt": 1}, follow=True))
    for page in pages:
        assert "&lt;img src=x" in page.text
        assert "<img src=x" not in page.text
