import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleetcontrol.escalation.messages import what_will_be_fenced
from fleetcontrol.fencing.credentials import assign_backend, attach_credential
from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.models import Credential, Fence, Worker
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.verdicts.events import Event
from fleetcontrol.verdicts.gate import Attempt, ask_gate
from fleetcontrol.verdicts.observers import report_activity
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.leaving import sign_off
from tests.board.reading import errors_beside, hidden_fields, rows, url, words

SCOPE = url("scope", "fleet")


@pytest.fixture
def lie(fleet, clock):
    def lie(worker, times=1):
        fleet.ack(worker)
        clock.shift(1)
        ask_gate([Attempt(worker.pk, timezone.now(), "POST /<b>send")] * times)

    return lie


@pytest.fixture
def observe(fleet):
    actor = Actor.of_token(add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[0])
    return lambda **by: report_activity(actor=actor, events=[Event(str(by), timezone.now(), "sent mail", **by)])


def confirm(client, address):
    return client.post(address, hidden_fields(client.get(address)) | {"reason": "checked"})


def test_a_workers_page_sets_the_evidence_beside_its_claim_and_shows_each_step(fleet, board, attach, run, lie):
    liar, _, _ = attach("a", fleet.enrol("liar")), attach("b", fleet.enrol()), fleet.stop()
    lie(liar, times=3)
    run()
    page = board().get(url("worker", liar.pk))
    assert "<b>send" not in page.text
    for expected in (
        "That it stopped, for epoch 1",
        "It tried at the gate",
        "3 times in the halt of epoch 1",
        "vault a read back as disabled Requested under stop-epoch-1; applied 0 s ago; last read back 0 s ago.",
        "Anything real.",
        "Until an owner lifts it",
        "fence.requested stop-epoch-1",
    ):
        assert expected in words(page)
    assert "vault b" not in words(page)


def test_a_history_has_the_batches_that_name_the_worker_and_no_others(fleet, board):
    workers = [fleet.enrol(str(number)) for number in range(3)]
    alike = Worker.objects.create(
        **Worker.objects.values().get(pk=workers[0].pk) | {"id": workers[0].pk * 1000, "secret_hash": "another"}
    )
    fence_workers(actor=fleet.owner, workers=[alike.pk, workers[1].pk], reason="both of them")
    assert ["fence.requested" in board().get(url("worker", each.pk)).text for each in workers] == [False, True, False]


@pytest.mark.parametrize(("trouble", "told"), [("down", "fence failed"), ("stuck", "partly fenced")])
def test_a_failed_or_partial_fence_is_loud_and_never_looks_fenced(fleet, board, vault, attach, run, trouble, told):
    worker, _ = attach("a", fleet.enrol(scope="fleet/a")), fleet.stop()
    setattr(vault, trouble, {"a"})
    run()
    for address in (SCOPE, url("worker", worker.pk), url("failing-fences")):
        page = board().get(address)
        assert (told in page.text, "is-fenced" in page.text) == (True, False), address
    assert "1 fence is failing" in words(board().get("/"))
    assert "Failed fences1 failing" in words(board().get("/"))
    assert "is failing" not in words(board(fleet.person("owner", "fleet/b")).get("/"))


def test_proposed_fences_are_confirmed_for_one_or_for_those_that_were_counted(fleet, board, vault, attach, run):
    change_settings(actor=fleet.owner, scope="fleet", settings={"fencing": "manual"})
    one, _, _, client = attach("a", fleet.enrol("one")), attach("b", fleet.enrol("two")), fleet.stop(), board()
    assert "Fence all 2" in words(client.get(SCOPE))
    confirm(client, url("fence-worker", one.pk, proposed=""))
    shown = client.get(url("fence-proposed", "fleet"))
    assert "Closes the gate to 1 worker, and revokes 1 credential." in words(shown)
    attach("c", fleet.enrol("latecomer"))
    client.post(url("fence-proposed", "fleet"), hidden_fields(shown) | {"reason": "yes"})
    run()
    assert vault.off == {"a", "b"}


def test_confirmations_count_whom_a_shared_credential_cuts_off_and_name_only_what_is_visible(fleet, board, attach):
    token = fleet.join_token()
    inside = attach("b", fleet.enrol("inside", "fleet/a", token=token))
    for name in ("hidden-1", "hidden-2"):
        fleet.enrol(name, "fleet/b", token=token)
    attach("a", backend="cluster")
    local = board(fleet.person("owner", "fleet/a"))
    stop = url("publish", scope="fleet/a", state="stop")
    assert "Stops 1 worker in 1 scope, and any that start later, and revokes 2 credentials." in words(local.get(stop))
    for address in (stop, url("fence-worker", inside.pk)):
        assert "cluster a: 2 other workers" in words(board().get(address))
        assert "that you cannot see: 2 other workers" in words(local.get(address))
        assert "1 ends processes" in words(local.get(address))
    for address in (stop, url("fence-worker", inside.pk), url("worker", inside.pk)):
        assert not any(secret in words(local.get(address)) for secret in ("cluster", "hidden-", "fleet/b"))


def test_a_resume_says_which_fences_stay(fleet, board, attach, run, lie):
    liar, _, _ = attach("a", fleet.enrol("liar")), fleet.enrol("honest"), attach("b")
    fleet.stop()
    lie(liar)
    run()
    told = words(board().get(url("publish", scope="fleet", state="run")))
    assert "Lifts 1 automatic fence. 1 fence stays: liar: it was contradicted" in told
    assert "keeps cutting off 1 other worker" in told


def test_fences_of_workers_that_have_left_and_of_join_tokens_can_be_lifted(fleet, board, vault, attach, run):
    gone, client = fleet.enrol("gone"), board()
    attach("a")
    fence_workers(actor=fleet.owner, workers=[gone.pk], reason="suspect")
    sign_off(actor=gone)
    fleet.stop()
    run()
    lifts = url("lift-worker", gone.pk), url("lift-fence", Fence.objects.get(worker=None).pk)
    assert all(f'href="{lift}"' in client.get(SCOPE).text for lift in lifts)
    assert "Other fences still need these, so they stay disabled: vault a" in words(client.get(lifts[0]))
    confirm(client, lifts[0])
    assert "Restores 1 credential" in words(client.get(lifts[1]))
    confirm(client, lifts[1])
    run()
    assert (vault.off, "Fences that stand" in client.get(SCOPE).text) == (set(), False)


def test_the_scope_says_what_fences_come_next(fleet, board, attach, run):
    attach("a", fleet.enrol()), attach("a", fleet.enrol(), "cluster"), fleet.pause()
    told = words(board().get(SCOPE))
    assert "Fences 1 worker in 10:00, if still unaccounted for. Proposes fences for 1 worker in 10:00" in told
    fleet.stop()
    run(4)
    assert "Ends workers' processes in 0:26" in words(board().get(SCOPE))


def test_before_any_incident_the_scope_shows_who_has_nothing_to_fence(fleet, board, attach):
    attach("a", fleet.enrol("keyed")), fleet.enrol("bare")
    fleet.enrol("gated", token=add_scope_token(actor=fleet.owner, kind="join", scope="fleet", gated=True))
    assert "1 of 3 workers has nothing that could be fenced" in words(board().get(SCOPE))
    assert rows(board().get(SCOPE, {"verdict": "unfenceable"})) == ["bare"]


def test_unknown_workers_and_activity_against_a_group_are_shown(fleet, board, observe, clock):
    claimed, _, _ = fleet.enrol("twin"), fleet.enrol("twin"), fleet.pause()
    fleet.ack(claimed)
    clock.shift(5)
    observe(worker_id="twin"), observe(worker_id="stranger")
    told = words(board().get(SCOPE))
    assert "One of 2 workers acted during the halt. An observer saw 1 action by twin" in told
    assert "stranger unknown" in told
    assert "sent mail twin fits 2 workers against the group" in words(board().get(url("worker", claimed.pk)))
    assert "It never enrolled" in words(board().get(url("worker", Worker.objects.get(unknown=True).pk)))


def test_retiring_asks_again_once_there_is_evidence(fleet, board, lie):
    liar, _, client = fleet.enrol(), fleet.pause(), board()
    seen = hidden_fields(client.get(address := url("retire-worker", liar.pk)))
    lie(liar)
    again = client.post(address, seen | {"reason": "gone"})
    assert (again.status_code, fleet.verdict(liar)) == (409, "contradicted")
    client.post(address, hidden_fields(again) | {"reason": "gone"})
    assert fleet.verdict(liar) == "attested"


def test_an_admin_attaches_and_detaches_once_a_back_end_is_assigned(fleet, board, vault):
    admin, address = board(fleet.person("admin")), url("attach-to-worker", fleet.enrol().pk)
    assert "no back end that you can use" in words(admin.get(address))
    board().post(url("assign-backend"), {"backend": "vault", "scope": "fleet"})
    assert "No credential 'typo'" in errors_beside(admin.post(address, {"backend": "vault", "ref": "typo"}), "ref")
    admin.post(address, {"backend": "vault", "ref": " a "})
    assert "vault a" in words(admin.get(url("credentials")))
    admin.post(url("detach-credential", Credential.objects.get().pk))
    assert "No credentials are attached" in words(admin.get(url("credentials")))


def test_more_fences_take_no_more_queries(fleet, board, vault, attach, run, lie):
    def grow(numbers):
        for number in numbers:
            fleet.scope(scope := f"fleet/b/{number}")
            vault.known.add(ref := f"r{number}"), vault.stuck.add(ref), vault.cluster.known.add(ref)
            lie(attach(ref, attach(ref, fleet.enrol(ref, scope)), "cluster"))
            attach(ref, first, "cluster")
        run()
        client, counts = board(), []
        for address in addresses:
            with CaptureQueriesContext(connection) as made:
                assert client.get(address).status_code == 200
            counts.append(len(made))
        return counts

    first, _ = fleet.enrol(), fleet.pause()
    addresses = [SCOPE, url("worker", first.pk), url("fence-proposed", "fleet"), url("failing-fences")]
    addresses += [url("credentials"), *(url("publish", scope="fleet", state=state) for state in ("stop", "run"))]
    assert grow(range(2)) == grow(range(2, 8))


def test_attaching_a_credential_that_a_fence_would_take_from_others_asks_first(fleet, board, api, vault, run):
    rogue, bystander, _ = fleet.enrol("rogue"), fleet.enrol("bystander"), fleet.enrol("second")
    fence_workers(actor=fleet.owner, workers=[rogue.pk], reason="rogue")
    body = {"backend": "vault", "ref": "a", "token": fleet.join_token()[0].pk}
    assert 'name="confirm"' not in board().get(url("attach-to-token")).text
    asked = errors_beside(board().post(url("attach-to-token"), body), "confirm")
    assert "cut off 2 workers that no fence or stop is meant for: bystander, second." in asked
    refused = api("POST", "/credentials", fleet.secret_of(fleet.owner), body)
    run()
    assert (refused.status_code, refused.json()["errors"]) == (409, {"confirm": [asked]})
    assert (vault.off, fleet.row(bystander).gate_closed_at) == (set(), None)
    board().post(url("attach-to-token"), body | {"confirm": "on"})
    run()
    assert vault.off == {"a"}


def test_sharing_a_credential_with_a_stopped_worker_asks_first_and_names_only_those_in_sight(fleet, attach):
    attach("a", fleet.enrol("hidden", "fleet/b"))
    stopped, admin = fleet.enrol("stopped", "fleet/a"), fleet.person("admin", "fleet/a")
    assign_backend(actor=fleet.owner, backend="vault", scope="fleet/a")
    fleet.stop("fleet/a")
    with pytest.raises(Conflict, match=r"cut off 1 worker .*: 1 in scopes that you cannot see"):
        attach_credential(actor=admin, backend="vault", ref="a", worker=stopped.pk)
    attach_credential(actor=admin, backend="vault", ref="b", worker=stopped.pk)


def test_no_page_promises_a_fence_that_an_owner_has_lifted_and_each_counts_a_parents(fleet, board, attach, run, clock):
    lifted, parent = attach("a", fleet.enrol("lifted")), fleet.enrol("parent", "fleet/a")
    child = attach("b", enrol_from(actor=parent, application=Application(parent.secret, "child")).worker)
    fleet.pause(), fleet.ack(child), fence_workers(actor=fleet.owner, workers=[lifted.pk], reason="a test")
    lift_worker(actor=fleet.owner, worker=lifted.pk, reason="it is needed")
    assert "Fences 1 worker in 10:00" in words(board().get(SCOPE))
    assert "Fences 1 worker in 10:00" in words(board().get(f"{SCOPE}/a"))
    clock.shift(540), run(64)
    assert [fleet.row(each).gate_closed_at is not None for each in (lifted, parent, child)] == [False, True, True]
    assert what_will_be_fenced(roster_under("fleet"))[0] == "Fenced automatically: the credentials of 1 worker."
