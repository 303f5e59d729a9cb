"""Behind the docs' nginx: TLS, an odd port and a sub-path. The first of its two servers is down throughout."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from playwright.sync_api import expect

from fleetcontrol.guard import Guard, Paused
from tests.browser import log_in, press
from tests.deploy.proxy import Proxy
from tests.installation import Installation
from tests.needs import eventually, free_port


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    proxy = Proxy()
    proxy.server = Installation(tmp_path_factory.mktemp("proxied"), env={"FLEETCONTROL_PUBLIC_URL": f"{proxy.url}/"})
    proxy.upstreams = [free_port(), proxy.server.port]
    with proxy.server, proxy:
        yield proxy


def test_an_owner_logs_in_pauses_a_real_guard_and_follows_the_notifications_link(proxy, visit, receiver, monkeypatch):
    server, scope = proxy.server, proxy.server.scope()
    server.post("/channels", scope=scope, url=receiver.url())
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.ca))
    page, asked = visit(proxy, "", user=None, ignore_https_errors=True), []
    page.on("request", lambda request: asked.append(request.url))
    log_in(page)
    cookies = {(cookie["path"], cookie["secure"]) for cookie in page.context.cookies()}

    with Guard(url=proxy.url, token=server.join_token(scope), worker_id="far-away") as guard:
        with guard.action("send", "a long one", wait=True):
            press(page, f"Pause {scope}")
            press(page, "Provider incident")
            expect(page.locator("#lead")).to_contain_text("1 of 1 unaccounted for")
            eventually(lambda: guard.state == "pause")
        expect(page.locator("#lead")).to_contain_text("0 of 1 unaccounted for; 1 says it stopped")
        with pytest.raises(Paused):
            guard.check("send")

        press(page, "Log out")
        expect(page).to_have_url(f"{proxy.url}/login")
        page.goto(link := re.search(r'https?://[^"\\\s]+', eventually(receiver.taken)[0].body.decode())[0])
        log_in(page)
        assert link == page.url == f"{proxy.url}/scopes/{scope}"
        press(page, "Resume")
        page.get_by_label("Reason").fill("all is well")
        press(page, "Resume")
        assert guard.wait_until_running(timeout=30)

    page.close()
    assert [address for address in asked if not address.startswith(f"{proxy.url}/")] == []
    assert cookies == {("/fleet", True)}


def test_a_guard_that_does_not_trust_the_certificate_admits_nothing(proxy, caplog):
    with Guard(url=proxy.url, token=proxy.server.join_token(proxy.server.scope())) as guard:
        eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        assert guard.state == "out_of_contact"


def test_a_poll_is_held_until_a_record_ends_it_and_its_connection_is_kept(proxy):
    server, scope = proxy.server, proxy.server.scope()

    def connections():
        processes = psutil.Process(proxy.process.pid).children()
        opened = [each for process in processes for each in process.net_connections()]
        return {each.laddr for each in opened if each.raddr and each.raddr.port == server.port}

    with proxy.client(server.enrol(scope)["token"]) as worker, ThreadPoolExecutor() as pool:
        poll = pool.submit(worker.get, "/api/v1/feed", params={"after": 0, "wait": 30, "nonce": "n1"})
        time.sleep(1)
        held = eventually(connections)
        assert not poll.done()
        server.publish(scope)
        answer = poll.result()
    assert (answer.json()["state"], answer.headers["Fleetcontrol-Nonce"]) == ("pause", "n1")
    assert held & connections()


def test_the_apis_link_to_a_next_page_leads_back_through_the_proxy(proxy):
    proxy.server.scope()
    with proxy.client(proxy.server.token) as owner:
        following = owner.get("/api/v1/audit", params={"limit": 1}).json()["next"]
        assert following.startswith(f"{proxy.url}/api/v1/audit?")
        assert owner.get(following).status_code == 200


def test_an_address_typed_without_its_slash_or_its_s_keeps_its_port(proxy):
    with proxy.client() as browser:
        assert browser.get(proxy.url).headers["Location"] == "/fleet/"
        plain = browser.get(proxy.url.replace("https:", "http:") + "/login?next=/fleet/")
        assert plain.headers["Location"] == f"{proxy.url}/login?next=/fleet/"


def test_a_body_past_the_limit_gets_the_servers_own_explanation(proxy):
    with proxy.client(proxy.server.token) as owner:
        refused = owner.post("/api/v1/epochs", json={"reason": "x" * 1_100_000})
    assert (refused.status_code, "1 MB" in refused.json()["detail"]) == (413, True)


def test_the_access_log_holds_no_invitation_and_no_query(proxy):
    with proxy.client() as browser:
        browser.get("/welcome/secret-link")
        browser.get("/healthz?code=secret-code", headers={"Referer": f"{proxy.url}/welcome/secret-link"})
    eventually(lambda: "GET /fleet/healthz 200" in (proxy.folder / "access.log").read_text())
    assert "secret" not in (proxy.folder / "access.log").read_text()
