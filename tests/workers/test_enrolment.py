import pytest
from django.db import connection

from fleetcontrol.models import Worker
from fleetcontrol.scopes.grants import grant_role
from fleetcontrol.scopes.tokens import revoke_token
from fleetcontrol.validation.refusals import Forbidden, Invalid, NotFound, Unauthenticated
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.vouching import retire
from fleetcontrol.workers.enrolment import MAX_DEPTH, Application, declare, enrol_from
from fleetcontrol.workers.leaving import sign_off, sign_off_all
from fleetcontrol.workers.roster import present_during


def with_token_of(worker, worker_id="child", **options):
    enrolled = enrol_from(
        actor=Worker.objects.get(pk=worker.pk), application=Application(worker.secret, worker_id, **options)
    )
    enrolled.worker.secret = enrolled.secret
    return enrolled.worker


def declared(fleet):
    enrolled = declare(actor=fleet.owner, worker_id="cron", scope="fleet")
    enrolled.worker.secret = enrolled.secret
    return enrolled.worker


def test_a_retry_gives_the_same_row_and_token(fleet):
    first, again = fleet.enrol(instance="i"), fleet.enrol(instance="i")
    assert (again.pk, again.secret) == (first.pk, first.secret)


def test_two_processes_with_one_id_are_two_rows_and_neither_answers_for_the_other(fleet):
    one, other = fleet.enrol(instance="1"), fleet.enrol(instance="2")
    fleet.ack(one, fleet.pause().stop_epoch)
    assert (fleet.verdict(one), fleet.verdict(other)) == ("claimed", "waiting")


def test_a_workers_token_takes_up_a_free_row_and_otherwise_makes_a_child(fleet):
    row = declared(fleet)
    assert with_token_of(row, instance="first").pk == row.pk
    second = with_token_of(row, instance="second")
    assert (second.parent_id, with_token_of(row, instance="second").pk) == (row.pk, second.pk)
    assert with_token_of(row).parent_id == row.pk
    sign_off(actor=row)
    assert with_token_of(row, instance="third").pk == row.pk


def test_a_new_process_on_a_row_inherits_no_claim_or_attestation(fleet):
    row = with_token_of(declared(fleet), instance="first")
    fleet.ack(row, fleet.pause().stop_epoch)
    fleet.attest(row, "seen")
    sign_off(actor=row)
    with_token_of(row, instance="second")
    assert fleet.verdict(row) == "waiting"


def test_starting_late_does_not_postpone_a_deadline_that_was_missed(fleet, clock):
    row = declared(fleet)
    fleet.pause()
    clock.shift(300)
    with_token_of(row, instance="at last")
    assert fleet.verdict(row) == "overdue"


def test_a_row_that_comes_back_is_known_to_have_been_away(fleet):
    row = fleet.enrol(instance="i")
    fleet.pause(), sign_off(actor=row), fleet.resume()
    fleet.pause(), fleet.resume()
    with_token_of(row, instance="i")
    fleet.pause()
    present = [Worker.objects.filter(present_during(*halt)).exists() for halt in ((1, 2), (3, 4), (5, None))]
    assert (present, fleet.verdict(row)) == ([True, False, True], "waiting")


def test_a_retired_worker_that_is_still_alive_gets_a_new_row(fleet):
    row = fleet.enrol(instance="i")
    fleet.pause()
    retire(actor=fleet.owner, worker=row.pk, reason="thought dead")
    with pytest.raises(Unauthenticated):
        with_token_of(row, instance="i")
    assert (fleet.verdict(row), fleet.verdict(fleet.enrol(instance="i"))) == ("attested", "waiting")


def test_revoking_a_join_token_keeps_its_workers_listening_but_lets_none_return(fleet):
    stays, left = fleet.enrol(instance="1"), fleet.enrol(instance="2")
    sign_off(actor=left)
    revoke_token(actor=fleet.owner, token_id=stays.join_token_id)
    fleet.ack(stays, 0)
    with pytest.raises(Unauthenticated, match="revoked"):
        with_token_of(left, instance="2")
    with pytest.raises(Forbidden):
        fleet.enrol()


def test_a_token_enrols_only_in_its_scope_and_below(fleet):
    parent = fleet.enrol(scope="fleet/a/eu", token=fleet.join_token("fleet/a"))
    for outside in ("fleet", "fleet/b", "*"):
        with pytest.raises(Forbidden):
            fleet.enrol(scope=outside, token=fleet.join_token("fleet/a"))
        with pytest.raises(Forbidden):
            with_token_of(parent, scope=outside)
    with pytest.raises(NotFound):
        with_token_of(parent, scope="fleet/a/eu/unknown")


def test_nesting_is_limited(fleet):
    worker = fleet.enrol()
    for _ in range(MAX_DEPTH):
        worker = with_token_of(worker)
    with pytest.raises(Invalid, match="16 deep"):
        with_token_of(worker)


def test_an_admin_declares_in_their_own_scope_unless_that_is_ambiguous(fleet):
    admin = fleet.person("admin", "fleet/a")
    assert declare(actor=admin, worker_id="cron", scope="").worker.scope.name == "fleet/a"
    grant_role(actor=fleet.owner, user="admin", role="admin", scope="fleet/b")
    with pytest.raises(Invalid, match="Name a scope"):
        declare(actor=admin, worker_id="cron", scope="")


def test_a_worker_and_its_children_can_enrol_only_so_many_descendants(fleet, api, monkeypatch):
    monkeypatch.setattr("fleetcontrol.workers.enrolment.MAX_DESCENDANTS", 3)
    tokens = [fleet.enrol().secret]
    for _ in range(3):
        tokens.append(api("POST", "/workers", tokens[-1], {"worker_id": "child"}).json()["token"])
    assert {api("POST", "/workers", each, {"worker_id": "child"}).status_code for each in tokens} == {429}
    api("DELETE", "/workers/me", tokens[-1])
    assert api("POST", "/workers", tokens[0], {"worker_id": "child"}).status_code == 201


def test_an_earlier_token_takes_no_row_that_another_process_holds(fleet, api):
    held = fleet.enrol(instance="first")
    body = {"worker_id": "worker", "instance": "second", "earlier_token": held.secret}
    assert api("POST", "/workers", fleet.join_token()[1], body).json()["id"] != held.pk


def test_the_roster_is_read_by_an_index_that_passes_over_those_who_left(fleet):
    token = fleet.join_token("fleet")
    sign_off_all([fleet.enrol(str(number), token=token).pk for number in range(40)])
    fleet.enrol(), fleet.pause()
    if connection.vendor == "postgresql":
        connection.cursor().execute("ANALYZE fleetcontrol_worker; SET LOCAL enable_seqscan = off")
    workers = roster_under("fleet").workers()
    assert (workers.count(), "on_the_roster" in workers.explain()) == (1, True)
