"""Which action each request is, and what an agent's entry in the feed says of them."""

import json

import httpx
import pytest

from fleetcontrol.gateway import actions
from fleetcontrol.gateway.apis import find_target
from fleetcontrol.gateway.settings import Route, read_settings
from tests.gateway.test_agents import Feed

PLAIN, HOSTED = actions.MODEL_CALL, actions.MODEL_CALL_WITH_TOOLS
GEMINI = "gemini POST /v1beta/models/m:generateContent"
SEND = {"stop_epoch": 5, "reason": "too much mail", "only": {"kinds": ["send"]}}


def tool_call(name, **more):
    return {"id": 1, "method": "tools/call", "params": {"name": name}} | more


@pytest.mark.parametrize(
    ("asked", "body", "action"),
    [
        ("openai POST /v1/chat/completions", {"tools": None}, PLAIN),
        ("openai POST /v1/chat/completions", {"tools": [{"type": "function", "function": {}}]}, PLAIN),
        ("openai POST /v1/chat/completions", {"web_search_options": {}}, HOSTED),
        ("openai POST /v1/completions", {"prompt": "{"}, PLAIN),
        ("openai POST /v1/responses", {"tools": [{"type": "function"}, {"type": "mcp"}]}, HOSTED),
        ("openai POST /v1/responses", {"tools": [{"type": "not yet invented"}]}, HOSTED),
        ("openai POST /v1/responses", {"tools": "all"}, HOSTED),
        ("openai POST /v1/responses", {"prompt": {"id": "pmpt_1"}}, HOSTED),
        ("openai POST /v1/embeddings", {}, PLAIN),
        ("openai POST /v1/batches", {}, HOSTED),
        ("openai POST /v1/batches/b/cancel", {}, actions.LOOKING),
        ("openai POST /v1/files", {}, actions.STORING),
        ("openai DELETE /v1/files/f", {}, actions.DELETING),
        ("openai GET /v1/models", {}, actions.LOOKING),
        ("openai POST /v1/fine_tuning/jobs", {}, actions.UNKNOWN),
        ("anthropic POST /v1/messages", {"tools": [{"input_schema": {}}, {"type": "bash_20250124"}]}, PLAIN),
        ("anthropic POST /v1/messages", {"tools": [{"type": "code_execution_20250825"}]}, HOSTED),
        ("anthropic POST /v1/messages", {"mcp_servers": [{}]}, HOSTED),
        (GEMINI, {"tools": [{"functionDeclarations": []}]}, PLAIN),
        (GEMINI, {"tools": {"functionDeclarations": [], "codeExecution": {}}}, HOSTED),
        (GEMINI, {"cachedContent": "cachedContents/c"}, HOSTED),
        ("gemini POST /v1beta/interactions", {"agent": "deep-research"}, HOSTED),
        ("mcp POST /", tool_call("Mail"), ("write", "Mail", True)),
        ("mcp POST /", tool_call("Search"), ("write", "Search", False)),
        ("mcp POST /", tool_call("Mail", id=None), ("write", "Mail", True)),
        ("mcp POST /", tool_call(["search"]), ("write", actions.ANY_TOOL, True)),
        ("mcp POST /", {"id": 1, "method": "tools/list"}, actions.LOOKING),
        ("mcp POST /", {"id": 1, "method": "vendor/act"}, actions.UNKNOWN),
        ("mcp PUT /", {}, actions.UNKNOWN),
        ("http HEAD /page", {}, actions.LOOKING),
        ("http DELETE /page", {}, actions.SENDING),
    ],
)
def test_a_request_is_the_action_that_it_shows_and_what_cannot_be_told_is_the_worst(asked, body, action):
    kind, method, path = asked.split()
    route = Route("r", kind, httpx.URL("http://127.0.0.1"), "", "x", ("/fine_tuning/*",), frozenset({"search"}))
    call = (target := find_target(route, method.encode(), path.encode())).api(target)
    call.read_request(json.dumps(body).encode(), b"")
    assert call.action == action


def test_only_an_mcp_route_has_read_only_tools(monkeypatch):
    settings = {"URL": "http://127.0.0.1", "TOKEN": "fcg_1", "ROUTE_A": "http+http://127.0.0.1", "READ_ONLY_A": "x"}
    for name, value in settings.items():
        monkeypatch.setenv(f"FLEETCONTROL_{name}", value)
    with pytest.raises(ValueError, match="READ_ONLY_A lists an MCP server's tools"):
        read_settings()


@pytest.mark.parametrize("records", [None, [SEND | {"only": {"models": ["x"]}}], [SEND | {"stop_epoch": "5"}], [1]])
def test_a_pause_that_cannot_be_read_holds_every_request(records):
    assert Feed().says("run", 5, records=records).outcome() == "waits"


@pytest.mark.parametrize("doubtful", [{"epoch": 9, "live": False}, {"epoch": 4}, {"epoch": 5}])
def test_a_doubtful_answer_lifts_no_narrow_pause(doubtful):
    feed = Feed().says("run", 5, records=[SEND]).says("run", **doubtful)
    assert "too much mail" in str(feed.agents.with_id(1).delay(actions.SENDING))
    assert not feed.says("run", 10).agents.with_id(1).view.halted
