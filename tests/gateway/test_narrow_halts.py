"""A real gateway and server under halts that name some agents, or some of their requests."""

from contextlib import contextmanager

from tests.gateway.conftest import CHAT, PROMPT, halt
from tests.gateway.process import read_until
from tests.gateway.provider import whole
from tests.needs import eventually

HOSTED = PROMPT | {"tools": [{"type": "web_search"}]}
TAKES_TASKS = {"io.modelcontextprotocol/clientCapabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}}}
STATELESS = {"MCP-Protocol-Version": "2026-07-28"}


@contextmanager
def paused(agent, **only):
    epoch = agent.server.publish(agent.scope, only=only, reason="just this")["stop_epoch"]
    yield
    agent.server.publish(agent.scope, "run", only=only, seen_epoch=epoch)


def call_tool(agent, name, through=None):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "_meta": TAKES_TASKS}}
    return agent.call("/tasks", message, headers=STATELESS, through=through)


def test_a_pause_by_label_holds_one_version_and_passes_the_other(new_agent, background, gateway):
    bad = new_agent(labels={"version": "2"})
    good = bad.server.post("/tokens", kind="agent", scope=bad.scope, worker_id="good", labels={"version": "1"})
    with paused(bad, labels={"version": "2"}):
        eventually(lambda: bad.server.verdicts(bad.scope) == {"agent": "held", "good": "running"})
        waiting = background(bad.call, CHAT, PROMPT)
        eventually(lambda: gateway.metric("waiting"))
        assert bad.call(CHAT, PROMPT, headers={"Authorization": f"Bearer {good['token']}"}).is_success
        assert not waiting.done()
    assert waiting.result().is_success


def test_read_only_holds_side_effects_while_model_calls_go_on_and_stay_open(agent, provider, gateway, impatient):
    provider.slow = True
    with gateway.connect(agent.request(CHAT, PROMPT | {"stream": True})) as stream:
        read_until(stream, b"Hello")
        with paused(agent, side_effects=True):
            eventually(lambda: agent.verdict == "held")
            assert gateway.metric("open") == 1
            provider.release()
            asked = [(CHAT, PROMPT), ("/web/", None, "GET"), ("/openai/v1/responses", HOSTED), ("/web/", {})]
            answers = [agent.call(*each, through=impatient) for each in asked]
            assert [answer.status_code for answer in answers] == [200, 200, 503, 503]
            assert "just this" in answers[-1].text
            assert len(provider.asked) == 3
    eventually(lambda: agent.call("/web/", {}, through=impatient).is_success)


def test_a_pause_of_one_tool_waits_for_its_task_alone_and_loses_no_call(agent, provider, gateway, background):
    mail, search = (call_tool(agent, name).json()["result"]["taskId"] for name in ("mail", "search"))
    with paused(agent, tools=["MAIL"]):
        eventually(lambda: agent.verdict == "draining")
        update = {"jsonrpc": "2.0", "id": 2, "method": "tasks/update", "params": {"taskId": mail}}
        waiting = [background(call_tool, agent, "mail"), background(agent.call, "/tasks", update)]
        eventually(lambda: gateway.metric("waiting") == 2)
        assert agent.call("/tasks", update | {"params": {"taskId": search}}).is_success
        assert call_tool(agent, "search").is_success
        provider.work[mail] = "completed"
        eventually(lambda: agent.verdict == "held")
        assert (provider.work[search], gateway.metric("waiting")) == ("in_progress", 2)
    assert [each.result().status_code for each in waiting] == [200, 200]


def test_a_tool_that_the_operator_lists_as_read_only_goes_on(agent, mcp_server, background, gateway):
    def call(name):
        meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
        meta = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
        params = {"name": name, "arguments": {"text": "still here"}, "_meta": meta}
        headers = {"Mcp-Method": "tools/call", "Mcp-Name": name, "Accept": "application/json, text/event-stream"}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return agent.call("/tools", message, headers=headers | STATELESS)

    mcp_server.log.clear()
    mcp_server.release.set()
    with paused(agent, side_effects=True):
        eventually(lambda: agent.verdict == "held")
        waiting = background(call, "work")
        eventually(lambda: gateway.metric("waiting"))
        assert "still here" in call("echo").text
        assert mcp_server.log == ["echoed"]
    assert "done" in waiting.result().text


def test_the_tools_that_an_agent_has_listed_are_the_near_names_of_a_mistyped_one(agent, provider):
    provider.script(whole({"id": 1, "result": {"tools": [{"name": "send_email"}]}}))
    assert agent.call("/tasks", {"id": 1, "method": "tools/list"}, headers=STATELESS).is_success
    halt(agent, "pause")  # So it has been reported.
    warnings = agent.server.publish(agent.scope, only={"tools": ["send_emial"]})["warnings"]
    assert "send_email" in str(warnings)
