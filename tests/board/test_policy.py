"""The security settings. `test_access` holds every page behind the login to `breaches`."""

import re
from html.parser import HTMLParser

from django.test import Client

from fleetcontrol.scopes.invitations import invite_first_owner
from tests.board.reading import url
from tests.installation import fleetcontrol

POLICY = {
    *(f"{name} 'none'" for name in ("default-src", "base-uri", "frame-ancestors")),
    *(f"{name} 'self'" for name in ("script-src", "style-src", "img-src", "connect-src", "form-action")),
}


def breaches(response):
    """What a browser would refuse in this page under the policy, which it must carry."""
    assert set(response["Content-Security-Policy"].split("; ")) == POLICY
    is_page = not response.streaming and "Content-Disposition" not in response
    return _breaches_in(response.text) if is_page else []


def _breaches_in(html):
    found, parser = [], HTMLParser()

    def read(tag, pairs):
        if tag in ("style", "base", "iframe", "object", "embed") or (tag == "script" and "src" not in dict(pairs)):
            found.append(tag)
        for name, value in pairs:
            loads = name in ("src", "action", "formaction", "hx-get") or (name == "href" and tag != "a")
            if re.match("style$|on|hx-on", name) or re.match(r"\w+:|//" if loads else "javascript:", value or ""):
                found.append(f"{tag} {name}")

    parser.handle_starttag = read
    parser.feed(html)
    return found


def test_each_kind_of_breach_is_found():
    page = '<p style="" onclick=""><script></script><style></style><img src="data:,">'
    page += '<form action="//x"><a href="javascript:">'
    assert _breaches_in(page) == ["p style", "p onclick", "script", "style", "img src", "form action", "a href"]


def test_every_page_that_needs_no_login_keeps_to_the_policy(db, client):
    paths = ("/login", "/login/removed", "/login/sso", "/api/docs", "/nowhere", "/static/board/logo.svg")
    for path in (*paths, url("invitation", invite_first_owner())):
        assert not breaches(client.get(path)), path
    assert not breaches(Client(enforce_csrf_checks=True).post("/login"))


def test_with_an_https_address_the_deployment_checks_pass_and_plain_http_is_still_answered():
    script = """
import sys
from django.core.management import call_command
from django.test import Client
call_command("check", "--deploy", "--fail-level", "DEBUG")
for scheme in ("http", "https"):
    page = Client(headers={"X-Forwarded-Proto": scheme}).get("/login")
    gate = Client(headers={"X-Forwarded-Proto": scheme}).get("/api/v1/gate")
    print(page.status_code, gate.status_code, page.get("Strict-Transport-Security"))
print([bool(each["secure"] and each["httponly"]) for each in page.cookies.values()], end=" ")
print({"jwt", "fido2"} & set(sys.modules))
"""
    env = {"FLEETCONTROL_PUBLIC_URL": "https://control.example.com"}
    ended = fleetcontrol("shell", "--no-imports", "-c", script, env=env)
    assert ended.stdout.splitlines() == [
        "System check identified no issues (3 silenced).",
        "200 401 None",
        "200 401 max-age=3600",
        "[True] set()",
    ], ended.stderr
