"""A gateway's life: its settings, its link to the server, and its end."""

import json
import os
import signal
import ssl
import subprocess

import pytest

from fleetcontrol.gateway.settings import read_settings
from tests.gateway.conftest import CHAT, PROMPT, halt
from tests.gateway.process import KEYS, Agent, Gateway, answer_on, read_until, routes_to
from tests.gateway.provider import CLOSE, WAIT, Provider, whole
from tests.gateway.tunnel import Tunnel
from tests.guard.integrations.relay import Relay
from tests.installation import fleetcontrol
from tests.needs import eventually, program

SETTINGS = {"URL": "http://127.0.0.1:1", "TOKEN": "fcg_x", "ROUTE_AI": "openai+http://127.0.0.1:1"}


@pytest.fixture
def configure(monkeypatch):
    def read(**changes):
        monkeypatch.setattr(os, "environ", {f"FLEETCONTROL_{name}": it for name, it in (SETTINGS | changes).items()})
        return read_settings()

    return read


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("URL", "", "Set FLEETCONTROL_URL"),
        ("TOKEN", "fcj_secret", "of kind gateway"),
        ("ROUTE_AI", "", "needs a route"),
        ("ROUTE_AI", "https://api.example", "KIND is one of openai"),
        ("ROUTE_AI", "openai+api.example", "must look like"),
        ("ROUTE_AI", "openai+https://me:secret@api.example", "no login"),
        ("ROUTE_METRICS", "http+http://127.0.0.1:1", "not healthz or metrics"),
        ("KEY_IA", "secret", "FLEETCONTROL_ROUTE_IA is not"),
        ("KEY_AI", "secret\r\nX: y", "no key has"),
        ("KEY_AI", "fca_secret", "an agent key"),
        ("HOLD_SECONDS", "nan", "number of seconds"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_quoted(name, value, cause, configure):
    with pytest.raises(ValueError, match=cause) as failure:
        configure(**{name: value})
    assert "secret" not in str(failure.value)


def test_settings_work_as_they_are_pasted(configure):
    typed = {"ROUTE_AI": '" OpenAI + https://API.example/v1/ "', "KEY_AI": "'Bearer sk-1' ", "HEADER_AI": "api-key"}
    settings = configure(**typed, ROUTE_WIKI="http+http://wiki.example", KEY_WIKI="Basic dXNlcjpwYXNz")
    assert settings.routes["ai"].headers == b"Host: api.example\r\nAccept-Encoding: identity\r\napi-key: sk-1\r\n"
    assert settings.routes["wiki"].headers.endswith(b"Authorization: Basic dXNlcjpwYXNz\r\n")
    assert settings.routes["wiki"].masked(b"<dXNlcjpwYXNz>") == b"<************>"


def test_a_gateway_does_not_start_on_another_gateways_state_folder(gateway):
    ended = fleetcontrol("gateway", env=gateway.env | {"FLEETCONTROL_STATE_DIR": str(gateway.folder / "state")})
    assert (ended.returncode, "Each gateway needs one of its own" in ended.stderr) == (1, True)


def test_out_of_contact_it_passes_nothing_and_loses_no_request(control, provider, background):
    scope, link = control.scope(lease_seconds=2), Relay(control.port)
    link.cut()
    with Gateway(control, scope, routes_to(provider), url=link.url, waits_for_server=False) as gateway:
        agent = Agent(control, f"{scope}/a", gateway)
        for passed in range(2):  # Before it has ever read the feed, and then after its lease.
            eventually(lambda: gateway.http.get("/healthz").json() == {"status": "out_of_contact"})
            waiting = background(agent.call, CHAT, PROMPT)
            eventually(lambda: gateway.metric("waiting"))
            assert len(provider.asked) == passed
            link.mend()
            assert waiting.result().is_success
            link.cut()
        link.mend()
    link.close()


def test_a_crash_and_then_time_alone_make_no_agent_held_whose_work_may_go_on(control, own_scope, provider):
    with Gateway(control, own_scope, routes_to(provider)) as gateway:
        caller, unlucky = (Agent(control, f"{own_scope}/{name}", gateway) for name in "ab")
        provider.script(CLOSE)
        assert unlucky.call("/openai/v1/batches", {}).status_code == 502
        provider.script(WAIT)
        with gateway.connect(
            caller.request("/tasks", {"id": 7, "method": "tools/call"}, headers="Mcp-Session-Id: s\r\n")
        ):
            eventually(lambda: len(provider.asked) == 2)
            gateway.kill()
        stored = json.loads((file := gateway.folder / "state/gateway.json").read_text())
        file.write_text(json.dumps(stored | {"work": [each | {"since": 0} for each in stored["work"]]}))  # Ages pass.
        caller.publish("pause"), unlucky.publish("pause")

        gateway.start()
        eventually(lambda: caller.verdict == "held")
        assert provider.asked[-1].json["params"]["requestId"] == 7
        assert unlucky.verdict == "draining"
        unlucky.resume()
        eventually(lambda: not gateway.metric("open"))


def test_work_that_may_have_started_or_has_vanished_still_counts(control, own_scope, provider):
    with Gateway(control, own_scope, routes_to(provider)) as gateway:
        failed, vanished = (Agent(control, f"{own_scope}/{name}", gateway) for name in "ab")
        provider.script(whole({}, 502))
        assert failed.call("/openai/v1/batches", {}).status_code == 502
        provider.script(whole({"id": "unknown_to_it", "status": "in_progress"}))
        for _ in range(3):
            provider.script(whole({}, 404))
        assert vanished.call("/openai/v1/batches", {}).is_success
        eventually(lambda: "no longer shows it" in gateway.log)
        control.publish(own_scope, "stop")
        eventually(lambda: (failed.verdict, vanished.verdict) == ("draining", "draining"))

        gateway.kill()
        (file := gateway.folder / "state/gateway.json").unlink()
        file.mkdir()
        ended = fleetcontrol("gateway", env=gateway.env | {"FLEETCONTROL_STATE_DIR": str(file.parent)})
        assert (ended.returncode, "cannot be read" in ended.stderr) == (1, True)


def test_a_gateway_tells_a_server_that_has_gone_back_in_time(control, own_scope, provider):
    with Gateway(control, own_scope, routes_to(provider)) as gateway:
        agent = Agent(control, f"{own_scope}/a", gateway)
        halt(agent, "pause")
        file, number = gateway.folder / "state/gateway.json", str(agent.made["worker"])
        eventually(lambda: "pause" in file.read_text())
        gateway.kill()
        # As if it had heard a later stop, which the database then lost.
        file.write_text(json.dumps(json.loads(file.read_text()) | {"views": {number: ["stop", 10**6, 10**6]}}))
        gateway.start()
        [ahead] = eventually(lambda: control.get("/counter")["ahead"])
        assert ahead["epoch"] == 10**6
    control.post(f"/workers/{ahead['id']}/retire", reason="the test is over")


def test_after_a_crash_it_takes_up_its_row_and_its_work_and_drains_on_sigterm(control, own_scope, provider):
    with Gateway(control, own_scope, routes_to(provider), drain_seconds=30) as gateway:
        agent, unlucky, third = (Agent(control, f"{own_scope}/{name}", gateway) for name in "abc")
        batch = agent.call("/openai/v1/batches", {}).json()["id"]
        eventually(lambda: batch in (gateway.folder / "state/gateway.json").read_text())
        provider.script(CLOSE)
        assert unlucky.call("/openai/v1/batches", {}).status_code == 502
        gateway.kill()
        for each in (agent, unlucky):
            each.publish("stop")
        assert agent.verdict == "waiting"

        gateway.start()
        eventually(lambda: agent.verdict == "held")
        assert (provider.work[batch], unlucky.verdict) == ("cancelled", "draining")
        assert "the provider never said what it had started" in gateway.log

        provider.slow = True
        with gateway.connect(third.request(CHAT, PROMPT | {"stream": True})) as stream:
            read_until(stream, b"Hello")
            third.publish("pause")
            eventually(lambda: third.verdict == "draining")
            with gateway.connect(third.request(CHAT, PROMPT)) as waiting:
                eventually(lambda: gateway.metric("waiting"))
                gateway.process.send_signal(signal.SIGTERM)
                assert answer_on(waiting)[0] == 503
            provider.release()
            read_until(stream, b"[DONE]")
        assert (gateway.process.wait(30), third.verdict, unlucky.verdict) == (0, "held", "draining")
        assert "Staying on the roster" in gateway.log
        assert len(control.reconciliation(own_scope)["results"]) == 4, "three agents, and one gateway"

        (gateway.folder / "state/gateway.json").write_text("{")
        ended = fleetcontrol("gateway", env=gateway.env | {"FLEETCONTROL_STATE_DIR": str(gateway.folder / "state")})
        assert (ended.returncode, "is damaged" in ended.stderr) == (1, True)


def test_it_reaches_providers_over_tls_and_through_proxies_and_signs_off(control, own_scope, provider, tmp_path):
    certificate, names = tmp_path / "provider.pem", "subjectAltName=IP:127.0.0.1,DNS:provider.invalid"
    request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=test"]
    files = ["-addext", names, "-out", certificate, "-keyout", tmp_path / "key.pem"]
    subprocess.run([program("openssl"), *request, *files], capture_output=True, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, tmp_path / "key.pem")
    with Provider(tls) as secure, Tunnel(secure.port) as tunnel:
        routes = {
            "anthropic": f"anthropic+https://127.0.0.1:{secure.port}",
            "openai": "openai+https://provider.invalid",
            "gemini": "gemini+https://impostor.invalid",
            "web": "http+http://site.invalid",
        }
        env = {"SSL_CERT_FILE": str(certificate), "HTTPS_PROXY": f"me:pw@127.0.0.1:{tunnel.port}"}
        with Gateway(control, own_scope, routes, env=env | {"HTTP_PROXY": provider.url}) as gateway:
            agent = Agent(control, f"{own_scope}/a", gateway)
            paths = ["/anthropic/v1/messages", CHAT, CHAT, "/web/page", "/gemini/v1/interactions"]
            *answers, refused = (agent.call(path, PROMPT) for path in paths)
            assert [answer.status_code for answer in answers] == [200] * 4
            assert (refused.status_code, "certificate was refused" in refused.text) == (502, True)
            assert (len(secure.asked), provider.asked[0].path) == (3, "http://site.invalid/page")
            assert [head.split()[1] for head in tunnel.heads] == ["provider.invalid:443", "impostor.invalid:443"]
            assert ("Basic bWU6cHc=" in tunnel.heads[0], KEYS["openai"] in tunnel.heads[0]) == (True, False)

            secure.slow = True
            with gateway.connect(agent.request(CHAT, PROMPT | {"stream": True})) as stream:
                read_until(stream, b"Hello")
                gateway.process.send_signal(signal.SIGTERM)
                read_until(stream, b"shutting down")
            eventually(lambda: secure.asked[-1].hung_up)
            assert gateway.process.wait(30) == 0
            assert list(control.verdicts(own_scope)) == ["agent"]


def test_a_fence_refuses_an_agent_as_a_stop_does(agent, control, provider, gateway):
    halt(agent, "pause")
    with gateway.connect(agent.request(CHAT, PROMPT)) as waiting:
        eventually(lambda: gateway.metric("waiting"))
        fenced = control.call("POST", f"/workers/{agent.made['worker']}/fence", json={"reason": "a test"})
        assert fenced.is_success, fenced.text
        status, body = answer_on(waiting)
    assert (status, "fleetcontrol_fenced" in body, provider.asked) == (400, True, [])
