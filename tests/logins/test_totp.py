import pytest
from django.core.cache import cache
from django.core.management import CommandError, call_command
from django.test import Client

from fleetcontrol.logins.totp import has_totp
from fleetcontrol.models import Entry
from fleetcontrol.scopes.invitations import invite
from fleetcontrol.scopes.people import remove_user
from fleetcontrol.sweep.health import note_up
from tests.board.reading import errors_beside, hidden_fields, secret_on, url, words
from tests.board.test_accounts import PASSWORD, twice
from tests.board.test_policy import breaches
from tests.logins.authenticator import SECRET, Code

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def codes(owner, board, clock):
    """The recovery codes of `owner`, who has turned two-step login on."""
    page = board(owner).post(url("own-two-step"), {"secret": SECRET, "code": Code(), "current": PASSWORD})
    assert not breaches(page)
    clock.shift(60)
    return secret_on(page).split()


def halfway(browser=None, **more):
    browser = browser or Client()
    assert browser.post("/login", {"login": "owner", "password": PASSWORD, **more}).url == "/login/code"
    return browser


def enters(code, browser=None):
    browser = browser or halfway()
    browser.post("/login/code", {"code": code})
    return browser.get(url("account")).status_code == 200


def history():
    return list(Entry.objects.filter(action__regex="totp|recovery").order_by("pk").values_list("actor", "action"))


def test_turning_it_on_takes_the_password_and_a_code_and_a_mistake_keeps_the_key(owner, board):
    client = board(owner)
    secret = hidden_fields(client.get(url("own-two-step")))["secret"]
    right = {"secret": secret, "code": Code(secret), "current": PASSWORD}
    for field in ("code", "current"):
        page = client.post(url("own-two-step"), right | {field: "wrong"})
        assert (bool(errors_beside(page, field)), secret_on(page), has_totp(owner.user)) == (True, secret, False)
    assert len(secret_on(client.post(url("own-two-step"), right)).split()) == 10
    assert history() == [("owner", "user.totp_enabled")]
    assert secret not in str(list(Entry.objects.values()))


def test_a_password_alone_gets_no_page_and_a_code_leads_on_to_the_one_asked_for(codes):
    browser = halfway(next="/scopes/fleet")
    assert browser.get("/scopes/fleet").status_code == 302
    assert not [name for name in browser.cookies if "browser" in name]
    assert not breaches(browser.get("/login/code"))
    code = str(Code())
    assert browser.post("/login/code", {"code": f" {code[:3]} {code[3:]}"}).url == "/scopes/fleet"


def test_a_code_works_once_on_any_process_and_only_near_its_time(codes, clock):
    clock.shift(600)
    assert [enters(Code(ahead=seconds)) for seconds in (-60, -30, 0, 30, 60)] == [False, True, True, True, False]
    cache.clear()
    assert not any(enters(code) for code in (Code(), "", "\N{ARABIC-INDIC DIGIT ONE}" * 6, "9" * 5000))


def test_a_recovery_code_works_once_and_until_they_are_replaced(codes, owner, board):
    assert [enters(codes[0]), enters(codes[0])] == [True, False]
    page = board(owner).get(url("own-two-step"))
    assert ("9 recovery codes left" in words(page), breaches(page)) == (True, [])
    new = secret_on(board(owner).post(url("own-two-step"), {"action": "codes", "current": PASSWORD})).split()
    assert [enters(codes[1]), enters(new[1])] == [False, True]
    assert [action for _, action in history()[1:3]] == ["user.recovery_code_used", "user.recovery_codes_replaced"]


def test_someone_with_the_password_has_ten_guesses_an_hour_and_cannot_lock_out_a_known_browser(codes, clock):
    laptop = halfway()
    assert enters(codes[0], laptop)
    laptop.post("/logout")
    assert {halfway().post("/login/code", {"code": "000000"}).status_code for _ in range(10)} == {400}
    assert halfway().post("/login/code", {"code": Code()}).status_code == 429
    assert enters(Code(), halfway(laptop))
    clock.shift(3600)
    assert enters(Code())


def test_a_link_from_an_admin_does_not_get_past_it(fleet, codes, client):
    link = url("invitation", invite(actor=fleet.owner, username="owner"))
    assert client.post(link, twice("another long password")).url == "/login/code"
    assert client.get("/").status_code == 302


def test_starting_over_or_being_removed_halfway_leads_back_to_the_login_page(fleet, codes):
    browser, other = halfway(), halfway()
    assert browser.post("/login/code", {"start_over": ""}).url == browser.get("/login/code").url == "/login"
    remove_user(actor=fleet.owner, username="owner")
    assert other.post("/login/code", {"code": Code()}).url == "/login"


def test_turning_it_off_takes_the_password(codes, owner, board):
    for current, still_on in (("wrong", True), (PASSWORD, False)):
        board(owner).post(url("own-two-step"), {"action": "off", "current": current})
        assert has_totp(owner.user) == still_on


def test_the_command_resets_a_lost_device_and_prints_a_link_that_logs_in(codes, client, capsys, monkeypatch, settings):
    monkeypatch.setattr("fleetcontrol.management.database.migrate", lambda: None)
    waiting = halfway()
    call_command("user", "reset-totp", " Owner")
    assert waiting.get("/login/code").url == "/login"
    assert history()[-1] == ("system:command-line", "user.totp_disabled")
    with pytest.raises(CommandError, match="not on"):
        call_command("user", "reset-totp", "owner")
    settings.SERVED_AT = "http://127.0.0.1:8342"
    note_up()
    settings.SERVED_AT = "http://127.0.0.1:8000"
    call_command("user", "link", "owner")
    link = capsys.readouterr().out.split()[-1]
    assert (link.startswith("http://127.0.0.1:8342/"), client.get(link).url) == (True, "/")
