"""Work that a request leaves running at the provider."""

import pytest

from tests.gateway.conftest import halt
from tests.gateway.process import read_until
from tests.needs import eventually

BACKGROUND = {"model": "gpt-5", "background": True}
_CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
_TAKES_TASKS = {"io.modelcontextprotocol/clientCapabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}}}
# The path, body and headers that start it.
WORK = {
    "response": ("/openai/v1/responses", BACKGROUND, "OpenAI-Project: p\r\n"),
    "streamed response": ("/openai/v1/responses", BACKGROUND | {"stream": True}, ""),
    "OpenAI batch": ("/openai/v1/batches", {}, ""),
    "Anthropic batch": ("/anthropic/v1/messages/batches", {}, "anthropic-version: 2023-06-01\r\n"),
    "Gemini batch": ("/gemini/v1beta/models/gemini-2.5-flash:batchGenerateContent", {}, ""),
    "interaction": ("/gemini/v1beta/interactions", BACKGROUND, ""),
    "task of 2025": ("/tasks", _CALL | {"params": {"task": {}}}, "Mcp-Session-Id: s\r\n"),
    "task of 2026": ("/tasks", _CALL | {"params": {"_meta": _TAKES_TASKS}}, "MCP-Protocol-Version: 2026-07-28\r\n"),
}


def start(agent, kind):
    path, body, headers = WORK[kind]
    return agent.gateway.connect(agent.request(path, body, headers=headers))


def start_all(agent, provider):
    """Each on a connection of its own, while the provider is slow."""
    provider.slow, earlier = True, set(provider.work)
    connections = [start(agent, kind) for kind in WORK]
    eventually(lambda: len(provider.asked) == len(WORK))
    return connections, lambda: {provider.work[number] for number in set(provider.work) - earlier}


def test_a_pause_lets_it_run_and_a_stop_cancels_it(agent, provider, gateway):
    connections, statuses = start_all(agent, provider)
    for kind, connection in zip(WORK, connections, strict=True):
        if kind == "streamed response":  # Its client may come back for the rest.
            read_until(connection, b"work_")
            connection.close()
    eventually(lambda: any(asked.hung_up for asked in provider.asked))
    provider.release()
    for connection in connections:
        with connection:
            assert connection.fileno() < 0 or read_until(connection, b"work_")
    agent.publish("pause")
    eventually(lambda: agent.verdict == "draining")
    assert (gateway.metric("at_provider"), statuses()) == (len(WORK), {"in_progress"})
    halt(agent, "stop")
    assert statuses() == {"cancelled"}
    cancels = [asked.headers for asked in provider.asked if "cancel" in asked.path or b"tasks/cancel" in asked.body]
    for name in ("openai-project", "anthropic-version", "mcp-session-id", "mcp-protocol-version"):
        assert any(name in headers for headers in cancels)


@pytest.mark.parametrize("event", ["stop", "hang-up"])
def test_it_is_cancelled_when_that_comes_while_it_is_being_made(event, agent, provider, gateway):
    connections, statuses = start_all(agent, provider)
    if event == "stop":
        agent.publish("stop")
        for connection in connections:
            read_until(connection, b"the budget is gone")
        assert agent.verdict in {"waiting", "draining"}
    clients = gateway.metric("connections")
    for connection in connections:
        connection.close()
    eventually(lambda: event == "stop" or gateway.metric("connections") <= clients - len(WORK))
    provider.release()
    # The stream had told its client the id, so that work is not abandoned.
    going_on = event == "hang-up"
    eventually(lambda: gateway.metric("open") == going_on)
    assert statuses() == ({"cancelled", "in_progress"} if going_on else {"cancelled"})
    halt(agent, "stop")


def test_it_is_followed_to_its_end_and_counted_once(agent, provider, gateway):
    tokens = gateway.metric("input_tokens")
    number = agent.call("/openai/v1/responses", BACKGROUND).json()["id"]
    assert agent.call(f"/openai/v1/responses/{number}", method="DELETE").status_code == 409
    provider.work[number] = "completed"
    assert agent.call(f"/openai/v1/responses/{number}", method="GET").json()["usage"]
    eventually(lambda: not gateway.metric("at_provider"))
    assert gateway.metric("input_tokens") - tokens == 1000
    assert agent.call(f"/openai/v1/responses/{number}", method="DELETE").is_success


def test_work_that_the_provider_refused_or_never_got_is_not_counted(caller, provider, gateway):
    provider.script(b"HTTP/1.1 400 No\r\nContent-Length: 0\r\n\r\n")
    assert [caller.call(f"/{route}/v1/batches", {}).status_code for route in ("openai", "down")] == [400, 502]
    assert gateway.metric("open") == 0


def test_no_work_is_started_that_the_state_folder_could_not_remember(caller, provider, gateway):
    (in_the_way := gateway.folder / "state/gateway.json.new").mkdir()
    try:
        refused = caller.call("/openai/v1/batches", {})
    finally:
        in_the_way.rmdir()
    assert (refused.status_code, provider.asked, gateway.metric("open")) == (503, [], 0)
