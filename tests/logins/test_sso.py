import time
from dataclasses import replace
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import jwt
import pytest
import time_machine
from cryptography.hazmat.primitives.asymmetric import rsa
from django.core.exceptions import ImproperlyConfigured
from django.test import Client
from django.utils import timezone

from fleetcontrol.drills.checks import check_owner
from fleetcontrol.models import Delivery, Entry, Scope, User
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.grants import grant_role, revoke_grant
from fleetcontrol.scopes.invitations import invite
from fleetcontrol.scopes.models import Role
from fleetcontrol.scopes.people import change_email, change_password, remove_user
from fleetcontrol.settings.oidc import read_oidc
from fleetcontrol.validation.refusals import Conflict
from tests.board.reading import secret_on, url, words
from tests.needs import free_port

ROLES = "sre=owner@fleet/a; sre=auditor@*; On Call=responder@fleet; leads=owner@fleet/a; sre=owner@not-yet"
PAUSE = {"scope": "fleet/a", "state": "pause", "reason": "why"}


@pytest.fixture
def sso(fleet, provider, settings):
    """`sso(**claims)` logs in through the provider in a new browser, and returns the last answer."""
    settings.OIDC = read_oidc(provider.register(settings.SERVED_AT, ROLES=ROLES))

    def log_in(sub="u-1", wanted="", **claims):
        provider.person(sub, **{"preferred_username": "Pat", "groups": ["sre"]} | claims)
        browser = Client()
        return browser.get(provider.answer(browser.get("/login/sso", {"next": wanted}).url, sub=sub))

    yield log_in
    provider.spoil, provider.failing = None, ()


def roles(name="pat"):
    return {(grant.authority_ref[5:], grant.group) for grant in live_grants().filter(user__username=name)}


def signed(claims, key, kid):
    present = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(present, key, "RS256", {"kid": kid} if kid else {})


def test_a_first_login_makes_an_account_with_the_roles_of_its_groups(sso, caplog):
    back = sso(wanted="/scopes/fleet/a?q=x&page=1", groups=["sre", "On Call", "LEADS", 7])
    assert back.url == "/scopes/fleet/a?q=x&page=1"
    assert "Owner of fleet/a through sre" in words(back.client.get(url("account")))
    assert roles() == {("owner@fleet/a", "sre"), ("auditor@*", "sre"), ("responder@fleet", "On Call")}
    added = Entry.objects.get(actor="system:sso", action="grant.added", scope="fleet/a")
    assert added.details == {"user": "pat", "role": "owner", "group": "sre"}
    assert "'not-yet', which does not exist" in caplog.text


def test_a_second_login_changes_nothing_even_under_another_name_and_leads_to_no_other_site(sso):
    sso()
    entries = Entry.objects.count()
    assert sso(preferred_username="renamed", wanted="//example.com").url == "/"
    assert Entry.objects.count() == entries


def test_leaving_a_group_takes_its_roles_from_every_session_and_token_and_leaves_those_given_by_hand(sso, fleet, api):
    earlier = sso().client
    secret = secret_on(earlier.post(url("add-own-token")))
    for role, scope in (("auditor", "*"), ("admin", "fleet/b")):
        grant_role(actor=fleet.owner, user="pat", role=role, scope=scope)
    sso(groups=["leads"])
    assert roles() == {("owner@fleet/a", "leads"), ("auditor@*", None), ("admin@fleet/b", None)}
    assert api("POST", "/epochs", secret, PAUSE).status_code == 201
    sso(groups=None)
    assert roles() == {("auditor@*", None), ("admin@fleet/b", None)}
    assert api("POST", "/epochs", secret, PAUSE).status_code == 403
    assert earlier.get(url("publish", scope="fleet/a", state="pause")).status_code == 403
    assert [each.details["group"] for each in Entry.objects.filter(actor="system:sso", action="grant.revoked")] == [
        "sre",
        "leads",
    ]


@pytest.mark.parametrize("overage", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}])
def test_someone_in_too_many_groups_to_list_keeps_their_roles_and_a_newcomer_is_told_why_not(sso, provider, overage):
    sso()
    before = roles()
    provider.spoil = lambda claims, key, kid: signed(claims | overage | {"groups": None}, key, kid)
    provider.person("u-1"), provider.person("u-2")
    first, newcomer = (Client() for _ in range(2))
    assert first.get(provider.answer(first.get("/login/sso").url, sub="u-1")).status_code == 302
    assert roles() == before != set()
    assert "more groups than" in words(newcomer.get(provider.answer(newcomer.get("/login/sso").url, sub="u-2")))


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_a_client_logs_in_by_the_one_way_that_it_has_though_the_provider_lists_both(sso, provider, settings, method):
    settings.OIDC = read_oidc(provider.register(settings.SERVED_AT, method))
    assert sso().status_code == 302


def test_a_session_lasts_twelve_hours_and_a_token_thirty_days_at_most(sso, api):
    browser = sso().client
    secret = secret_on(browser.post(url("add-own-token"), {"expires_at": 365}))
    with time_machine.travel(timezone.now() + timedelta(hours=11)) as clock:
        assert browser.post(url("own-email"), {"email": ""}, follow=True).redirect_chain[-1][0] == url("account")
        clock.shift(timedelta(hours=1))
        assert browser.get("/").status_code == 302
        clock.shift(timedelta(days=29))
        another = api("POST", "/tokens", secret, {"kind": "user"}).json()["token"]
        clock.shift(timedelta(hours=12))
        assert [api("GET", "/epochs", each).status_code for each in (secret, another)] == [401, 401]


def test_such_an_account_gets_no_other_way_in(sso, fleet):
    browser = sso().client
    assert {browser.get(url(name)).status_code for name in ("own-password", "own-two-step")} == {409}
    with pytest.raises(Conflict, match="single sign-on only"):
        invite(actor=fleet.owner, username="pat")
    with pytest.raises(Conflict, match="single sign-on only"):
        change_password(actor=COMMAND_LINE, username="pat", password_hash="x")


def test_the_same_name_or_address_never_takes_over_an_account(sso, fleet):
    change_email(actor=fleet.owner, username="ops-lead", email="lead@example.com")
    same = {"preferred_username": "Ops-Lead", "email": "lead@example.com", "email_verified": True, "groups": "On Call"}
    for sub, name in (("ops-lead", "ops-lead+sso"), ("u-2", "ops-lead+sso2")):
        assert sso(sub, **same).client.get(url("account")).context["user"].username == name
        assert roles(name) == {("responder@fleet", "On Call")}
    assert roles("ops-lead") == {("owner@*", None), ("admin@*", None)}


def test_any_name_makes_a_username_and_only_a_verified_address_is_kept(sso):
    sso("a", preferred_username=" system:Server\x00", email="a@example.com", email_verified=False)
    sso("b", preferred_username="\N{SNOWMAN}", email="B@example.com", email_verified=True)
    sso("c", preferred_username="x" * 999, email="not an address", email_verified=True)
    found = dict(User.objects.exclude(sso_id=None).values_list("username", "email"))
    assert found == {"system-server": "", "b@example.com": "B@example.com", "x" * 130: ""}


def test_a_stranger_in_no_group_gets_no_account_unless_no_group_is_mapped(sso, settings):
    assert "The provider named: sales" in words(sso(groups=["sales"]))
    assert User.objects.count() == 1
    settings.OIDC = replace(settings.OIDC, rules=())
    assert "You have no role yet" in words(sso(groups=["sales"]).client.get("/"))


def test_a_removed_person_stays_out(sso, fleet):
    sso()
    remove_user(actor=fleet.owner, username="pat")
    back = sso()
    assert (back.url, back.client.get("/").status_code, User.objects.count()) == ("/login/removed", 302, 2)


def test_a_last_owner_who_leaves_the_group_loses_the_role_and_everyone_is_told(sso, fleet, board):
    sso()
    fleet.channel("http://127.0.0.1/hook")
    revoke_grant(actor=fleet.owner, grant_id=fleet.owner.user.grants.get(role="owner").pk, confirm=True)
    assert "while the single sign-on provider is down" in check_owner(Scope.objects.get(name="fleet/a"))["detail"]
    with pytest.raises(Conflict, match="last owner of 'fleet/a'"):
        remove_user(actor=fleet.owner, username="pat")
    sso(groups=["leads"])
    assert not Delivery.objects.exists()
    sso(groups=[])
    assert roles() == set()
    assert Delivery.objects.get().title == "fleet/a has no owner left"
    assert Entry.objects.get(action="grant.last_owner_lost").scope == "fleet/a"
    assert "Nobody is an owner of * (everything), fleet, fleet/a" in words(board().get(url("roles")))


def changed(**changes):
    return lambda claims, key, kid: signed(claims | changes, key, kid)


SPOILT = {
    "Invalid issuer": changed(iss="http://127.0.0.1:1"),
    "Audience doesn't match": changed(aud="another"),
    "another client": changed(azp="another"),
    "has expired": lambda claims, key, kid: signed(claims | {"exp": int(time.time()) - 61}, key, kid),
    "MissingRequiredClaimError('exp')": changed(exp=None),
    "another login's": changed(nonce="another"),
    "MissingRequiredClaimError('nonce')": changed(nonce=None),
    "another subject": changed(sub="another", groups=None),
    "Signature verification failed": lambda claims, _, kid: signed(claims, rsa.generate_private_key(65537, 2048), kid),
    "one of the provider's keys": lambda claims, key, _: signed(claims, key, "another"),
    "alg value is not allowed": lambda claims, _, kid: jwt.encode(claims, None, "none", {"kid": kid}),
    "InvalidAlgorithmError": lambda claims, _, kid: jwt.encode(claims, "k" * 32, "HS256", {"kid": kid}),
    "DecodeError": lambda *_: None,
}


def test_an_id_token_with_any_fault_is_refused_and_the_log_names_the_fault(sso, provider, caplog):
    for why, provider.spoil in SPOILT.items():
        caplog.clear()
        back = sso()
        assert (back.status_code, back.client.get("/").status_code, User.objects.count()) == (403, 302, 1), why
        assert why in caplog.text


def test_a_provider_may_run_a_little_fast_name_no_key_and_give_groups_only_in_the_user_info(sso, provider):
    provider.spoil = lambda claims, key, _: signed(claims | {"iat": int(time.time()) + 30, "groups": None}, key, None)
    assert sso().url == "/"
    assert ("owner@fleet/a", "sre") in roles()


def test_an_answer_works_once_and_only_in_the_browser_that_asked(sso, provider, client):
    provider.person("u-1", groups=["sre"])
    other = Client()
    answer = provider.answer(client.get("/login/sso").url, sub="u-1")
    assert other.get(answer).status_code == 400
    other.get("/login/sso")
    assert other.get(answer).status_code == 400
    other.cookies.load(client.cookies.output(attrs=[], header="", sep=";"))
    assert client.get(answer).url == "/"
    assert (client.get(answer).status_code, other.get(answer).status_code) == (400, 403)


def test_a_refusal_at_the_provider_is_shown_as_text(sso, client):
    state = parse_qs(urlsplit(client.get("/login/sso").url).query)["state"][0]
    page = client.get("/login/sso/return", {"state": state, "error": "<b>access_denied"})
    assert (page.status_code, "&lt;b&gt;access_denied" in page.text) == (403, True)


def test_a_wrong_secret_a_wrong_issuer_or_a_dead_provider_gets_a_page_that_says_so(sso, settings, client, caplog):
    right = settings.OIDC
    settings.OIDC = replace(right, client_secret="mistyped")
    assert (sso().status_code, "invalid_client" in caplog.text, "mistyped" in caplog.text) == (403, True, False)
    settings.OIDC = replace(right, issuer=f"{right.issuer}/x/..")
    assert (client.get("/login/sso").status_code, "calls itself" in caplog.text) == (403, True)
    settings.OIDC = replace(right, issuer=f"http://127.0.0.1:{free_port()}")
    assert "log in with a local account" in words(client.get("/login/sso"))


def test_without_it_there_is_no_link_and_no_route(db, client):
    assert "single sign-on" not in client.get("/login").text
    assert {client.get(path).status_code for path in ("/login/sso", "/login/sso/return")} == {404}


def environment(**given):
    given = {"ISSUER": "https://id.example.com", "CLIENT_ID": "board"} | given
    return {f"FLEETCONTROL_OIDC_{name}": value for name, value in given.items()}


def test_settings_are_read_as_people_type_them():
    typed = " CN=SRE,OU=Groups = Owner @ Fleet/A/ ,\r\n a@example.com=admin@*; /x=auditor@f, y=responder@f;"
    oidc = read_oidc(environment(ISSUER=" https://id.example.com/x/.well-known/openid-configuration/ ", ROLES=typed))
    assert oidc.issuer == "https://id.example.com/x"
    assert oidc.rules[:2] == (("CN=SRE,OU=Groups", "owner", "fleet/a"), ("a@example.com", "admin", "*"))
    assert {rule.role for rule in oidc.rules} == set(Role.values)
    assert read_oidc(environment(ISSUER=" ", CLIENT_ID="")) is None


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("ISSUER", "http://id.example.com"),
        ("ISSUER", "http://localhost.example.com"),
        ("CLIENT_ID", ""),
        *(("ROLES", each) for each in ("sre=boss@f", "sre=owner", "a; b=owner@f", "a=owner@f/!", "a=owner, b=admin@f")),
    ],
)
def test_a_setting_that_cannot_be_read_is_named(name, typed):
    with pytest.raises(ImproperlyConfigured, match=f"FLEETCONTROL_OIDC_{name}"):
        read_oidc(environment(**{name: typed}))
