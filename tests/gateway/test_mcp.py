"""The MCP SDK's own client and server on either side of the gateway, in both revisions."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.mcp import ClientGuard
from tests.gateway.conftest import halt
from tests.gateway.process import read_until
from tests.gateway.provider import STREAM, WAIT, chunk, event, whole
from tests.needs import eventually

both_revisions = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])


@pytest.fixture
def tools(mcp_server):
    mcp_server.log.clear()
    mcp_server.release.clear()
    return mcp_server


@asynccontextmanager
async def connected(agent, mode, through=None, **options):
    async with httpx2.AsyncClient(headers=agent.headers, timeout=30, trust_env=False, verify=False) as http:
        url = f"{(through or agent.gateway).url}/tools"
        async with Client(
            streamable_http_client(url, http_client=http, terminate_on_close=False), mode=mode, **options
        ) as client:
            yield client


def until(condition):
    return asyncio.to_thread(eventually, condition)


@both_revisions
def test_a_pause_lets_a_call_finish_closes_what_only_listens_and_loses_no_call(mode, agent, tools, gateway):
    async def story():
        async with connected(agent, mode) as client:
            await client.list_tools()
            under_way = asyncio.create_task(client.call_tool("work"))
            await until(lambda: tools.log and gateway.metric("open") == 1 + (mode == "legacy"))
            agent.publish("pause")
            await until(lambda: agent.verdict == "draining")
            tools.release.set()
            assert (await under_way).content[0].text == "done"
            await until(lambda: agent.verdict == "held")
            waiting = asyncio.create_task(client.call_tool("echo", {"text": "again"}))
            await until(lambda: gateway.metric("waiting"))
            assert tools.log == ["started", "finished"]
            agent.resume()
            assert (await waiting).content[0].text == "again"

    asyncio.run(story())


@both_revisions
def test_a_longer_pause_fails_a_call_with_the_reason(mode, agent, tools, impatient):
    async def story():
        await until(lambda: agent.call("/web/", through=impatient).is_success)
        async with connected(agent, mode, impatient) as client:
            epoch = await asyncio.to_thread(halt, agent, "pause")
            with pytest.raises(MCPError, match=f"paused at epoch {epoch}: the budget is gone"):
                await client.call_tool("echo", {"text": "never"})

    asyncio.run(story())
    assert tools.log == []


@both_revisions
def test_a_stop_cancels_a_call_at_the_server_and_refuses_the_next(mode, agent, tools):
    async def story():
        async with connected(agent, mode) as client:
            streaming = asyncio.Event()

            async def note_progress(*_):
                streaming.set()

            under_way = asyncio.create_task(client.call_tool("work", progress_callback=note_progress))
            await streaming.wait()
            await asyncio.to_thread(halt, agent, "stop")
            for call in (under_way, client.call_tool("echo", {"text": "never"})):
                with pytest.raises(MCPError, match="the budget is gone"):
                    await call
            await until(lambda: tools.log == ["started", "cancelled"])

    asyncio.run(story())


@both_revisions
@pytest.mark.parametrize("leaves", [True, False], ids=["hangs up", "cancels"])
def test_a_call_that_its_client_gives_up_ends_at_the_server_and_at_the_gateway(mode, leaves, caller, tools, gateway):
    async def story():
        async with connected(caller, mode) as client:
            under_way = asyncio.create_task(client.call_tool("work"))
            await until(lambda: tools.log)
            if not leaves:
                under_way.cancel()
                await until(lambda: "cancelled" in tools.log and gateway.metric("open") == (mode == "legacy"))
        await asyncio.gather(under_way, return_exceptions=True)

    asyncio.run(story())
    eventually(lambda: tools.log == ["started", "cancelled"] and not gateway.metric("open"))


def test_a_subscription_keeps_no_agent_draining_and_is_told_why_it_ended(agent, tools):
    async def story():
        async with connected(agent, "2026-07-28") as client, client.listen(tools_list_changed=True) as changes:
            await asyncio.to_thread(halt, agent, "pause")
            with pytest.raises(SubscriptionLost) as ended:
                await anext(aiter(changes))
            assert "the budget is gone" in f"{ended.value} {ended.value.__cause__}"

    asyncio.run(story())


def test_a_call_whose_stream_the_server_closed_is_open_until_its_answer_comes_on_another(agent, provider, gateway):
    session = {"Mcp-Session-Id": "s"}
    provider.script(STREAM, chunk(b"id: 1\ndata:\n\n"), chunk(b""))
    assert agent.call("/tasks", {"id": 5, "method": "tools/call"}, headers=session).text == "id: 1\ndata:\n\n"
    agent.publish("pause")
    eventually(lambda: agent.verdict == "draining")
    provider.script(STREAM, chunk(event({"id": 5, "result": {"content": []}})), WAIT)
    resuming = agent.request("/tasks", method="GET", headers="Mcp-Session-Id: s\r\nLast-Event-ID: 1\r\n")
    with gateway.connect(resuming) as resumed:
        read_until(resumed, b"content")
        eventually(lambda: agent.verdict == "held")
    assert len(provider.asked) == 2


def test_a_call_that_the_servers_own_proxy_gave_up_on_is_open_until_it_is_cancelled(agent, provider):
    provider.script(whole({}, 429)), provider.script(whole(b"<h1>Gateway Time-out</h1>", 504))
    provider.script(WAIT, whole(b"", 202))
    for number, status in ((4, 429), (5, 504)):
        call = {"id": number, "method": "tools/call"}
        assert agent.call("/tasks", call, headers={"Mcp-Session-Id": "s"}).status_code == status
    agent.publish("pause")
    eventually(lambda: agent.verdict == "draining")
    provider.release()
    eventually(lambda: agent.verdict == "held")
    cancels = {(asked.json["method"], asked.json["params"]["requestId"]) for asked in provider.asked[2:]}
    assert cancels == {("notifications/cancelled", 5)}


def test_a_call_that_a_stop_cuts_in_a_guarded_client_and_at_the_gateway_is_listed_once(agent, tools, control):
    async def story(guard):
        async with connected(agent, "2026-07-28", middleware=[ClientGuard(guard)]) as client:
            under_way = asyncio.create_task(client.call_tool("work"))
            await until(lambda: tools.log)
            agent.publish("stop")
            await asyncio.wait([under_way])
            under_way.exception()

    with Guard(control.url, control.join_token(agent.scope)) as guard:
        asyncio.run(story(guard))
    eventually(lambda: agent.verdict == "held")
    assert [each["effect"] for each in agent.interruptions()] == ["unknown"]
