"""Against the real test provider, with the clock moved."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from fleetcontrol.jobs.runner import Outcome, release
from fleetcontrol.logins.memberships import MEMBERSHIPS
from fleetcontrol.models import Membership
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.grants import grant_role, revoke_grant
from fleetcontrol.settings.oidc import read_oidc
from tests.board.reading import secret_on, url
from tests.encryption.dumps import dump
from tests.jobs import claim_ready, run_until_done
from tests.logins.test_sso import PAUSE, ROLES, roles, sso  # noqa: F401

SRE = {("owner@fleet/a", "sre"), ("auditor@*", "sre")}


@pytest.fixture
def later(sso):  # noqa: F811
    """`later(minutes=5)` lets that time pass, and has the provider asked about whoever is then due."""
    with time_machine.travel(timezone.now(), tick=False) as clock:

        def later(**time):
            clock.shift(timedelta(**time))
            run_until_done(MEMBERSHIPS)

        yield later


@pytest.fixture
def pat(sso, later):  # noqa: F811
    """The browser of a member of `sre`, with their API token as `secret`."""
    browser = sso().client
    browser.secret = secret_on(browser.post(url("add-own-token")))
    later()
    return browser


@pytest.mark.parametrize("left_with", [{"groups": []}, {"groups": ["others"]}, {}])
def test_within_five_minutes_the_session_and_the_token_lose_the_role(pat, provider, later, fleet, api, left_with):
    grant_role(actor=fleet.owner, user="pat", role="auditor", scope="fleet")
    later(minutes=5)
    assert api("POST", "/epochs", pat.secret, PAUSE).status_code == 201
    assert (token := Membership.objects.get().refresh_token)
    assert token not in dump()
    provider.person("u-1", **left_with)
    later(minutes=5)
    assert roles() == {("auditor@fleet", None)}
    assert api("POST", "/epochs", pat.secret, PAUSE).status_code == 403
    assert pat.get(url("publish", scope="fleet/a", state="pause")).status_code == 403
    assert list(Membership.objects.values_list("refresh_token", "due_at")) == [("", None)]


def test_someone_whom_the_provider_has_shut_out_loses_the_roles_until_they_log_in(pat, provider, later, sso):  # noqa: F811
    provider.http.post("/users/u-1/revoke-tokens").raise_for_status()
    later(minutes=5)
    assert roles() == set()
    sso()
    later(minutes=5)
    assert roles() == SRE


@pytest.mark.parametrize("failing", ["/oauth2/token", "/userinfo"])
def test_a_provider_that_is_down_keeps_no_stop_from_going_out_for_a_day(pat, provider, later, api, failing, caplog):
    provider.failing = [failing]
    later(days=3)  # The server's own downtime does not count.
    later(hours=23)
    assert api("POST", "/epochs", pat.secret, PAUSE | {"state": "stop"}).status_code == 201
    assert caplog.text.count("has not confirmed the groups of pat") == 1
    provider.failing = ()
    later(minutes=5)
    provider.failing = [failing]
    later(minutes=5)
    later(hours=23)
    assert roles() == SRE
    later(hours=1)
    assert roles() == set()


def test_asking_gives_no_role_back_and_keeps_one_that_another_group_gives(pat, provider, later, fleet):
    revoke_grant(actor=fleet.owner, grant_id=live_grants().get(user__username="pat", role="auditor").pk)
    later(minutes=5)
    assert roles() == {("owner@fleet/a", "sre")}
    provider.person("u-1", groups=["leads", "On Call"])
    later(minutes=5)
    assert roles() == {("owner@fleet/a", "leads")}


def test_a_client_that_sends_its_secret_in_the_form_can_ask_too(sso, provider, later, settings):  # noqa: F811
    settings.OIDC = read_oidc(provider.register(settings.SERVED_AT, "client_secret_post", ROLES=ROLES))
    sso()
    provider.person("u-1", groups=[])
    later(minutes=5)
    assert roles() == set()


def test_an_answer_from_before_a_login_takes_nothing_away(pat, provider, later, sso):  # noqa: F811
    sso()
    provider.person("u-1", groups=[])
    (row,) = claim_ready(MEMBERSHIPS)
    stale = Outcome(MEMBERSHIPS.attempt(row))
    assert stale.result.groups == []
    sso()
    release(MEMBERSHIPS, row, stale)
    assert roles() == SRE
