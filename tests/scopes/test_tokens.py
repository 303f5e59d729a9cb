from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleetcontrol.drills.checks import check_tokens
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Entry, Token
from fleetcontrol.scopes import tokens as scope_tokens
from fleetcontrol.scopes.tokens import save_uses
from fleetcontrol.verdicts.tally import roster_under
from tests.board.reading import secret_on, url, words
from tests.fencing.switchboard import run_server

DAY = 86_400
PAUSE = {"scope": "fleet", "state": "pause", "reason": "why"}


def after(seconds):
    return f"{timezone.now() + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"


class Tokens:
    """The API, as the fleet's owner unless `by` another secret."""

    def __init__(self, api, secret):
        self.api, self.secret = api, secret

    def add(self, kind="join", by=None, **body):
        scope = {} if kind == "user" else {"scope": "fleet"}
        return self.api("POST", "/tokens", by or self.secret, {"kind": kind, **scope, **body}).json()

    def rotate(self, token, by=None, **body):
        return self.api("POST", f"/tokens/{token['id']}/rotate", by or self.secret, body).json()

    def listed(self, token):
        return next(
            row for row in self.api("GET", "/tokens", self.secret).json()["results"] if row["id"] == token["id"]
        )

    def enrol(self, token, **body):
        return self.api("POST", "/workers", token["token"], {"worker_id": "w", **body})

    def work(self, *tokens):
        return [self.api("GET", "/tokens", token["token"]).status_code != 401 for token in tokens]


@pytest.fixture
def tokens(clock, fleet, api, monkeypatch):
    monkeypatch.setattr(scope_tokens, "_unsaved", {})
    return Tokens(api, fleet.secret_of(fleet.owner))


@pytest.mark.parametrize("kind", ["user", "join", "observer"])
def test_a_token_works_until_it_expires_and_is_still_listed_afterwards(tokens, clock, kind):
    brief, lasting = tokens.add(kind, expires_at=after(60)), tokens.add(kind)
    clock.shift(59)
    assert tokens.work(brief, lasting) == [True, True]
    clock.shift(1)
    assert tokens.work(brief, lasting) == [False, True]
    assert (tokens.listed(brief)["expires_at"], tokens.listed(lasting)["expires_at"]) == (after(0), None)


def test_an_expiry_in_the_past_is_refused_and_a_refused_rotation_changes_nothing(tokens):
    assert "future" in tokens.add(expires_at=after(0))["errors"]["expires_at"][0]
    token = tokens.add()
    assert "expires_at" in tokens.rotate(token, overlap_seconds=0, expires_at=after(-1))["errors"]
    assert "overlap" in tokens.rotate(token, overlap=0)["errors"]
    assert tokens.work(token) == [True]


def test_both_secrets_work_for_the_overlap_and_then_only_the_new_one(tokens, clock):
    old = tokens.add()
    new = tokens.rotate(old, overlap_seconds=60)
    assert (new["id"], new["old_secrets"]) == (old["id"], [{"expires_at": after(60), "last_used_at": None}])
    assert Entry.objects.get(action="token.rotated").details["overlap_until"] == after(60)
    assert tokens.work(old, new) == [True, True]
    clock.shift(60)
    assert tokens.work(old, new) == [False, True]
    assert tokens.listed(new)["old_secrets"] == []


def test_rotating_twice_keeps_the_deployed_secret_and_no_overlap_ends_every_old_one(tokens):
    first = tokens.add()
    second, third = tokens.rotate(first), tokens.rotate(first)
    assert tokens.work(first, second, third) == [True, True, True]
    fourth = tokens.rotate(first, overlap_seconds=0)
    assert tokens.work(first, second, third, fourth) == [False, False, False, True]


def test_an_overlap_is_as_long_as_was_asked_though_the_token_would_have_expired(tokens, clock):
    old = tokens.add(expires_at=after(1000))
    clock.shift(990)
    new = tokens.rotate(old, overlap_seconds=600)
    clock.shift(599)
    assert tokens.work(old, new) == [True, True]


def test_revoking_ends_the_old_secrets_too(tokens, api):
    old = tokens.add()
    new = tokens.rotate(old)
    api("DELETE", f"/tokens/{old['id']}", tokens.secret)
    assert tokens.work(old, new) == [False, False]


def test_a_rotation_renews_for_as_long_as_before_and_revives_no_expired_secret(tokens, clock):
    old = tokens.add(expires_at=after(100))
    clock.shift(500)
    new = tokens.rotate(old)
    assert (new["expires_at"], tokens.work(old, new)) == (after(100), [False, True])
    clock.shift(50)
    assert tokens.rotate(new)["expires_at"] == after(100)
    assert tokens.rotate(new, expires_at=None)["expires_at"] is None


def test_the_board_sets_an_expiry_and_rotates_without_losing_it(tokens, fleet, client, clock):
    client.force_login(fleet.owner.user)
    old = {"token": secret_on(client.post(url("add-token"), {"kind": "join", "scope": "fleet", "expires_at": 7}))}
    clock.shift(DAY)
    page = client.post(url("rotate-token", Token.objects.latest("pk").pk), {"overlap_seconds": 3600, "expires_at": ""})
    assert "in 7 days" in words(page)
    clock.shift(3600)
    assert tokens.work(old, {"token": secret_on(page)}) == [False, True]


def test_a_users_secret_cannot_get_one_that_outlasts_it(tokens):
    brief = tokens.add("user", expires_at=after(60))
    assert tokens.add("user", by=brief["token"])["expires_at"] == after(60)
    assert tokens.rotate(brief, by=brief["token"], expires_at=None)["expires_at"] == after(60)
    for answer in (tokens.rotate(brief, by=brief["token"]), tokens.add("user", by=brief["token"])):
        assert "has been rotated" in answer["detail"]


def test_not_even_an_admin_rotates_somebody_elses_token(tokens, fleet):
    theirs = tokens.add("user", by=fleet.secret_of(fleet.person("auditor")))
    assert "only by that user" in tokens.rotate(theirs)["detail"]


def test_workers_from_before_and_after_a_rotation_are_fenced_by_the_same_credential(tokens, fleet, vault, clock):
    old = tokens.add(gated=True, expires_at=after(60))
    attach_credential(actor=fleet.owner, backend="vault", ref="a", token=old["id"])
    tokens.enrol(old)
    new = tokens.rotate(old, overlap_seconds=0)
    tokens.enrol(new)
    fleet.stop()
    clock.shift(700)
    run_server(clock)
    assert new["gated"]
    assert vault.off == {"a"}
    assert [fleet.verdict(worker) for worker in Token.objects.get(pk=old["id"]).workers.all()] == ["fenced"] * 2


def test_a_worker_outlives_its_join_token_but_cannot_return_until_that_is_renewed(tokens, api, fleet, clock):
    token = tokens.add(expires_at=after(60))
    staying, leaving = (tokens.enrol(token, instance=each).json() for each in "ab")
    clock.shift(60)
    api("DELETE", "/workers/me", leaving["token"])
    assert "expired" in tokens.enrol(leaving, instance="c").json()["detail"]
    tokens.rotate(token)
    assert tokens.enrol(leaving, instance="c").json()["id"] == leaving["id"]
    clock.shift(60)
    fleet.pause()
    assert api("GET", "/feed", staying["token"]).json()["state"] == "pause"


def test_last_use_is_saved_apart_from_the_request_once_a_minute_and_for_each_secret(tokens, clock):
    old = tokens.add()
    new = tokens.rotate(old)
    with CaptureQueriesContext(connection) as queries:
        tokens.work(old)
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}
    save_uses()
    assert (tokens.listed(new)["last_used_at"], tokens.listed(new)["old_secrets"][0]["last_used_at"]) == (
        None,
        after(0),
    )
    for seconds, shown in ((0, 0), (59, -59), (1, 0)):
        clock.shift(seconds)
        tokens.work(new)
        save_uses()
        assert tokens.listed(new)["last_used_at"] == after(shown)


def test_a_use_that_cannot_be_saved_fails_no_pause_and_is_saved_later(tokens, api, monkeypatch):
    def fail(**_):
        raise OperationalError

    token = tokens.add("user")
    with monkeypatch.context() as broken:
        broken.setattr(scope_tokens, "write", fail)
        assert api("POST", "/epochs", token["token"], PAUSE).status_code == 201
        with pytest.raises(OperationalError):
            save_uses()
    save_uses()
    assert tokens.listed(token)["last_used_at"] == after(0)


def test_readiness_warns_of_a_join_token_or_an_old_secret_that_is_ending(tokens, clock):
    def warning():
        found = check_tokens(roster_under("fleet/a"))
        assert found["result"] == "passed"
        return found["mend"] and found["detail"]

    token = tokens.add(expires_at=after(8 * DAY))
    tokens.enrol(token, scope="fleet/a")
    assert not warning()
    clock.shift(2 * DAY)
    assert f"Join token {token['id']} expires at 2026-11-11" in warning()
    tokens.rotate(token)
    assert not warning()
    tokens.enrol(token)
    save_uses()
    assert "still used with an old secret" in warning()
    clock.shift(9 * DAY)
    assert "expired at" in warning()


def test_the_command_adds_lists_rotates_and_revokes(tokens, capsys, monkeypatch):
    def token(*arguments):
        call_command("token", *arguments)
        return capsys.readouterr().out.strip()

    monkeypatch.setattr("fleetcontrol.management.database.migrate", lambda: None)
    old = {"token": token("add", "--join", "fleet", "--expires-in", " 2 D ", "--name", "crawlers")}
    tokens.work(old)
    save_uses()
    number, *columns = token("list").splitlines()[-1].split("\t")
    assert columns == ["join", "fleet", after(2 * DAY), after(0), "crawlers"]
    new = {"token": token("rotate", number, "--overlap", "0")}
    assert tokens.work(old, new) == [False, True]
    token("revoke", number)
    assert tokens.work(new) == [False]
    with pytest.raises(CommandError, match="like 90d"):
        token("add", "--join", "fleet", "--expires-in", "90")
    with pytest.raises(CommandError, match="No token"):
        token("revoke", "9" * 30)
