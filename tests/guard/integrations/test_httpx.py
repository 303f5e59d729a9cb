import asyncio
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import anthropic
import httpx
import httpx2
import pytest

from fleetcontrol.guard import Paused, Stopped
from fleetcontrol.guard.integrations.httpx import AsyncGuardedTransport, GuardedTransport
from fleetcontrol.guard.testing import FakeGuard
from tests.guard.integrations.waiting import until
from tests.guard.programs import ROOT
from tests.guard.scripted_server import JOIN_TOKEN
from tests.needs import eventually, free_port
from tests.services.stand_in import StandIn


class Site(BaseHTTPRequestHandler):
    """Echoes the body, or redirects to whatever follows `?to=`."""

    def do_GET(self):
        self.server.tokens.append(self.headers["Fleetcontrol-Token"])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        target = unquote(self.path.partition("?to=")[2])
        self.send_response(307 if target else 200)
        self.send_header("Location", target)
        self.send_header("Content-Length", len(body) + (self.path == "/cut"))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def sites():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
    for server in servers:
        server.tokens, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(params=["sync", "async"])
def post(request):
    """Calls `meanwhile` between the response's head and its body."""

    def in_a_thread(guard, url, meanwhile=lambda: None, **options):
        transport = GuardedTransport(guard, transport=httpx.HTTPTransport(verify=False), **options)
        client = httpx.Client(transport=transport, follow_redirects=True)
        with client, client.stream("POST", url, content="body") as response:
            meanwhile()
            return response.read()

    async def in_a_task(guard, url, meanwhile=lambda: None, **options):
        transport = AsyncGuardedTransport(guard, transport=httpx.AsyncHTTPTransport(verify=False), **options)
        client = httpx.AsyncClient(transport=transport, follow_redirects=True)
        async with client, client.stream("POST", url, content="body") as response:
            meanwhile()
            return await response.aread()

    return in_a_thread if request.param == "sync" else lambda *args, **options: asyncio.run(in_a_task(*args, **options))


def test_a_request_is_in_flight_until_its_response_is_closed_and_the_next_is_refused(post, sites):
    guard, (site, _) = FakeGuard(), sites

    def pause():
        guard.pause()
        assert not guard.believes_stopped

    assert post(guard, f"{site.url}/secret?key=1", pause, kind="spend") == b"body"
    assert guard.believes_stopped
    assert guard.actions == [("spend", f"POST 127.0.0.1:{site.server_port}")]
    with pytest.raises(Paused):
        post(guard, site.url)
    assert len(site.tokens) == 1


def test_a_request_that_fails_is_no_longer_in_flight(post, sites):
    guard = FakeGuard()
    for url in (f"http://127.0.0.1:{free_port()}", f"{sites[0].url}/cut"):
        with pytest.raises(httpx.TransportError):
            post(guard, url)
    guard.pause()
    assert guard.believes_stopped


def test_a_response_from_a_mock_is_no_longer_in_flight():
    guard = FakeGuard()
    transport = GuardedTransport(guard, transport=httpx.MockTransport(lambda _: httpx.Response(200, text="hello")))
    assert httpx.Client(transport=transport).get("http://127.0.0.1").text == "hello"
    guard.pause()
    assert guard.believes_stopped


@pytest.mark.parametrize("library", [httpx, httpx2], ids=lambda library: library.__name__)
@pytest.mark.parametrize("route", ["proxy", "variable", "mount"])
def test_a_request_goes_by_the_clients_proxy_or_mount_and_is_refused_in_a_stop(sites, monkeypatch, library, route):
    guard, (site, proxy) = FakeGuard(), sites
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", proxy.url if route == "variable" else "")
    mounts = {"http://": library.HTTPTransport(proxy=proxy.url, verify=False)}
    options = {"proxy": {"proxy": proxy.url}, "variable": {}, "mount": {"mounts": mounts}}[route]
    with library.Client(transport=GuardedTransport(guard), verify=False, **options) as client:
        assert client.post(site.url, content="body").text == "body"
        guard.stop()
        with pytest.raises(Stopped):
            client.post(site.url)
    assert (len(site.tokens), len(proxy.tokens), guard.believes_stopped) == (0, 1, True)


@pytest.mark.parametrize("ending", ["dropped", "dropped halfway", "client closed"])
def test_a_response_that_nobody_will_read_is_no_longer_in_flight(sites, ending):
    guard = FakeGuard()
    client = httpx.Client(transport=GuardedTransport(guard), verify=False, limits=httpx.Limits(max_connections=1))
    response = client.send(client.build_request("POST", sites[0].url, content="body"), stream=True)
    guard.pause()
    assert not guard.believes_stopped
    if ending == "dropped halfway":
        next(response.iter_raw(1))
    if ending == "client closed":
        client.close()
    else:
        del response
    eventually(lambda: guard.believes_stopped)
    guard.resume()
    assert client.is_closed or client.get(sites[0].url).is_success  # Its one connection was given back.


@pytest.mark.anyio
async def test_an_async_response_that_is_dropped_is_no_longer_in_flight(sites, guard):
    async with httpx.AsyncClient(transport=AsyncGuardedTransport(guard), verify=False) as client:
        await client.send(client.build_request("POST", sites[0].url, content="body"), stream=True)
        guard.pause()
        await until(lambda: guard.believes_stopped)


@pytest.mark.anyio
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_anthropics_sdk_calls_its_model_until_a_stop(guard, asynchronous):
    message = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "hello"}]}
    with StandIn(lambda request: (200, message)) as provider:
        if asynchronous:
            sdk, http = anthropic.AsyncAnthropic, anthropic.DefaultAsyncHttpxClient
        else:
            sdk, http = anthropic.Anthropic, anthropic.DefaultHttpxClient
        transport = (AsyncGuardedTransport if asynchronous else GuardedTransport)(guard, kind="spend")
        client = sdk(base_url=provider.url, api_key="dummy", max_retries=0, http_client=http(transport=transport))

        async def ask():
            answer = client.messages.create(model="any", max_tokens=1, messages=[{"role": "user", "content": "hi"}])
            return await answer if asynchronous else answer

        assert (await ask()).content[0].text == "hello"
        guard.stop()
        with pytest.raises(anthropic.APIConnectionError) as refused:
            await ask()
    assert isinstance(refused.value.__cause__, Stopped)
    assert (len(provider.requests), guard.actions) == (1, [("spend", f"POST {provider.host}")])
    assert guard.believes_stopped


def test_the_token_goes_to_the_gateway_alone_and_follows_no_redirect(post, sites, connect, feed):
    guard, (gateway, other) = connect(), sites

    def tokens(url):
        gateway.tokens, other.tokens = [], []
        assert post(guard, url, gateway=f" {gateway.url.upper()}/out/ ") == b"body"
        return gateway.tokens, other.tokens

    token = feed.rows[0].token
    assert tokens(f"{gateway.url}/out") == tokens(f"{gateway.url}/out/mail") == ([token], [])
    assert tokens(f"{gateway.url}/outside") == tokens(f"{gateway.url}/out/../in") == ([None], [])
    assert tokens(f"{other.url}/out") == ([], [None])
    assert tokens(f"{gateway.url}/out?to={other.url}/out") == ([token], [None])
    assert tokens(f"{other.url}?to={gateway.url}/out") == ([None], [None])
    assert tokens(f"{gateway.url}/out?to=/out/again") == ([token, None], [])


def test_a_request_sent_twice_carries_the_token_twice_and_keeps_no_copy(sites, connect, feed):
    client = httpx.Client(transport=GuardedTransport(connect(), gateway=sites[0].url))
    request = client.build_request("GET", sites[0].url)
    responses = [client.send(request) for _ in range(2)]
    assert sites[0].tokens == [feed.rows[0].token] * 2
    assert "Fleetcontrol-Token" not in responses[0].request.headers


@pytest.mark.parametrize("gateway", ["", "gateway.example.com", "ftp://host", "https://me:secret@host"])
def test_a_gateway_that_is_no_address_is_refused(gateway):
    with pytest.raises(ValueError, match="gateway= must look like"):
        GuardedTransport(FakeGuard(), gateway=gateway)


def test_the_example_reaches_its_gateway_with_the_token(sites, feed):
    env = os.environ | {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
    command = [sys.executable, ROOT / "docs/examples/httpx_client.py", sites[0].url]
    assert subprocess.check_output(command, env=env) == b"200\n"
    assert sites[0].tokens == [feed.rows[0].token]


@pytest.mark.parametrize("only", [{"side_effects": True}, {"tools": ["mail"]}, {"kinds": ["delete"]}], ids=str)
def test_a_narrow_pause_holds_a_request_unless_it_is_known_to_be_something_else(guard, only):
    def status(**known):
        answering = httpx.MockTransport(lambda request: httpx.Response(200))
        with httpx.Client(transport=GuardedTransport(guard, transport=answering, **known)) as client:
            return client.get("http://127.0.0.1/").status_code

    guard.pause(**only)
    with pytest.raises(Paused):
        status()
    assert status(kind="spend", tool="", effect=False) == 200
    with guard.action("write", tool="search", effect=False):
        assert status() == 200
