from contextlib import ExitStack

import pytest
from django.db import connection
from django.test import Client, RequestFactory
from django.test.utils import CaptureQueriesContext

from fleetcontrol.logins import passwords
from fleetcontrol.logins.visitors import address_of
from fleetcontrol.models import Delivery, Entry, Guesses
from fleetcontrol.notifications.channels import add_channel
from fleetcontrol.scopes.invitations import Purpose, invite
from fleetcontrol.scopes.people import change_password, hash_password
from tests.board.reading import url, words
from tests.board.test_accounts import PASSWORD, twice

pytestmark = pytest.mark.usefixtures("clock", "owner")


def log_in(password=PASSWORD, name="owner", *, browser=None, via="10.0.0.1"):
    """Through a proxy on loopback, which saw the address `via`."""
    return (browser or Client()).post("/login", {"login": name, "password": password}, headers={"X-Forwarded-For": via})


def guess(times=10, name="owner", **options):
    return {log_in("wrong", name, **options).status_code for _ in range(times)}


@pytest.fixture
def laptop(owner):
    browser = Client()
    log_in(browser=browser)
    browser.post("/logout")
    return browser


@pytest.mark.parametrize("name", ["owner", "nobody"])
def test_ten_wrong_passwords_slow_that_address_to_one_in_ten_seconds_whether_or_not_the_name_exists(clock, name):
    assert guess(5, name) | guess(5, f" {name.upper()}") | guess(1, name) == {200}
    clock.shift(9)
    with CaptureQueriesContext(connection) as queries:
        refused = log_in(name=name)
    assert (refused.status_code, refused["Retry-After"]) == (429, "1")
    assert "Try again in 1 s" in words(refused)
    assert f'value="{name}"' in refused.text
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}
    assert Entry.objects.filter(action="user.throttled", subject=f"user:{name}").count() == (name == "owner")
    clock.shift(1)
    assert log_in(name=name).status_code == (302 if name == "owner" else 200)


def test_a_stranger_who_takes_every_turn_sets_off_a_warning_whose_link_lets_a_new_browser_in(fleet, clock):
    add_channel(actor=fleet.owner, scope="fleet", url="https://hooks.example.com/on-call")
    guess()
    for _ in range(11):
        clock.shift(10)
        assert guess(2) == {200, 429}
    link, phone = Delivery.objects.get(event="user.guessed_at").data["link"], Client()
    phone.get(f"{link}x")
    assert log_in(browser=phone).status_code == 429
    phone.get(link)
    assert phone.get("/").status_code == 302
    assert log_in(browser=phone).status_code == 302


def test_a_stranger_elsewhere_or_guessing_at_another_account_holds_up_not_even_a_new_browser():
    assert guess(12, via="10.9.9.9") == guess(12, "ops-lead") == {200, 429}
    assert log_in().status_code == 302


def test_strangers_at_many_addresses_get_a_hundred_guesses_and_take_no_way_in_from_the_owner(
    fleet, owner, laptop, board, api
):
    session, secret = board(owner), fleet.secret_of(owner)
    assert {status for number in range(10) for status in guess(via=f"10.0.0.{number}")} == {200}
    assert guess(2, via="10.0.0.1") == {200, 429}
    assert log_in(via="10.0.1.1").status_code == 302
    assert [log_in("wrong", via=f"10.0.2.{number}").status_code for number in range(3)] == [200, 429, 429]
    assert log_in(browser=laptop).status_code == 302
    assert session.post(url("pause-everything"), {"reason": "why"}).status_code == 302
    assert api("POST", "/epochs", secret, {"scope": "fleet", "state": "stop", "reason": "why"}).status_code == 201
    link = url("invitation", invite(actor=fleet.owner, username="owner", purpose=Purpose.LOG_IN))
    assert Client().get(link).url == "/"


def test_a_known_browser_has_ten_guesses_of_its_own_and_none_at_another_account(fleet, laptop):
    change_password(actor=fleet.owner, username="ops-lead", password_hash=hash_password(PASSWORD))
    guess(11), guess(11, "ops-lead")
    name = next(name for name in laptop.cookies if "browser" in name)
    laptop.cookies[f"{name.rpartition('-')[0]}-{fleet.owner.user.pk}"] = laptop.cookies[name].value
    assert log_in(name="ops-lead", browser=laptop).status_code == 429
    assert guess(browser=laptop) == {200}
    assert log_in(browser=laptop).status_code == 429


def test_a_new_password_forgets_the_guesses_and_every_browser_but_the_one_that_set_it(laptop):
    phone, new = Client(), "another long password"
    log_in(browser=phone)
    guess()
    phone.post(url("own-password"), twice(new) | {"current": PASSWORD})
    phone.post("/logout")
    assert guess(11) == {200}
    assert [log_in(new, browser=each).status_code for each in (laptop, phone)] == [429, 302]


def test_a_session_cannot_guess_its_own_password_for_ever(owner, board):
    client, new = board(owner), twice("another long password")
    assert {client.post(url("own-password"), new | {"current": "x"}).status_code for _ in range(10)} == {400}
    assert client.post(url("own-password"), new | {"current": PASSWORD}).status_code == 429


def test_while_strangers_fill_their_lane_more_are_turned_away_and_a_known_browser_is_not(laptop, monkeypatch):
    monkeypatch.setattr(passwords._STRANGERS, "_working", ExitStack())
    with ExitStack() as flood:
        for address, status in (("10.6.6.6", 302), ("10.7.7.7", 429)):
            for _ in range(2):
                flood.enter_context(passwords._STRANGERS.turn(address))
            assert "busy with other logins" in words(log_in(via=address))
            assert log_in().status_code == status
        assert log_in(browser=laptop).status_code == 302
    assert log_in().status_code == 302


def test_counts_that_have_ended_are_cleared_away(clock):
    guess(1, "first")
    clock.shift(86_400)
    guess(1, "second")
    assert Guesses.objects.count() == 3


def test_the_address_is_the_nearest_that_is_not_a_proxy():
    for peer, forwarded, address in [
        ("8.8.8.8", "1.1.1.1", "8.8.8.8"),
        ("10.0.0.1", "9.9.9.9, 1.1.1.1 , 10.0.0.2", "1.1.1.1"),
        ("127.0.0.1", "10.0.0.9, 10.0.0.2", "10.0.0.2"),
        ("10.0.0.1", "junk,,", "10.0.0.1"),
        ("::ffff:8.8.8.8", "", "8.8.8.8"),
        ("::1", "2600:1:2:3:4:5:6:7", "2600:1:2:3::/64"),
        ("", "", ""),
    ]:
        assert address_of(RequestFactory().get("/", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=forwarded)) == address
