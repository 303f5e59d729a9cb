"""Two server processes on one database, under a sub-path, with a provider."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from tests import browser as in_chromium
from tests.board.reading import hidden_fields, secret_on
from tests.installation import Installation
from tests.logins.forms import log_in, send
from tests.needs import eventually

PASSWORD = "another long password"


@pytest.fixture(scope="module")
def servers(tmp_path_factory, provider):
    """They start while the provider hangs. `board` is each one's address."""
    one = Installation(tmp_path_factory.mktemp("one"))
    one.board = one.env["FLEETCONTROL_PUBLIC_URL"] = f"{one.url}/control"
    # Another site than 127.0.0.1, to the browser's rules on cookies.
    provider.url = provider.url.replace("127.0.0.1", "localhost")
    one.env |= provider.register(one.board, ROLES="sre=owner@fleet:sso")
    other = Installation(tmp_path_factory.mktemp("other"), empty=True, env=one.env)
    other.board, other.token = f"{other.url}/control", one.token
    with ExitStack() as running:
        with provider.hung():
            started = running.enter_context(one), running.enter_context(other)
        assert provider.held == []
        yield started


def browser(address="10.0.0.1"):
    return httpx.Client(timeout=60, trust_env=False, verify=False, headers={"X-Forwarded-For": address})


@pytest.fixture(scope="module")
def admin(servers):
    with browser() as http:
        assert log_in(http, servers[0].board).status_code == 302
        yield http


def test_a_hung_provider_holds_up_neither_the_login_page_nor_a_pause(servers, provider, admin):
    one = servers[0]

    def start(number):
        with browser(f"10.1.0.{number}") as http:
            return http.get(f"{one.board}/login/sso").status_code

    with ThreadPoolExecutor(12) as pool, provider.hung():
        answers = pool.map(start, range(12))
        eventually(lambda: len(provider.held) >= 4)
        with browser() as http:
            assert "Use single sign-on" in http.get(f"{one.board}/login").text
        assert send(admin, f"{one.board}/publish?scope={one.scope()}&state=pause", reason="why").status_code == 302
        assert set(answers) == {429, 503}


def test_a_flood_of_guesses_is_counted_across_processes_and_keeps_nobody_from_a_pause(servers, admin):
    one, other = servers
    with browser("10.6.6.6") as stranger, browser("10.6.6.6") as laptop, ThreadPoolExecutor(12) as pool:
        laptop.cookies.update({name: value for name, value in admin.cookies.items() if "browser" in name})
        form = hidden_fields(stranger.get(f"{one.board}/login")) | {"login": "ops-lead", "password": "wrong"}

        def guess(server):
            return stranger.post(f"{server.board}/login", data=form)

        flood = pool.map(guess, [one] * 12)
        assert log_in(laptop, one.board).status_code == 302
        assert send(laptop, f"{one.board}/publish?scope={one.scope()}&state=pause", reason="why").status_code == 302
        statuses = [answer.status_code for answer in flood]
        assert set(statuses) == {200, 429}
        assert {guess(other).status_code for _ in range(10 - statuses.count(200))} <= {200}
        assert all("Too many wrong guesses" in guess(server).text + guess(server).text for server in servers)


def test_whatever_is_revoked_on_one_process_stops_working_on_both_within_a_second(servers, admin):
    one, other = servers
    scope = one.scope()
    user, join, observer, rotated = (
        one.post("/tokens", kind=kind, **({} if kind == "user" else {"scope": scope}))
        for kind in ("user", "join", "observer", "join")
    )
    worker, idle = one.enrol(scope), one.enrol(scope, "idle")
    with browser() as session:
        link = secret_on(
            send(admin, f"{one.board}/manage/people/add", username="leaver", role="responder", scope=scope)
        )
        send(session, link, password=PASSWORD, again=PASSWORD)
        theirs = secret_on(send(session, f"{one.board}/account/tokens/add"))

        def answers(server):
            calls = {
                "user": server.call("GET", "/epochs", user["token"]),
                "join": server.call("POST", "/workers", join["token"], json={"worker_id": "w"}),
                "rotated": server.call("POST", "/workers", rotated["token"], json={"worker_id": "w"}),
                "observer": server.call("POST", f"/workers/{idle['id']}/retire", observer["token"], json={}),
                "feed": server.call("GET", "/feed", worker["token"]),
                "gate": server.call("GET", "/gate", worker["token"]),
                "grant": server.call("GET", "/epochs", theirs),
                "grant on the board": session.get(f"{server.board}/scopes/{scope}"),
                "session": session.get(f"{server.board}/account"),
            }
            return [answer.status_code for answer in calls.values()]

        # The observer is let in, and only then told that it gave no reason.
        assert answers(one) == answers(other) == [200, 201, 201, 400, 200, 200, 200, 200, 200]
        assert eventually(lambda: all(each["last_used_at"] for each in one.get("/tokens", scope=scope)["results"]))
        grant = one.get("/grants", scope=scope)["results"][0]
        for path in (*(f"/tokens/{each['id']}" for each in (user, join, observer)), f"/grants/{grant['id']}"):
            assert one.call("DELETE", path).status_code == 204
        one.post(f"/tokens/{rotated['id']}/rotate", overlap_seconds=0)
        one.post(f"/workers/{worker['id']}/retire", reason="stolen")
        time.sleep(1)
        assert answers(other) == answers(one) == [401, 401, 401, 401, 401, 401, 403, 403, 200]
        one.call("DELETE", "/users/leaver")
        assert answers(other)[-3:] == answers(one)[-3:] == [401, 302, 302]


def test_single_sign_on_works_in_chromium_under_a_sub_path(servers, provider, visit):
    one = servers[0]
    scope = one.scope("fleet:sso")
    provider.person("pat", groups=["sre"])
    page = visit(one, f"/control/scopes/{scope}", user=None, viewport=in_chromium.PHONE)
    # The provider's page asks for a style sheet from the internet.
    page.route(lambda url: urlsplit(url).hostname not in ("127.0.0.1", "localhost"), lambda route: route.fulfill())
    page.get_by_role("link", name="Use single sign-on").click()
    page.locator("input[name=sub]").fill("pat")
    page.get_by_role("button", name="Authorize").click()
    expect(page).to_have_url(f"{one.board}/scopes/{scope}")
    expect(page.get_by_role("link", name="Stop")).to_be_visible()
    page.errors[:] = [error for error in page.errors if "Content Security Policy" in error]
