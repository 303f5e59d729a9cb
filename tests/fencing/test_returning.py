"""A fenced worker that still holds its join token enrols a new row, and one that restarts leaves an old one."""

import pytest

from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.verdicts.vouching import retire


def fence(fleet, worker):
    fence_workers(actor=fleet.owner, workers=[worker.pk], reason="a test")


def is_shut_out(fleet, *workers):
    return [fleet.row(worker).gate_closed_at is not None for worker in workers]


def test_an_owners_fence_follows_it_under_any_name_from_its_first_call_until_that_is_lifted(fleet, vault, run, api):
    replica, first = fleet.enrol("crawler"), fleet.enrol("crawler")
    fence(fleet, first), run(1)
    again, renamed, elsewhere = fleet.enrol("crawler"), fleet.enrol("another"), fleet.enrol("crawler", "fleet/a")
    assert api("GET", "/gate", renamed.secret).status_code == 403
    run()
    assert is_shut_out(fleet, first, again, renamed, replica, elsewhere) == [True, True, True, False, False]
    lift_worker(actor=fleet.owner, worker=first.pk, reason="mended"), run()
    assert is_shut_out(fleet, first, again, renamed, fleet.enrol("later")) == [False] * 4


def test_an_owner_can_let_the_new_row_in_alone(fleet, vault, run):
    fence(fleet, first := fleet.enrol("crawler")), run(1)
    again = fleet.enrol("crawler")
    run()
    lift_worker(actor=fleet.owner, worker=again.pk, reason="a new build"), run(1)
    assert is_shut_out(fleet, first, again) == [True, False]


def test_a_liar_is_fenced_by_a_resume_that_comes_before_any_sweep_and_so_is_its_next_name(fleet, api, run, clock):
    token = add_scope_token(actor=fleet.owner, kind="join", scope="fleet", gated=True)
    liar, obedient = fleet.enrol("liar", token=token), fleet.enrol("obedient", token=token)
    fleet.pause(), fleet.ack(obedient), fleet.lie(liar), clock.shift(0.1), fleet.resume(), clock.shift(0.1)
    renamed = fleet.enrol("innocent", token=token)
    for _ in range(2):
        assert [api("GET", "/gate", each.secret).status_code for each in (liar, renamed, obedient)] == [403, 403, 200]
        run(2)


def test_the_fences_of_a_stop_do_not_follow_newcomers_past_the_resume(fleet, attach, run):
    attach("a", fleet.enrol())
    fleet.stop(), run(1), fleet.resume()
    assert is_shut_out(fleet, fleet.enrol("new")) == [False]


@pytest.mark.parametrize("passed_on", [False, True])
def test_a_stop_fences_the_credential_of_a_retired_row_unless_a_live_one_has_it_now(
    fleet, vault, attach, run, passed_on
):
    stale = attach("a", fleet.enrol(scope="fleet/a"))
    retire(actor=fleet.owner, worker=stale.pk, reason="it restarted")
    if passed_on:
        attach("a", fleet.enrol(scope="fleet/b"))
    fleet.stop("fleet/a"), run(1)
    assert vault.off == (set() if passed_on else {"a"})
    fleet.resume("fleet/a"), run(1)
    assert vault.off == set()


def test_a_stop_that_ends_before_any_sweep_still_takes_a_liars_shared_credential(fleet, vault, attach, run, clock):
    liar, _ = fleet.enrol(), attach("c")
    fleet.stop(), fleet.lie(liar), clock.shift(0.1), fleet.resume(), run(1)
    assert vault.off == {"c"}
