import pytest
from django.db import OperationalError
from django.test import Client

from fleetcontrol.models import User
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.grants import grant_role, revoke_grant
from fleetcontrol.scopes.invitations import Purpose, invite, invite_first_owner
from fleetcontrol.scopes.people import add_user, change_password, hash_password, remove_user
from tests.board.reading import errors_beside, secret_on, url, words

PASSWORD = "correct horse battery"


def twice(password):
    return {"password": password, "again": password}


@pytest.fixture
def owner(fleet):
    actor = fleet.person("owner")
    change_password(actor=actor, username="owner", password_hash=hash_password(PASSWORD))
    actor.user.refresh_from_db()
    return actor


def test_a_username_works_in_any_letter_case_and_leads_back_to_the_page_asked_for(owner, client):
    response = client.post("/login/", {"login": " OwNeR ", "password": PASSWORD, "next": "/scopes/fleet"})
    assert response.url == "/scopes/fleet"
    assert client.get(response.url).status_code == 200
    client.post("/logout")
    assert client.get(response.url).status_code == 302


def test_a_login_never_leads_to_another_site(owner, client):
    assert client.post("/login", {"login": "owner", "password": PASSWORD, "next": "//example.com"}).url == "/"


def test_a_wrong_password_says_so_and_the_right_one_still_works(owner, client):
    assert "not correct" in words(client.post("/login", {"login": "owner", "password": "wrong"}))
    assert client.post("/login", {"login": "owner", "password": PASSWORD}).url == "/"


@pytest.mark.parametrize("typed", ["", "\x00", "x" * 500], ids=["blank", "nul", "long"])
def test_a_malformed_username_gets_a_message_beside_it(db, client, typed):
    assert errors_beside(client.post("/login", {"login": typed, "password": "x"}), "login")


def test_a_removed_person_is_logged_out_and_cannot_come_back(fleet, owner, board):
    client = board(owner)
    remove_user(actor=fleet.owner, username="owner")
    assert client.get("/").status_code == 302
    assert "was removed" in words(client.post("/login", {"login": "owner", "password": PASSWORD}, follow=True))
    assert client.get("/").status_code == 302


def test_the_first_owners_link_survives_mistakes_and_then_works_once(db, client):
    link = url("invitation", invite_first_owner())
    assert "too common" in errors_beside(client.post(link, {"username": "Me"} | twice("password")), "password")
    assert "differ" in errors_beside(client.post(link, {"username": "Me", "password": PASSWORD, "again": "x"}), "again")
    assert "Connect your first worker" in words(client.post(link, {"username": "Me"} | twice(PASSWORD), follow=True))
    assert Client().post(link, {"username": "second"} | twice(PASSWORD)).status_code == 404
    assert list(User.objects.values_list("username", flat=True)) == ["me"]


def test_one_click_on_a_login_link_lands_on_the_overview_and_only_that_browser_can_click_again(fleet, client):
    link = url("invitation", invite(actor=fleet.owner, username="ops-lead", purpose=Purpose.LOG_IN))
    Client().head(link)
    for _ in range(2):
        assert client.get(link, follow=True).redirect_chain == [("/", 302)]
    assert "used or has expired" in words(Client().get(link))


@pytest.mark.parametrize("ending", ["removed", "demoted, and then an admin again"])
def test_people_lists_an_open_link_which_ends_when_its_maker_is_no_longer_an_admin(fleet, board, client, ending):
    maker = add_user(actor=fleet.owner, username="maker", admin=True)
    link = url("invitation", invite(actor=Actor.of_user(maker), username="ops-lead"))
    others = url("invitation", invite(actor=fleet.owner, username="maker"))
    people = board(fleet.owner)
    assert "Open link to set the password, made by maker" in words(people.get(url("people")))
    assert client.get(link).status_code == 200
    if ending == "removed":
        remove_user(actor=fleet.owner, username="maker")
    else:
        revoke_grant(actor=fleet.owner, grant_id=maker.grants.get(role="admin").pk)
        grant_role(actor=fleet.owner, user="maker", role="admin", scope="*")
        assert client.get(others).status_code == 200
    assert client.post(link, twice(PASSWORD)).status_code == 404
    assert "made by maker" not in words(people.get(url("people")))


def test_changing_a_password_takes_the_old_one_and_ends_other_logins(owner, board):
    here, elsewhere, new = board(owner), board(owner), twice("another long password")
    assert "not your current" in errors_beside(here.post(url("own-password"), new | {"current": "x"}), "current")
    here.post(url("own-password"), new | {"current": PASSWORD})
    assert (here.get("/").status_code, elsewhere.get("/").status_code) == (200, 302)
    assert Client().post("/login", {"login": "owner", "password": new["password"]}).url == "/"


def test_an_address_is_checked_and_saved(owner, board):
    assert "not an e-mail" in errors_beside(board(owner).post(url("own-email"), {"email": "nope"}), "email")
    assert "me@example.com" in words(board(owner).post(url("own-email"), {"email": " me@example.com "}, follow=True))


def test_ones_own_token_works_until_one_revokes_it(fleet, board, api):
    auditor = fleet.person("auditor")
    secret = secret_on(board(auditor).post(url("add-own-token"), {"name": "script"}))
    assert api("GET", "/epochs", secret).status_code == 200
    assert board(auditor).post(url("revoke-token", auditor.user.tokens.get().pk)).url == url("account")
    assert api("GET", "/epochs", secret).status_code == 401


def test_a_refresh_leaves_a_message_for_the_page_that_it_was_meant_for(board):
    client = board()
    client.post(url("own-email"), {"email": ""})
    client.get(url("pulse"), headers={"HX-Request": "true"})
    assert "Saved your e-mail address" in words(client.get(url("account")))


@pytest.mark.parametrize(("error", "status"), [(OperationalError, 503), (RuntimeError, 500)])
def test_a_failed_pause_says_that_it_may_not_have_happened(board, monkeypatch, error, status):
    def fail(**_):
        raise error

    monkeypatch.setattr("fleetcontrol.verdicts.decisions.publish", fail)
    response = board(raise_request_exception=False).post(url("pause-everything"), {"reason": "why"})
    assert response.status_code == status
    assert "may not have happened" in words(response)


def test_an_unknown_address_gets_a_styled_page(db, client):
    response = client.get("/signup")
    assert response.status_code == 404
    assert "theme.css" in response.text
