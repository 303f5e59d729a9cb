import pytest

from fleetcontrol.epochs.counter import last_epoch, note_ahead
from fleetcontrol.epochs.publishing import MASKED_WARNING
from fleetcontrol.models import Record
from fleetcontrol.scopes.grants import grant_role
from tests.board.reading import errors_beside, hidden_fields, url, words


class Confirmation:
    """A decision's page, opened now and sent later."""

    def __init__(self, client, state, scope="fleet"):
        self.client = client
        self.address = url("publish", scope=scope, state=state) if scope else url("pause-everything")
        self.shown = client.get(self.address)

    def send(self, **typed):
        return self.client.post(self.address, hidden_fields(self.shown) | (typed or {"reason": "why"}), follow=True)


def test_a_ready_reason_pauses_and_keeps_whatever_else_was_typed(fleet, board):
    Confirmation(board(), "pause").send(
        ready="Runaway cost", reason=" EU only ", decision_ref="INC-7", ack_within_seconds=" 20 "
    )
    record = fleet.standing().ruling
    assert (record.state, record.reason, record.decision_ref) == ("pause", "Runaway cost: EU only", "INC-7")
    assert (record.ack_required_by - record.effective_at).total_seconds() == 20


@pytest.mark.parametrize("state", ["pause", "stop", "run"])
def test_a_double_click_publishes_once(fleet, board, state):
    before = fleet.pause().stop_epoch
    page = Confirmation(board(), state)
    assert [page.send().status_code, page.send().status_code] == [200, 200]
    assert (last_epoch(), fleet.standing().state) == (before + 1, state)


@pytest.mark.parametrize("scope", ["fleet", None])
def test_the_same_page_pauses_again_after_each_resume(fleet, board, scope):
    page = Confirmation(board(), "pause", scope)
    for turn in range(3):
        page.send()
        page.send()
        assert (fleet.standing().state, last_epoch()) == ("pause", 2 * turn + 1)
        fleet.resume(scope or "*")


def test_the_same_page_with_another_reason_is_another_decision(fleet, board):
    page = Confirmation(board(), "pause")
    page.send(reason="one")
    page.send(reason="two")
    assert fleet.standing().ruling.reason == "two"


def test_a_resume_does_not_lift_a_record_that_was_published_under_its_confirmation(fleet, board):
    fleet.pause()
    page = Confirmation(board(), "run")
    fleet.stop(reason="it got worse")
    page.shown = page.send(reason="all fine now")
    assert (page.shown.status_code, fleet.standing().state) == (409, "stop")
    assert "it got worse" in words(page.shown)
    assert "all fine now" in page.shown.text
    page.send()
    assert fleet.standing().state == "run"


def test_sending_an_old_resume_again_does_not_lift_a_new_halt(fleet, board):
    fleet.pause()
    page = Confirmation(board(), "run")
    page.send()
    fleet.pause()
    assert (page.send().status_code, fleet.standing().state) == (409, "pause")


def test_a_pause_eases_a_stop_only_for_an_owner_who_was_shown_the_stop(fleet, board):
    page, responders = Confirmation(board(), "pause"), Confirmation(board(fleet.person("responder")), "pause")
    fleet.stop()
    for form in (responders, page):
        assert "ops-lead stopped 'fleet' while your form was open" in words(form.send(ready="Runaway cost"))
    assert fleet.standing().state == "stop"
    page = Confirmation(board(), "pause")
    assert "Ease the stop on fleet to a pause?" in words(page.shown)
    page.send()
    assert fleet.standing().state == "pause"


def test_confirmations_show_their_reach(fleet, board):
    for scope in ("fleet/a", "fleet/a/eu", "fleet/b"):
        fleet.enrol(scope=scope)
    assert "Stops 3 workers in 3 scopes" in words(Confirmation(board(), "stop").shown)
    fleet.pause()
    fleet.stop("fleet/a", reason="its own trouble")
    resume = words(Confirmation(board(), "run").shown)
    assert "Lets 1 worker act again. 2 stay halted" in resume
    assert "3 workers are still unaccounted for" in resume
    assert "its own trouble" in resume
    assert "Lets 0 workers act again" in words(Confirmation(board(), "run", "fleet/a").shown)
    assert "nothing to lift" in words(Confirmation(board(), "run", "fleet/b").shown)


def test_pause_everything_pauses_all_that_one_may_and_eases_no_stop(fleet, board):
    fleet.scope("other")
    responder = fleet.person("responder", "fleet/a")
    grant_role(actor=fleet.owner, user="responder", role="owner", scope="other")
    grant_role(actor=fleet.owner, user="responder", role="auditor", scope="fleet/b")
    fleet.stop("other")
    page = Confirmation(board(responder), "pause", scope=None)
    assert "only what you may pause: fleet/a, other" in words(page.shown)
    assert "'other' was already stopped" in words(page.send(reason="why", seen_epoch=last_epoch()))
    assert [fleet.standing(name).state for name in ("fleet/a/eu", "fleet/b", "other")] == ["pause", "run", "stop"]


def test_a_long_reason_is_cut_and_the_stop_goes_out(fleet, board):
    assert "cut to 2,000 characters" in words(Confirmation(board(), "stop").send(reason="x" * 2001))
    assert fleet.standing().ruling.reason == "x" * 2000


def test_a_secret_in_the_reason_is_masked_and_its_owner_is_told(fleet, board):
    response = Confirmation(board(), "stop").send(reason="leaked password=hunter2hunter2")
    assert MASKED_WARNING in words(response)
    assert "hunter2" not in response.text


@pytest.mark.parametrize(
    ("field", "typed", "cause"),
    [
        ("reason", " ", "required"),
        ("ack_within_seconds", "soon", "whole number"),
        ("escalate_after_seconds", "9" * 30, "between 1 and"),
    ],
    ids=["blank", "words", "huge"],
)
def test_bad_input_gets_a_message_beside_its_field_and_keeps_the_typing(fleet, board, field, typed, cause):
    response = Confirmation(board(), "pause").send(**{"reason": "why", "decision_ref": "INC-7", field: typed})
    assert cause in errors_beside(response, field)
    assert (response.status_code, Record.objects.count()) == (400, 0)
    assert typed in response.text
    assert 'value="INC-7"' in response.text


def test_a_worker_ahead_of_the_counter_is_on_every_page_until_an_admin_moves_it(fleet, board):
    worker = fleet.enrol("time-traveller")
    note_ahead(actor=worker.actor, worker=worker.pk, worker_id=worker.worker_id, scope=worker.scope, epoch=40)
    assert "time-traveller knows epoch 40" in words(board().get(url("account")))
    assert url("counter") in board().get("/").text
    assert url("counter") not in board(fleet.person("owner")).get("/").text
    response = board().post(url("counter"), {"reason": "restored a backup"}, follow=True)
    assert (fleet.standing().state, last_epoch()) == ("pause", 41)
    assert "knows epoch" not in words(response)
