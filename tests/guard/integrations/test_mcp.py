import asyncio
import json
import os
import subprocess
import sys
import tempfile

import pytest
from mcp import Client, StdioServerParameters

from fleetcontrol.guard.integrations.mcp import ClientGuard, ServerGuard, as_child
from fleetcontrol.guard.testing import FakeGuard
from tests.guard.integrations.mcp_server import server
from tests.guard.integrations.tool import Tool
from tests.guard.integrations.waiting import until
from tests.guard.scripted_server import JOIN_TOKEN
from tests.installation import fleetcontrol
from tests.needs import eventually

pytestmark = pytest.mark.anyio
EPOCH = "io.fleetcontrol/epoch"

# Shows each message that it gets, and answers a call only when that is cancelled.
ECHO = """
import json, os, sys
for line in sys.stdin:
    got = json.loads(line)
    print(json.dumps({"method": "got", "params": got, "token": os.environ["FLEETCONTROL_TOKEN"]}), flush=True)
    if got["method"] == "notifications/cancelled":
        print(json.dumps({"id": got["params"]["requestId"], "result": "late"}), flush=True)
sys.exit(7)
"""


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
    assert ([outcome.state for outcome in guard.outcomes], guard.believes_stopped) == ([ends], True)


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


class Proxy(subprocess.Popen):
    def __init__(self, feed, *options):
        env = os.environ | {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
        command = [sys.executable, "-X", "importtime", "-m", "fleetcontrol", "mcp", *options, "--", sys.executable]
        self.log = os.open(tempfile.gettempdir(), os.O_RDWR | os.O_TMPFILE)
        super().__init__([*command, "-c", ECHO], env=env, stdin=-1, stdout=-1, stderr=self.log, bufsize=0)

    def ask(self, message):
        self.stdin.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\r\n")
        return self.hear()

    def hear(self):
        return json.loads(self.stdout.readline())


def call(key, **params):
    return {"jsonrpc": "2.0", "id": key, "method": "tools/call", "params": {"name": "step", **params}}


def test_the_proxy_relays_what_it_does_not_know_and_answers_for_a_call_that_a_stop_cancels(feed):
    feed.publish("run")
    with Proxy(feed, "--child", "files", "--grace", "60") as proxy:
        unknown = {"jsonrpc": "2.0", "id": "é", "method": "vendor/thing", "params": {"_meta": {"a": 1}}}
        assert proxy.ask(unknown) == {"method": "got", "params": unknown, "token": feed.rows[1].token}
        assert proxy.ask(call(1, _meta={"a": 1}))["params"] == call(1, _meta={"a": 1, EPOCH: 1})
        for bad in (b"{", b"\xff", [call(2)], call(1), call(None), {"id": 3, "method": "tools/call"}):
            assert "error" in proxy.ask(bad)

        feed.publish("stop")
        assert "may have had its effect" in proxy.hear()["result"]["content"][0]["text"]
        assert proxy.hear()["params"]["method"] == "notifications/cancelled"
        eventually(lambda: feed.rows[0].claim == (2, True))
        follow_up = proxy.ask(call(4, requestState="state", inputResponses={}))
        assert (follow_up["id"], follow_up["result"]["isError"]) == (4, True)
    assert (proxy.returncode, feed.rows[0].standing) == (7, "signed off")
    assert [outcome["outcome"] for ack in feed.rows[0].acks for outcome in ack.get("outcomes", ())] == ["failed"]
    imports = os.pread(proxy.log, 10**6, 0)
    assert b"psutil" in imports
    assert b"django" not in imports


def test_the_proxy_names_what_is_missing(feed):
    settings = {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
    endings = [fleetcontrol("mcp"), fleetcontrol("mcp", "--", "x"), fleetcontrol("mcp", "--", "absent", env=settings)]
    assert [ending.returncode for ending in endings] == [2, 1, 1]
    assert "FLEETCONTROL_TOKEN" in endings[1].stderr
    assert "Cannot start 'absent'" in endings[2].stderr
