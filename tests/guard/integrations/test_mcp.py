import asyncio
from contextlib import asynccontextmanager
from functools import partial
from typing import Literal

import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.extension import ClientExtension, ResultClaim
from mcp.server import MCPServer
from mcp.server.extension import Extension, MethodBinding
from mcp.types import Request, RequestParams, Result

from fleetcontrol.guard.integrations.mcp import ClientGuard, ServerGuard, as_child
from fleetcontrol.guard.testing import FakeGuard
from tests.guard.integrations.mcp_server import server
from tests.guard.integrations.tool import Tool
from tests.guard.integrations.waiting import until
from tests.guard.test_counting import counted

pytestmark = pytest.mark.anyio
EPOCH = "io.fleetcontrol/epoch"


@pytest.fixture
def tool(tmp_path):
    return Tool(tmp_path)


@pytest.mark.parametrize(("read_only", "ends"), [((), "failed"), (["step"], "canceled")])
async def test_a_stop_cancels_a_call_and_each_refusal_says_why_and_not_to_retry(guard, tool, read_only, ends):
    tool.hold("first")
    async with Client(server(tool, ServerGuard(guard, read_only=read_only), asynchronous=True)) as client:
        running = asyncio.ensure_future(client.call_tool("step", {"name": "first"}))
        await until(lambda: tool.entered)
        guard.stop("incident")
        cut, refused = await running, await client.call_tool("step", {"name": "second"})
        assert (await client.list_tools()).tools
    for result, fate in ((cut, "may have had its effect"), (refused, "did not run")):
        assert (result.is_error, result.meta[EPOCH]) == (True, 1)
        assert all(words in result.content[0].text for words in ("incident", fate, "Do not retry"))
    assert ([outcome.state for outcome in guard.outcomes], guard.believes_stopped) == ([ends, "canceled"], True)


async def test_the_epoch_that_a_client_passes_on_makes_the_server_read_its_feed_first(guard, tool):
    remote = FakeGuard()
    remote._admission.reread = remote.pause
    guard.resume()
    async with Client(server(tool, ServerGuard(remote)), middleware=[ClientGuard(guard)]) as client:
        assert (await client.call_tool("step", {"name": "first"})).is_error
    assert tool.entered == []


async def test_a_child_server_gets_its_own_token_and_no_other_secret(feed, connect, monkeypatch):
    monkeypatch.setenv("SECRET", "not for servers")
    child = await as_child(StdioServerParameters(command="server", env={"OWN": "1"}), connect(), "files")
    assert (child.env["OWN"], child.env["FLEETCONTROL_TOKEN"], child.env.get("SECRET")) == (
        "1",
        feed.rows[1].token,
        None,
    )


async def test_the_refusal_of_a_second_leg_says_that_the_first_ran(guard, tool):
    guard.pause()
    async with Client(server(tool, ServerGuard(guard))) as client:
        refused = await client.session.call_tool("step", {"name": "first"}, input_responses={})
    assert "ran until it asked for input" in refused.content[0].text


class TaskParams(RequestParams):
    task_id: str


class Tasks(Extension):
    """The SDK has no tasks extension. This one answers every call with one task, whose status the test sets."""

    identifier = "io.modelcontextprotocol/tasks"

    def __init__(self):
        self.status, self.asked = "working", []

    def methods(self):
        return [MethodBinding(f"tasks/{verb}", TaskParams, self.answer) for verb in ("get", "update", "cancel")]

    async def intercept_tool_call(self, params, ctx, call_next):
        return {"resultType": "task", "taskId": "t", "status": "working"}

    async def answer(self, ctx, params):
        self.asked.append(ctx.method)
        return {"taskId": params.task_id, "status": self.status, "inputRequests": {"name": {}}}


class Handle(Result):
    result_type: Literal["task"]


class TakesTasks(ClientExtension):
    identifier = Tasks.identifier

    def claims(self):
        return [ResultClaim(result_type="task", model=Handle, resolve=None)]


@pytest.fixture(params=["server", "client"])
def with_a_task(request, guard):
    @asynccontextmanager
    async def with_a_task():
        tasks, on_server = Tasks(), request.param == "server"
        made = MCPServer("tasks", extensions=[tasks], middleware=[ServerGuard(guard)] if on_server else [])
        middleware = [] if on_server else [ClientGuard(guard)]
        async with Client(made, extensions=[TakesTasks()], middleware=middleware) as client:
            await client.session.call_tool("step", {}, allow_claimed=True)
            update = Request[dict, str](method="tasks/update", params={"taskId": "t", "inputResponses": {"name": {}}})
            yield tasks, partial(client.session.send_request, update, Result)

    return with_a_task


async def test_a_task_is_in_flight_until_it_ends_and_a_stop_cancels_it_and_refuses_its_input(guard, with_a_task):
    async with with_a_task() as (tasks, update):
        guard.stop("incident")
        await until(lambda: "tasks/get" in tasks.asked)
        with pytest.raises(MCPError, match="incident"):
            await update()
        assert (tasks.asked[0], "tasks/update" in tasks.asked) == ("tasks/cancel", False)
        assert not guard.believes_stopped
        tasks.status = "cancelled"
        await until(lambda: guard.believes_stopped)
    assert [(outcome.state, outcome.effects) for outcome in guard.outcomes] == [("failed", ("write: step",))]


async def test_a_task_that_waits_for_input_is_at_rest_until_it_is_answered(guard, with_a_task):
    async with with_a_task() as (tasks, update):
        tasks.status = "input_required"
        guard.pause()
        await until(lambda: guard.believes_stopped)
        guard.resume()
        await update()
        guard.pause()
        tasks.asked.clear()
        await until(lambda: len(tasks.asked) > 1)
        assert not guard.believes_stopped
        tasks.status = "completed"
        await until(lambda: guard.believes_stopped)
    assert [outcome.state for outcome in guard.outcomes] == ["completed"]


async def test_a_call_with_the_same_arguments_is_counted_as_a_repeat(guard, tool):
    async with Client(server(tool, ServerGuard(guard))) as client:
        for name in ("first", "second", "first"):
            await client.call_tool("step", {"name": name})
    assert counted(guard._admission.meter.report()) == {"actions:write": 3, "calls": 3, "repeats:step": 1}
