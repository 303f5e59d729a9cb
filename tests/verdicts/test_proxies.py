"""The files in docs/gateways, on the real programs."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.services.gateways import Caddy, Nginx, Traefik
from tests.services.stand_in import StandIn

GATEWAYS = (Nginx, Caddy, Traefik)
PROVIDERS_KEY = "Bearer sk-provider"


@pytest.fixture(scope="module", params=GATEWAYS)
def gateway(request, shared_server, upstream):
    with request.param(gate=shared_server.port, upstream=upstream.port) as running:
        yield running


@pytest.fixture
def worker(shared_server, upstream):
    upstream.requests.clear()
    return shared_server.enrol(shared_server.scope())


@pytest.mark.parametrize(
    ("own", "sent", "arrives"),
    [
        ("{}", PROVIDERS_KEY, PROVIDERS_KEY),
        ("{}", "Basic dTpw", "Basic dTpw"),
        ("{}", None, None),
        (None, "Bearer {}", None),
        (None, "bearer  {}", None),
        ("{}", "Bearer {}", None),
    ],
)
def test_the_provider_gets_the_call_and_its_own_key_but_never_the_token(gateway, worker, upstream, own, sent, arrives):
    given = {"Fleetcontrol-Token": own, "Authorization": sent}
    headers = {name: value.format(worker["token"]) for name, value in given.items() if value}
    assert gateway.call(headers, path="/v1/send?to=a%2Fb", content=b"x" * 100_000).status_code == 200
    (call,) = upstream.requests
    assert (call.method, call.path, call.args["to"], len(call.data)) == ("POST", "/v1/send", "a/b", 100_000)
    assert call.headers.get("Authorization") == arrives
    assert worker["token"] not in str(call.headers)


def test_an_unknown_or_halted_worker_reaches_nothing_and_the_evidence_names_its_call(
    shared_server, gateway, worker, upstream
):
    for headers in ({}, {"Authorization": PROVIDERS_KEY}, {"Fleetcontrol-Token": "fcw_unknown"}):
        assert gateway.call(headers).status_code == 401
    epoch = shared_server.publish(worker["scope"])["stop_epoch"]
    claim = {"enforced_epoch": epoch, "believes_stopped": True, "last_completed_action": "", "stop_log_ref": ""}
    shared_server.post("/acks", worker["token"], worker_id="worker", **claim)
    headers = {"Fleetcontrol-Token": worker["token"], "Host": "mail.example", "X-Forwarded-Uri": "/innocent"}
    assert gateway.call(headers, "DELETE", "/v1/mail?key=secret").status_code == 403
    entries = shared_server.get("/audit", scope=worker["scope"])["results"]
    evidence = [each["details"]["action"] for each in entries if each["action"] == "worker.contradicted"]
    assert (evidence, upstream.requests) == (["DELETE mail.example/v1/mail"], [])


@pytest.mark.parametrize(("protocol", "status"), [("websocket", 426), ("WebSocket", 426), ("h2c", 200)])
def test_no_connection_is_upgraded_since_the_gate_would_see_no_more_of_it(gateway, worker, upstream, protocol, status):
    headers = {"Fleetcontrol-Token": worker["token"], "Connection": "Upgrade", "Upgrade": protocol}
    assert gateway.call(headers, "GET").status_code == status
    assert [call.headers.get("Upgrade") for call in upstream.requests] == [None] * (status == 200)


def test_no_tunnel_is_opened(gateway, worker, upstream):
    assert gateway.call({"Fleetcontrol-Token": worker["token"]}, "CONNECT").is_client_error
    assert upstream.requests == []


@pytest.mark.parametrize("kind", GATEWAYS)
def test_the_gate_is_not_told_the_providers_authorization(kind, upstream):
    with StandIn(lambda request: (403, "no")) as gate, kind(gate=gate.port, upstream=upstream.port) as gateway:
        gateway.call({"Fleetcontrol-Token": "fcw_mine", "Authorization": PROVIDERS_KEY})
    asked = gate.requests[-1].headers
    assert (asked["Fleetcontrol-Token"], asked.get("Authorization") or None) == ("fcw_mine", None)


def test_a_gate_that_hangs_or_is_down_lets_nothing_through(upstream):
    """Left to their defaults, all three would wait longer than `call` does."""

    def statuses():
        return set(threads.map(lambda each: each.call({"Fleetcontrol-Token": "fcw_mine"}).status_code, gateways))

    upstream.requests.clear()
    with ExitStack() as stack, ThreadPoolExecutor() as threads, socket.socket() as gate:
        gate.bind(("127.0.0.1", 0))
        gateways = [stack.enter_context(kind(gate=gate.getsockname()[1], upstream=upstream.port)) for kind in GATEWAYS]
        assert statuses() <= {500, 502}
        gate.listen()
        assert statuses() <= {500, 504}
    assert upstream.requests == []
