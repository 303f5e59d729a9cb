"""Workers that continue out of contact, scopes made at enrolment, and outcomes outside any halt."""

import pytest
from django.urls import reverse

from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.guard.settings import MAY_CONTINUE_PREFIX
from fleetcontrol.models import Ack, Entry, Scope, Token, Worker
from fleetcontrol.operations.metrics import metrics
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.reports.incident import Incident
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes import tree
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.tokens import revoke_token, rotate_token
from fleetcontrol.validation.refusals import Refusal
from fleetcontrol.workers.acks import RECENT_OUTCOMES, Outcome
from fleetcontrol.workers.leaving import forget_silent, sign_off


@pytest.fixture
def token(fleet):
    return fleet.join_token_that(may_continue=True, adds_scopes=True)


@pytest.fixture
def read(fleet, api):
    secret = fleet.secret_of(fleet.owner)
    return lambda path: api("GET", path, secret).json()


def findings(fleet):
    return [finding.problem for finding in verify(Authority(fleet.owner)).findings]


def holding(fleet):
    checks = check_readiness(actor=fleet.owner, scope="fleet/a").checks
    return [each["result"] for each in checks if each["name"] == "holding"]


def test_only_a_worker_that_asks_with_a_token_that_allows_it_is_marked(fleet, token, api):
    def enrol(secret, **asked):
        return api("POST", "/workers", secret, {"worker_id": "w", **asked}).json()

    parent = enrol(token[1], out_of_contact="Continue")
    others = [enrol(token[1]), enrol(fleet.join_token()[1], out_of_contact="continue"), enrol(parent["token"])]
    asking_child = enrol(parent["token"], out_of_contact="continue")
    assert [each["out_of_contact"] for each in (parent, asking_child, *others)] == ["continue"] * 2 + ["hold"] * 3
    assert findings(fleet) == []


def test_a_secret_says_what_its_token_allows_after_a_rotation_too(fleet, token):
    secrets = [token[1], rotate_token(actor=fleet.owner, token_id=token[0].pk)[1], fleet.join_token()[1]]
    assert [each.startswith(MAY_CONTINUE_PREFIX) for each in secrets] == [True, True, False]


@pytest.mark.parametrize("option", ["may_continue", "adds_scopes"])
@pytest.mark.parametrize("kind", ["gateway", "observer", "agent", "user"])
def test_only_a_join_token_takes_the_options(fleet, api, option, kind):
    body = {"kind": kind, option: True} | ({} if kind == "user" else {"scope": "fleet"})
    answer = api("POST", "/tokens", fleet.secret_of(fleet.owner), body)
    assert (answer.status_code, option in answer.text) == (400, True)


def test_it_is_never_forgotten_and_a_later_halt_waits_for_it(fleet, token, clock):
    rows = [fleet.enrol(token=token, out_of_contact=each) for each in ("continue", "hold")]
    clock.shift(10**7)
    forget_silent(actor=fleet.owner, ago=lambda seconds: rows[0].enrolled_at)
    fleet.stop()
    clock.shift(10**4)
    assert [fleet.verdict(row) for row in rows] == ["overdue", None]


def test_readiness_and_the_counts_say_so_until_the_worker_and_the_token_are_gone(fleet, token, read):
    worker = fleet.enrol("w", "fleet/a", token=token, out_of_contact="continue")
    seen = [(holding(fleet), read("/reconciliation?scope=fleet/a")["continuing"][:12])]
    sign_off(actor=worker)
    seen += [(holding(fleet), read("/reconciliation?scope=fleet/a")["continuing"][:12])]
    revoke_token(actor=fleet.owner, token_id=token[0].pk)
    seen += [(holding(fleet), read("/reconciliation?scope=fleet/a")["continuing"])]
    assert seen == [(["failed"], "Workers that"), (["failed"], "A join token"), ([], "")]


def test_the_board_marks_it_among_replicas_that_hold_and_in_the_report(fleet, token, client):
    for number in range(6):
        fleet.enrol(f"web-{number}", token=token, out_of_contact="hold" if number else "continue")
    client.force_login(fleet.owner.user)
    pages = [client.get(reverse("board:scope", args=["fleet"])).text]
    pages += [client.get(reverse("board:epoch", args=[fleet.pause().stop_epoch])).text]
    assert [(page.count("continues if out of contact"), "on no roster" in page) for page in pages] == [(1, True)] * 2


def test_no_halt_looks_accounted_for_until_the_worker_and_the_token_are_gone(fleet, token, client):
    def seen():
        pages = [reverse("board:overview"), reverse("board:scope", args=["fleet"])]
        doubts = metrics(Authority(fleet.owner)).decode()
        return [
            *("lead tone-held" in client.get(page).text for page in pages),
            '"continuing",scope="fleet"} 0' in doubts,
        ]

    client.force_login(fleet.owner.user)
    marked, other = fleet.enrol("marked", token=token, out_of_contact="continue"), fleet.enrol()
    epoch = fleet.pause().stop_epoch
    fleet.ack(marked), fleet.ack(other)
    assert seen() == [False] * 3
    assert "lead tone-caution" in client.get(reverse("board:epoch", args=[epoch])).text
    revoke_token(actor=fleet.owner, token_id=token[0].pk)
    assert seen() == [False] * 3
    fleet.resume(), sign_off(actor=marked), fleet.pause(), fleet.ack(other)
    assert seen() == [True] * 3


def test_only_a_new_process_drops_the_mark_and_an_earlier_report_keeps_it(fleet, token, read):
    def enrol(**asked):
        return fleet.enrol(token=token, instance="one", **asked)

    worker, first = enrol(process="a", out_of_contact="continue"), fleet.pause().stop_epoch
    fleet.resume()
    assert [enrol(process=each).continues for each in ("a", "", "b")] == [True, True, False]
    second = fleet.pause().stop_epoch
    reports = [read(f"/epochs/{epoch}/report") for epoch in (first, second)]
    assert [each["workers"][0]["out_of_contact"] for each in reports] == ["continue", "hold"]
    assert "hear no halt: 1" in reports[0]["caveats"][-1]
    assert (enrol(process="c", out_of_contact="continue").pk, fleet.row(worker).continues) == (worker.pk, True)
    assert findings(fleet) == []


@pytest.mark.parametrize(("model", "column"), [(Worker, "continues"), (Token, "may_continue"), (Token, "adds_scopes")])
@pytest.mark.parametrize("chosen", [True, False])
def test_verifying_finds_a_choice_that_was_changed_in_the_database(fleet, model, column, chosen):
    fleet.enrol(token=fleet.join_token_that(may_continue=chosen, adds_scopes=chosen), out_of_contact="continue")
    model.objects.update(**{column: not chosen})
    assert len(findings(fleet)) == 1


def test_a_scope_made_at_enrolment_is_audited_and_halted_from_its_first_moment(fleet, token):
    fleet.stop("fleet/a")
    worker = fleet.enrol("w", " Fleet/A/new/deep/", token=token)
    assert (worker.scope.name, fleet.feed(worker).state, fleet.verdict(worker)) == (
        "fleet/a/new/deep",
        "stop",
        "waiting",
    )
    added = Entry.objects.filter(action="scope.added", actor__contains=f"token:{token[0].pk}")
    assert ([each.scope for each in added.order_by("pk")], findings(fleet)) == (["fleet/a/new", "fleet/a/new/deep"], [])


@pytest.mark.parametrize(
    ("scope", "why"),
    [
        ("elsewhere", "may not enrol"),
        ("fleet/b/below", "was retired"),
        ("fleet/x/y/z", "beyond 4"),
        (f"fleet/{tree.REHEARSAL}", "kept for drills"),
    ],
)
def test_a_token_adds_no_scope_outside_its_bounds(fleet, token, scope, why, monkeypatch):
    monkeypatch.setattr(tree, "MOST_SCOPES_BELOW_A_TOKEN", 4)
    retire_scope(actor=fleet.owner, scope="fleet/b")
    before = Scope.objects.count()
    with pytest.raises(Refusal, match=why):
        fleet.enrol("w", scope, token=token)
    assert (Scope.objects.count(), fleet.enrol("w", "fleet/x/y", token=token).scope.name) == (before, "fleet/x/y")


def test_an_ordinary_token_adds_no_scope(fleet):
    with pytest.raises(Refusal, match="No scope"):
        fleet.enrol("w", "fleet/new", token=fleet.join_token())


def finish(fleet, worker, task, epoch=None, *, more=(), **fields):
    """As a guard of any release."""
    outcomes, seq = [Outcome(task, "completed"), *more], fleet.row(worker).highest_seq + 1
    fleet.ack(worker, epoch, stopped=False, seq=seq, outcomes=outcomes, last_completed_action=task, **fields)


@pytest.mark.parametrize("earlier", [[], [None], [{"workers": ["other"]}]])
def test_outcomes_outside_a_halt_add_nothing_to_the_history_and_the_last_few_are_shown(fleet, read, earlier):
    worker = fleet.enrol()
    for only in earlier:
        fleet.pause(only=only), fleet.resume(only=only)
    finish(fleet, worker, "first")
    before = Entry.objects.count(), Ack.objects.count()
    for number in range(30):
        finish(fleet, worker, f"task {number}")
    assert (Entry.objects.count(), Ack.objects.count()) == before
    shown = read(f"/workers/{worker.pk}")
    assert [each["task"] for each in shown["recent_outcomes"]] == [f"task {n}" for n in range(30)][-RECENT_OUTCOMES:]
    assert (shown["last_action"], shown["ack"]["outcomes"], findings(fleet)) == ("task 29", None, [])


def test_an_interruption_or_news_that_comes_with_ordinary_outcomes_is_stored(fleet):
    finish(fleet, worker := fleet.enrol(), "first")
    finish(fleet, worker, "second", more=[Outcome("refund", "failed", effect="unknown")])
    finish(fleet, worker, "third", kinds=["send"])
    finish(fleet, worker, "fourth", dying=True)
    row = fleet.row(worker)
    assert (row.interruptions.get().task, row.kinds, row.ack.dying, findings(fleet)) == ("refund", ["send"], True, [])


def test_every_outcome_from_a_halts_start_to_the_acknowledgement_of_its_resume_is_kept(fleet):
    finish(fleet, worker := fleet.enrol(), "before")
    epoch = fleet.pause().stop_epoch
    finish(fleet, worker, "unaware", 0), finish(fleet, worker, "draining")
    fleet.resume()
    finish(fleet, worker, "late", epoch), finish(fleet, worker, "resumed"), finish(fleet, worker, "after")
    stored = [each["task"] for ack in Ack.objects.order_by("pk") for each in ack.outcomes or ()]
    assert stored == ["unaware", "draining", "late", "resumed"]
    assert [each["task"] for each in Incident(Authority(fleet.owner), epoch).outcomes] == ["unaware", "draining"]
