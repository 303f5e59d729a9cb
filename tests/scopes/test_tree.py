import pytest

from fleetcontrol.drills.schedules import live_schedules, schedule_drill
from fleetcontrol.drills.spares import live_spares, set_spare
from fleetcontrol.fencing.credentials import assign_backend, attach_credential, live_assignments
from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.models import Delivery, Scope
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.names import chain, parse_name
from fleetcontrol.scopes.policy import Policy
from fleetcontrol.scopes.tokens import find_token
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.validation.refusals import Conflict, Invalid, NotFound
from fleetcontrol.verdicts.vouching import retire
from fleetcontrol.workers.leaving import sign_off
from tests.fencing.switchboard import run_server


@pytest.mark.parametrize("typed", ["fleet:a/eu", " Fleet:A/EU\r\n", "fleet:a/eu/"])
def test_a_name_is_trimmed_and_lower_cased(typed):
    assert parse_name(typed) == "fleet:a/eu"


@pytest.mark.parametrize(
    "typed", ["", "/", "a//b", "/a", "a b", "-a", "a/*", "é", "a\nb", "a\x00", "a/" * 8 + "a", "a" * 201]
)
def test_a_bad_name_is_refused(typed):
    with pytest.raises(Invalid):
        parse_name(typed)


def test_a_chain_runs_from_the_root_by_whole_segments():
    assert chain("fleet:ab/eu") == ["*", "fleet:ab", "fleet:ab/eu"]


def test_adding_a_scope_adds_its_ancestors_without_its_settings(fleet):
    fleet.scope("x/y/z", lease_seconds=5)
    added = Scope.objects.filter(name__startswith="x").values_list("name", "lease_seconds")
    assert dict(added) == {"x": None, "x/y": None, "x/y/z": 5}


def test_a_bad_setting_adds_nothing(fleet):
    with pytest.raises(Invalid) as refusal:
        fleet.scope("x/y", lease_seconds=1)
    assert (refusal.value.field, Scope.objects.filter(name__startswith="x").count()) == ("lease_seconds", 0)


def test_settings_are_inherited_until_set_and_again_once_cleared(fleet):
    change_settings(actor=fleet.owner, scope="*", settings={"lease_seconds": 10, "fencing": "manual"})
    change_settings(actor=fleet.owner, scope="fleet/a", settings={"lease_seconds": 20})
    assert fleet.standing("fleet/a/eu").policy == Policy(lease_seconds=20, fencing="manual")
    change_settings(actor=fleet.owner, scope="fleet/a", settings={"lease_seconds": None})
    assert fleet.standing("fleet/a/eu").policy.lease_seconds == 10


@pytest.mark.parametrize(("given", "both"), [({"ack_within_seconds": 900}, 900), ({"escalate_after_seconds": 5}, 5)])
def test_an_inherited_deadline_makes_way_for_one_that_is_set(given, both):
    assert Policy().overridden(given) == Policy(ack_within_seconds=both, escalate_after_seconds=both)


def test_retiring_a_scope_cannot_hide_a_worker_a_halt_or_a_child(fleet):
    worker = fleet.enrol(scope="fleet/b")
    with pytest.raises(Conflict, match="still has workers"):
        retire_scope(actor=fleet.owner, scope="fleet/b")
    with pytest.raises(Conflict, match="below it first"):
        retire_scope(actor=fleet.owner, scope="fleet/a")
    sign_off(actor=worker)
    fleet.pause()
    with pytest.raises(Conflict, match="is halted"):
        retire_scope(actor=fleet.owner, scope="fleet/b")


def test_a_retired_scope_comes_back_without_its_tokens_and_grants(fleet):
    admin, (_, secret) = fleet.person("admin", "fleet/b"), fleet.join_token("fleet/b")
    fleet.person("owner", "fleet/b")
    retire_scope(actor=admin, scope="fleet/b")
    with pytest.raises(NotFound):
        fleet.pause("fleet/b")
    fleet.scope("fleet/b")
    assert (find_token(secret), live_grants().filter(scope__name="fleet/b").count()) == (None, 0)


def test_a_retired_scope_comes_back_without_its_orders_channels_or_credentials(fleet, vault, clock, receiver):
    owner, scope = fleet.owner, "fleet/b"
    fleet.schedule(60, "stop", scope)
    fleet.channel(receiver.url(), scope)
    attach_credential(actor=owner, backend="vault", ref="a", token=fleet.join_token(scope)[0].pk)
    assign_backend(actor=owner, backend="vault", scope=scope)
    schedule_drill(actor=owner, scope=scope, kind="roll_call", every_days=1)
    set_spare(actor=owner, scope=scope, backend="vault", ref="b")
    retire_scope(actor=fleet.person("admin", scope), scope=scope)
    fleet.scope(scope)
    run_server(clock, 61)
    assert fleet.standing(scope).state == "run"
    fleet.stop(scope)
    run_server(clock)
    assert (vault.off, Delivery.objects.count()) == (set(), 0)
    assert [*live_assignments(), *live_schedules(), *live_spares()] == []


def test_retiring_a_scope_cannot_hide_a_fence(fleet):
    worker = fleet.enrol(scope="fleet/b")
    fence_workers(actor=fleet.owner, workers=[worker.pk], reason="rogue")
    retire(actor=fleet.owner, worker=worker.pk, reason="gone")
    with pytest.raises(Conflict, match="fence still stands"):
        retire_scope(actor=fleet.owner, scope="fleet/b")
