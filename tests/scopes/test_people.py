import pytest

from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.grants import grant_role, revoke_grant
from fleetcontrol.scopes.invitations import LIFETIME, accept_invitation, invite, invite_first_owner
from fleetcontrol.scopes.people import add_user, remove_user
from fleetcontrol.scopes.tokens import add_user_token, find_token
from fleetcontrol.validation.refusals import Conflict, Forbidden, Invalid, NotFound

PASSWORD = "correct horse battery"


def test_the_first_owners_link_works_once_and_outlives_a_weak_password(db):
    secret, other = invite_first_owner(), invite_first_owner()
    with pytest.raises(Invalid):
        accept_invitation(secret=secret, username="lead", password="password")
    user = accept_invitation(secret=secret, username=" Lead ", password=PASSWORD)
    assert {grant.authority_ref for grant in user.grants.all()} == {"role:admin@*", "role:owner@*"}
    assert (user.username, user.check_password(PASSWORD), invite_first_owner()) == ("lead", True, None)
    for spent in (secret, other):
        with pytest.raises(NotFound):
            accept_invitation(secret=spent, username="second", password=PASSWORD)


def test_a_link_expires_and_a_new_one_replaces_it(fleet, clock):
    fleet.person("auditor")
    replaced, expired = (invite(actor=fleet.owner, username="auditor") for _ in range(2))
    with pytest.raises(NotFound):
        accept_invitation(secret=replaced, password=PASSWORD)
    clock.shift(LIFETIME)
    with pytest.raises(NotFound):
        accept_invitation(secret=expired, password=PASSWORD)


def test_an_admin_of_one_scope_cannot_take_over_an_account(fleet):
    admin = fleet.person("admin")
    with pytest.raises(Forbidden):
        invite(actor=admin, username="ops-lead")
    with pytest.raises(Forbidden):
        add_user_token(actor=fleet.owner, user=admin.user)


@pytest.mark.parametrize("name", ["system:server", "worker:1", "", "a b", "x" * 151])
def test_no_user_can_be_named_like_a_token_a_worker_or_the_system(db, name):
    with pytest.raises(Invalid):
        add_user(actor=SYSTEM, username=name)


def test_removing_a_user_ends_tokens_and_roles_and_keeps_the_name_taken(fleet):
    secret = fleet.secret_of(owner := fleet.person("owner"))
    remove_user(actor=fleet.owner, username="Owner")
    assert (find_token(secret), owner.user.grants.filter(revoked_at=None).count()) == (None, 0)
    with pytest.raises(Conflict, match="history still uses"):
        add_user(actor=fleet.owner, username="owner")


def test_granting_twice_makes_one_grant_so_that_one_revocation_ends_it(fleet):
    owner = fleet.person("owner")
    revoke_grant(
        actor=fleet.owner, grant_id=grant_role(actor=fleet.owner, user="OWNER", role=" Owner", scope="fleet").pk
    )
    with pytest.raises(Forbidden):
        fleet.pause(actor=owner)


def test_the_last_owner_goes_only_knowingly_and_the_last_admin_never(fleet):
    grants = {grant.role: grant.pk for grant in live_grants()}
    with pytest.raises(Conflict, match="last owner"):
        revoke_grant(actor=fleet.owner, grant_id=grants["owner"])
    revoke_grant(actor=fleet.owner, grant_id=grants["owner"], confirm=True)
    with pytest.raises(Conflict, match="last admin"):
        revoke_grant(actor=fleet.owner, grant_id=grants["admin"], confirm=True)
