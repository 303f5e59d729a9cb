import os

import httpx
import pytest
import requests

from fleetcontrol.cli.remote import Remote
from fleetcontrol.guard.outbound import BadSetting, bad_settings, http_client, spare_loopback
from fleetcontrol.jobs.runner import Failed
from fleetcontrol.notifications.kinds.webhook import post_to
from tests.guard.scripted_server import JOIN_TOKEN, Reply
from tests.needs import free_port

NOT_NEEDED = [
    {"NO_PROXY": "fd00::/8"},
    {"no_proxy": "[::1], *.corp;<local>,10.*,http://[,:,münchen.example"},
    {"ALL_PROXY": "socks5://127.0.0.1:1"},
    {"all_proxy": "socks://127.0.0.1:1/", "HTTPS_PROXY": "http://[bad"},
    {"HTTP_PROXY": "http://127.0.0.1:1"},
    {"SSL_CERT_FILE": "/missing.pem", "SSLKEYLOGFILE": "/missing/keys.log"},
]


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    monkeypatch.setattr(os, "environ", kept)
    return kept


@pytest.mark.parametrize("variables", NOT_NEEDED, ids=str)
def test_no_variable_breaks_a_call_that_does_not_need_it(variables, machine, feed, connect):
    machine.update(variables, FLEETCONTROL_URL=feed.url, FLEETCONTROL_TOKEN=JOIN_TOKEN)
    feed.script("epochs", Reply(201, {"stop_epoch": 1}))
    assert connect().state == "run"
    assert Remote().publish(state="stop") == {"stop_epoch": 1}
    assert post_to(f"{feed.url}/epochs", headers={"Authorization": "none"}) == 201
    spare_loopback()
    assert requests.post(f"{feed.url}/epochs", headers={"Authorization": "none"}).status_code == 201


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"ALL_PROXY": "socks://127.0.0.1:1"}, "ALL_PROXY"),
        ({"https_proxy": "http://user:hunter2@[bad"}, "https_proxy"),
        ({"HTTPS_PROXY": f"user:hunter2@127.0.0.1:{free_port()}"}, "HTTPS_PROXY"),
        ({"HTTPS_PROXY": "127.0.0.1:1", "SSL_CERT_FILE": "/missing.pem"}, "SSL_CERT_FILE"),
    ],
    ids=["socks", "malformed", "down", "certificates"],
)
def test_a_variable_that_is_needed_and_wrong_is_named(variables, named, machine):
    machine.update(variables)
    with pytest.raises(Failed, match=named) as failure:
        post_to("https://hooks.invalid/")
    assert "hunter2" not in str(failure.value)


def test_what_another_library_would_trip_over_is_named(machine):
    machine.update(ALL_PROXY="socks://127.0.0.1:1", REQUESTS_CA_BUNDLE="/missing.pem")
    assert "ALL_PROXY" in bad_settings()
    assert "REQUESTS_CA_BUNDLE" in bad_settings()


def test_a_call_to_another_machine_goes_through_the_proxy(machine, feed):
    machine.update(HTTP_PROXY=feed.url, NO_PROXY="fd00::/8,notfleet.invalid,fleet.invalid:81", ALL_PROXY="socks://x")
    feed.script("hook", Reply(202))
    assert post_to("http://fleet.invalid/hook", headers={"Authorization": "none"}) == 202
    assert feed.seen("hook")[0].headers["Host"] == "fleet.invalid"


@pytest.mark.parametrize(
    ("entry", "host"),
    [
        ("fd00::/8", "[fd00::7]"),
        ("[fd00::7]:80", "[fd00::7]"),
        ("192.0.2.0/24", "192.0.2.7"),
        ("a, .Corp.Invalid", "fleet.corp.invalid"),
        ("*.corp.invalid", "fleet.corp.invalid"),
        ("corp.invalid:80", "corp.invalid"),
        ("*", "corp.invalid"),
    ],
)
def test_a_host_in_no_proxy_needs_no_proxy(entry, host, machine, monkeypatch):
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: httpx.Response(200))
    machine["ALL_PROXY"] = "socks://127.0.0.1:1"
    with pytest.raises(BadSetting):
        http_client().get(f"http://{host}/")
    machine["NO_PROXY"] = entry
    assert http_client().get(f"http://{host}/").is_success
