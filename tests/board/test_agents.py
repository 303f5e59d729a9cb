"""What people are shown and told of agents and gateways."""

import re
from html import unescape

import pytest

from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.models import Drill, Worker
from fleetcontrol.scopes.tokens import find_token
from fleetcontrol.workers.feed import note_contact
from tests.board.reading import errors_beside, secret_on, url, words
from tests.operations.test_metrics import values


def snippets(response):
    return [unescape(each).splitlines() for each in re.findall(r'<pre id="snippet-\d"[^>]*>([^<]+)', response.text)]


def test_adding_an_agent_leads_to_two_lines_for_each_client_and_then_shows_its_first_request(fleet, board):
    gateway, client = fleet.gateway(), board()
    fleet.report(gateway)
    body = {"worker_id": "bot", "scope": "fleet/a", "address": " HTTPS://Gate.example/ ", "routes": "OpenAI, claude"}
    page = client.post(url("add-agent"), body)
    key = secret_on(page)
    openai, anthropic, claude_code, codex = snippets(page)
    assert openai == ["export OPENAI_BASE_URL=https://gate.example/openai/v1", f"export OPENAI_API_KEY={key}"]
    assert anthropic == ["export ANTHROPIC_BASE_URL=https://gate.example/claude", f"export ANTHROPIC_API_KEY={key}"]
    assert claude_code == [anthropic[0], f"export ANTHROPIC_AUTH_TOKEN={key}"]
    assert (key in codex[0], 'base_url="https://gate.example/openai/v1"' in codex[1]) == (True, True)
    assert find_token(key).routes == ["claude", "openai"]
    assert "Waiting for its first request" in words(page)
    fleet.report(gateway, requests=1)
    again = client.get(url("token", find_token(key).pk))
    assert ("Its requests arrive" in words(again), key in again.text) == (True, False)


def test_an_agent_with_no_gateway_is_led_to_one_and_a_bad_address_makes_no_key(fleet, board):
    body = {"worker_id": "bot", "scope": "fleet", "address": "gate.example"}
    assert "https://host" in errors_beside(board().post(url("add-agent"), body), "address")
    assert not Worker.objects.exists()
    assert "No gateway serves this scope yet" in words(board().post(url("add-agent"), body | {"address": "http://g"}))
    page = board().post(url("add-token"), {"kind": "gateway", "scope": "fleet"})
    assert f"FLEETCONTROL_TOKEN={secret_on(page)}" in page.text


def test_a_silent_gateway_is_named_everywhere_and_held_always_says_what_it_leaves_out(
    fleet, board, api, clock, receiver
):
    agent, answers, silent = fleet.agent(scope="fleet/a"), fleet.gateway("answers"), fleet.gateway("<b>silent")
    reader = fleet.person("auditor", "fleet/a")
    fleet.channel(receiver.url())
    epoch = fleet.pause("fleet/a").stop_epoch
    fleet.report(answers)
    clock.shift(301), fleet.sweep()

    def everywhere():
        listed = api("GET", "/reconciliation?scope=fleet/a", fleet.secret_of(reader)).json()
        return listed, board(reader).get(url("scope", "fleet/a")), receiver.taken("hook")[-1]["text"]

    listed, page, message = everywhere()
    assert listed["silent_gateways"] == [{"id": silent.pk, "worker_id": "<b>silent"}]
    assert "until this gateway answers: <b>silent." in words(page)
    assert ("<b>silent" in page.text, url("worker", silent.pk) in page.text) == (False, False)
    assert re.search(r"until these gateways answer: \S*silent\.", message)
    assert f"has not enforced epoch {epoch}" in words(board().get(url("worker", agent.pk)))

    fleet.report(silent), fleet.sweep()
    listed, page, message = everywhere()
    assert (listed["silent_gateways"], listed["unaccounted"], listed["counts"]["held"]) == ([], 0, 1)
    assert "No request has ever come through a gateway from 1 of those held." in listed["held_does_not_cover"]
    assert "nothing that could be fenced" not in words(page)
    fleet.resume("fleet/a")
    report = words(board().get(url("epoch", epoch)))
    for text in (words(page), message, report):
        assert "held at the gateway" in text
        assert listed["held_does_not_cover"] in text
        assert "say they stopped" not in text


def test_an_agent_that_no_gateway_serves_says_so(fleet, board, api):
    fleet.agent(), fleet.pause()
    assert "No gateway serves 1 agent" in words(board().get(url("scope", "fleet")))
    assert api("GET", "/reconciliation?scope=fleet", fleet.secret_of(fleet.owner)).json()["agents_with_no_gateway"] == 1


@pytest.mark.parametrize(
    ("used", "cost"),
    [
        ({"usd_micros": 1_234_000}, "$1.23"),
        ({"usd_micros": 12}, "under $0.01"),
        ({"unpriced": 2}, "2 unpriced calls"),
        ({"usd_micros": 500_000, "unpriced": 1}, "$0.50, and 1 unpriced call"),
    ],
)
def test_use_is_on_the_board_and_in_the_metrics_and_what_is_unpriced_never_reads_as_free(fleet, board, api, used, cost):
    agent = fleet.agent("bot")
    fleet.report(fleet.gateway(), requests=3, input_tokens=1000, output_tokens=200, **used)
    assert f"3 1,200 {cost}" in words(board().get(url("agents")))
    assert f"3 requests; 1,200 tokens; {cost}" in words(board().get(url("scope", "fleet")))
    assert f"Estimated cost{cost}" in words(board().get(url("worker", agent.pk)))
    metrics = values(api("GET", "/metrics", fleet.secret_of(fleet.owner)))
    figures = [metrics[f"agent_{name}_total bot {agent.pk} fleet"] for name in ("requests", "usd", "unpriced")]
    assert figures == [3, used.get("usd_micros", 0) / 1e6, used.get("unpriced", 0)]


def test_readiness_asks_of_an_agent_only_that_it_calls_through_a_gateway_in_contact(fleet, clock):
    def found():
        checks = {each["name"]: each for each in check_readiness(actor=fleet.owner, scope="fleet/a").checks}
        assert {checks[name]["result"] for name in ("contact", "boundaries", "credentials", "backends")} == {"passed"}
        return checks["agents"]["result"], checks["agents"]["detail"]

    fleet.agent("bot", "fleet/a")
    assert found() == ("failed", "No gateway serves: bot.\nNo request has come through a gateway from: bot.")
    fleet.report(gateway := fleet.gateway("east"), requests=1)
    assert found() == ("passed", "Agents: 1, through east.")
    clock.shift(61)
    assert found() == ("failed", "Gateways not heard from within a lease: east.")
    note_contact([gateway.pk], fleet.pause("fleet/b").effective_at)
    assert found()[0] == "passed"


def test_an_agent_answers_a_roll_call_only_when_all_its_gateways_have(fleet, clock):
    fleet.agent(scope="fleet/a")
    first, second = fleet.gateway(), fleet.gateway()
    drill = start_drill(actor=fleet.owner, scope="fleet/a", kind="roll_call")
    fleet.report(first), attend_drills()
    assert Drill.objects.get(pk=drill.pk).passed is None
    fleet.report(second), attend_drills()
    assert Drill.objects.get(pk=drill.pk).passed is True
