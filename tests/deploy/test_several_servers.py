"""Two servers that share only PostgreSQL and a secret key, behind the docs' nginx."""

import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from django.conf import settings

from fleetcontrol.guard import Guard
from tests.deploy.proxy import Proxy
from tests.installation import OWNER, PASSWORD, Installation
from tests.needs import eventually, has_ended
from tests.services.postgres import Postgres


@pytest.fixture
def pair(tmp_path):
    """Both start at the same moment, on an empty database."""
    proxy = Proxy()
    env = {"FLEETCONTROL_PUBLIC_URL": proxy.url, "FLEETCONTROL_SECRET_KEY": "shared by every server " * 3}
    with ExitStack() as running:
        postgres = settings.POSTGRES or running.enter_context(Postgres())
        first = Installation(tmp_path / "first", env=env, empty=True, postgres=postgres)
        env["DATABASE_URL"] = first.env["DATABASE_URL"]
        second = Installation(tmp_path / "second", env=env, empty=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(running.enter_context, (first, second)))
        proxy.upstreams = [first.port, second.port]
        yield running.enter_context(proxy), first, second


def submit(browser, url, **fields):
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', browser.get(url).text)[1]
    origin = str(browser.base_url.copy_with(raw_path=b"/")).rstrip("/")
    return browser.post(url, data={"csrfmiddlewaretoken": token, **fields}, headers={"Origin": origin})


def test_they_migrate_once_make_one_first_owner_and_carry_on_when_one_is_ended(pair, monkeypatch):
    proxy, first, second = pair
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.ca))
    links = [re.search(r"https://\S+/welcome/[\w-]+", server.log.read_text())[0] for server in (first, second)]
    with proxy.client() as browser, proxy.client() as latecomer:
        assert submit(browser, links[0], username=OWNER, password=PASSWORD, again=PASSWORD).status_code == 302
        assert latecomer.get(links[1]).status_code == 404
        # nginx takes them in turn.
        assert [browser.get("/account").status_code for _ in range(4)] == [200] * 4

    second.token = second.command("token", "add", "--user", OWNER).stdout.strip()
    scope = second.scope()
    with Guard(url=proxy.url, token=second.join_token(scope)) as guard, proxy.client(second.token) as owner:
        assert guard.wait_until_running(timeout=60)
        processes = first.processes()
        held = socket.create_connection(("127.0.0.1", first.port))
        poll = "GET /api/v1/feed?after=0&wait=30 HTTP/1.1\r\nHost: first\r\nAuthorization: Bearer {token}\r\n\r\n"
        held.sendall(poll.format(**second.enrol(second.scope())).encode())
        first.get("/scopes", second.token)
        first.process.send_signal(signal.SIGTERM)
        with held:
            assert first.process.wait(60) == 0
        eventually(lambda: has_ended(*processes))
        assert guard.state == "run"
        for _ in range(2):
            stop = owner.post("/api/v1/epochs", json={"scope": scope, "state": "stop", "reason": "a test"})
            assert stop.status_code == 201
        eventually(lambda: list(second.verdicts(scope).values()) == ["claimed"])
