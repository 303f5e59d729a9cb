"""`fleetcontrol mcp`, between the SDK's client and server, and before a stand-in for what the SDK cannot do."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from mcp import Client, StdioServerParameters

from tests.guard.integrations.tool import Tool
from tests.guard.integrations.waiting import until
from tests.guard.scripted_server import JOIN_TOKEN
from tests.installation import fleetcontrol
from tests.needs import eventually, status_of

# Says who it is, shows each line that it gets, and says whatever a "say" tells it to. It outlives its input, and has
# a child that has left its session. Only the tool "slow" answers by itself.
STAND_IN = """
import json, os, signal, subprocess, sys, time
sys.set_int_max_str_digits(0)
def say(**message):
    print(json.dumps(message), flush=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
daemon = subprocess.getoutput("setsid sleep 100 <&- >/dev/null 2>&1 & echo $!")
say(method="hello", processes=[os.getpid(), int(daemon)], env=dict(os.environ))
for line in sys.stdin.buffer:
    got = json.loads(line)
    if got.get("method") == "say":
        say(**got["params"])
    elif got.get("params", {}).get("name") == "slow":
        time.sleep(0.5)
        say(id=got["id"], result={})
        sys.exit(7)
    else:
        say(method="got", line=line.decode())
time.sleep(100)
"""


class Proxy(subprocess.Popen):
    def __init__(self, feed, log, options):
        env = os.environ | {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
        command = [sys.executable, "-X", "importtime", "-m", "fleetcontrol", "mcp", *options, "--", sys.executable]
        self.log = log
        with log.open("w") as errors:
            super().__init__([*command, "-c", STAND_IN], env=env, stdin=-1, stdout=-1, stderr=errors, process_group=0)
        self.greet()

    def greet(self):
        hello = self.hear()
        self.env, self.processes = hello["env"], [psutil.Process(pid) for pid in hello["processes"]]

    def tell(self, message):
        self.stdin.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\r\n")
        self.stdin.flush()

    def ask(self, message):
        self.tell(message)
        return self.hear()

    def hear(self):
        heard = json.loads(self.stdout.readline())
        return {"got": json.loads(heard["line"])} if heard.get("method") == "got" else heard

    def make_it_say(self, **message):
        self.tell({"method": "say", "params": message})

    def exchange(self, message, result):
        assert self.ask(message) == {"got": message}
        self.make_it_say(id=message["id"], result=result)
        assert self.hear()["result"] == result

    def statuses(self):
        return set(map(status_of, self.processes))


@pytest.fixture
def start(feed, tmp_path):
    with ExitStack() as stack:

        def start(*options):
            proxy = stack.enter_context(Proxy(feed, tmp_path / f"{len(feed.rows)}.log", options))
            stack.callback(proxy.kill)
            return proxy

        yield start


def request(key, method, **params):
    return {"jsonrpc": "2.0", "id": key, "method": method, "params": params}


def call(key, name="step", **params):
    return request(key, "tools/call", name=name, **params)


def outcomes(row):
    return [outcome["outcome"] for ack in row.acks for outcome in ack.get("outcomes", ())]


GONE, FROZEN = {psutil.STATUS_ZOMBIE}, {psutil.STATUS_STOPPED}


def test_the_server_gets_the_clients_own_bytes_and_no_token_and_may_finish_after_its_input_ends(start, feed):
    proxy = start("--grace", "0")
    assert [name for name in proxy.env if "FLEETCONTROL" in name] == []
    arguments = f'{{"text": "{"я" * 2_000_000}", "decimal": 0.{"1234567890" * 4},  "integer":{"9" * 5000}}}'
    line = f'{{"id": 1, "method": "tools/call", "params": {{"name": "step", "arguments": {arguments}}}}}'
    proxy.tell(line.encode())
    assert json.loads(proxy.stdout.readline())["line"] == f"{line}\r\n"
    assert proxy.ask(unknown := request("é", "vendor/thing")) == {"got": unknown}
    for bad in (b"{", b"\xff", [call(2)], call(1), call(None), {"id": 3, "method": "tools/call"}):
        assert "error" in proxy.ask(bad)

    proxy.tell(call(4, "slow"))
    proxy.stdin.close()
    assert proxy.hear() == {"id": 4, "result": {}}
    assert (proxy.wait(30), feed.rows[0].standing, proxy.statuses()) == (7, "signed off", GONE)
    assert "psutil" in proxy.log.read_text()
    assert "django" not in proxy.log.read_text()


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL to the group", "SIGKILL to the supervisor"])
def test_nothing_that_the_proxy_started_outlives_it(start, feed, ending):
    proxy = start("--grace", "0.1")
    proxy.ask(call(1))
    proxy.stdin.close()
    if ending == "SIGTERM":
        proxy.terminate()
    elif ending == "SIGKILL to the group":
        os.killpg(proxy.pid, signal.SIGKILL)
    else:
        proxy.processes[0].parent().kill()
    proxy.wait(30)
    eventually(lambda: proxy.statuses() == GONE)
    eventually(lambda: feed.rows[0].standing == ("on" if "supervisor" in ending else "signed off"))


@pytest.mark.anyio
async def test_tools_work_again_after_a_stop_has_killed_the_server(feed, tmp_path):
    tool = Tool(tmp_path)
    tool.hold("first")
    server = [sys.executable, "-m", "tests.guard.integrations.mcp_server", str(tmp_path)]
    arguments = ["-m", "fleetcontrol", "mcp", "--grace", "0.1", "--", *server]
    env = os.environ | {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=env), mode="legacy") as client:
        tools = (await client.list_tools()).tools
        slow = asyncio.ensure_future(client.call_tool("step", {"name": "first"}))
        await until(lambda: tool.entered)
        feed.publish("stop")
        assert "may have had its effect" in (await slow).content[0].text
        await until(lambda: feed.rows[0].claim == (1, True))
        tool.release()
        assert (await client.session.list_tools()).tools == tools
        assert "did not run" in (await client.call_tool("step", {"name": "refused"})).content[0].text
        feed.publish("run")
        await until(lambda: feed.rows[0].claim[0] == 2)
        assert not (await client.call_tool("step", {"name": "second"})).is_error
    assert (tool.effects, outcomes(feed.rows[0])) == (["second"], ["failed", "canceled"])


def test_a_call_that_the_client_cancelled_is_frozen_in_a_pause_and_unknown_in_a_stop(start, feed):
    proxy = start("--grace", "0.1")
    proxy.ask(call(1))
    proxy.ask({"method": "notifications/cancelled", "params": {"requestId": 1}})
    feed.publish("pause")
    eventually(lambda: feed.rows[0].claim == (1, True))
    assert proxy.statuses() == FROZEN
    assert proxy.ask(request(2, "ping"))["result"] == {}
    assert "Paused" in proxy.ask(request(3, "resources/read", uri="a"))["error"]["message"]
    assert "ran until it asked" in proxy.ask(call(4, requestState="asked"))["result"]["content"][0]["text"]

    feed.publish("run")
    eventually(lambda: feed.rows[0].claim[0] == 2)
    proxy.exchange(call(5), {})
    feed.publish("stop")
    eventually(lambda: feed.rows[0].claim == (3, True))
    assert (proxy.statuses(), outcomes(feed.rows[0])) == (GONE, ["unknown"])


def test_a_new_server_is_given_the_session_and_the_client_is_left_waiting_for_nothing(start, feed):
    proxy = start("--grace", "0")
    proxy.exchange(request(1, "initialize", protocolVersion="2025-11-25"), {})
    proxy.exchange(request(2, "resources/subscribe", uri="a"), {})
    for message in (listen := request(3, "subscriptions/listen"), request(4, "resources/read", uri="a"), call(5)):
        proxy.ask(message)
    proxy.make_it_say(id=0, method="elicitation/create")
    proxy.hear()
    feed.publish("stop")
    cut, read, question = (proxy.hear() for _ in range(3))
    assert (cut["id"], read["id"], question["params"]) == (5, 4, {"requestId": 0})

    feed.publish("run")
    proxy.greet()
    again = proxy.hear()["got"]
    assert (again["method"], again["params"]) == ("initialize", {"protocolVersion": "2025-11-25"})
    with open(f"/proc/{proxy.processes[0].pid}/fd/1", "w") as output:  # noqa: PTH123
        print(json.dumps({"id": again["id"], "result": {}}), file=output)
    methods = [proxy.hear()["got"]["method"] for _ in range(3)]
    assert methods == ["notifications/initialized", "resources/subscribe", listen["method"]]


@pytest.mark.parametrize(
    "handle",
    [{"resultType": "task", "taskId": "t", "status": "working"}, {"task": {"taskId": "t", "status": "working"}}],
)
def test_a_task_is_in_flight_until_it_ends_and_a_stop_cancels_it(start, feed, handle):
    proxy = start("--grace", "60")
    version = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
    proxy.exchange(call(1, _meta=version | {"progressToken": 1}), handle)
    feed.publish("stop")
    cancel, poll = proxy.hear()["got"], proxy.hear()["got"]
    assert (cancel["method"], cancel["params"]) == ("tasks/cancel", {"taskId": "t", "_meta": version})
    assert "Stopped" in proxy.ask(request(2, "tasks/update", taskId="t"))["error"]["message"]
    eventually(lambda: feed.rows[0].claim == (1, False))
    proxy.make_it_say(id=poll["id"], result={"taskId": "t", "status": "completed"})
    eventually(lambda: feed.rows[0].claim == (1, True))
    assert outcomes(feed.rows[0]) == ["completed"]
    assert proxy.ask(call(3))["id"] == 3  # The answer to the proxy's own request stayed with it.


def test_a_server_with_a_guard_of_its_own_answers_for_a_call_that_a_stop_cancels(start, feed):
    proxy = start("--child", "files", "--grace", "0")
    assert proxy.env["FLEETCONTROL_TOKEN"] == feed.rows[1].token
    proxy.ask(call(1))
    feed.publish("stop")
    assert "may have had its effect" in proxy.hear()["result"]["content"][0]["text"]
    assert proxy.hear()["got"]["method"] == "notifications/cancelled"
    eventually(lambda: feed.rows[0].claim == (1, True))
    proxy.make_it_say(id=1, result="late")
    assert "got" in proxy.ask(request(2, "ping"))


def test_two_proxies_have_two_names_and_put_them_in_their_logs(start, feed):
    proxies = [start("--grace", "0") for _ in range(2)]
    for proxy in proxies:
        proxy.ask(call(1))
    feed.publish("stop")
    for proxy, row in zip(proxies, feed.rows, strict=True):
        eventually(lambda proxy=proxy, row=row: f"{row.worker_id}: Killing" in proxy.log.read_text())
    assert len({row.worker_id for row in feed.rows}) == 2


def test_the_proxy_names_what_is_missing(feed):
    settings = {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
    endings = [fleetcontrol("mcp"), fleetcontrol("mcp", "--", "x"), fleetcontrol("mcp", "--", "absent", env=settings)]
    assert [ending.returncode for ending in endings] == [2, 1, 1]
    assert "FLEETCONTROL_TOKEN" in endings[1].stderr
    assert "Cannot start 'absent'" in endings[2].stderr


def test_read_only_lets_a_listed_tool_go_on_until_the_server_must_be_frozen_for_another(start, feed):
    proxy = start("--grace", "0", "--read-only", "search")
    proxy.exchange(request(1, "tools/list"), {"tools": [{"name": "mail"}, {"name": "unused"}]})
    assert "got" in proxy.ask(call(2, "mail"))
    feed.narrow_to({"side_effects": True})
    eventually(lambda: (row := feed.rows[0]).claim == (1, False) and "unused" in row.acks[-1]["tools"])
    assert proxy.ask(call(3, "mail"))["result"]["isError"]
    proxy.exchange(call(4, "search"), {"content": []})

    proxy.tell({"method": "notifications/cancelled", "params": {"requestId": 2}})
    eventually(lambda: feed.rows[0].claim == (1, True))
    if "got" in (answer := proxy.ask(call(5, "search"))):  # The server had time to echo the cancellation.
        answer = proxy.hear()
    assert (answer["result"]["isError"], proxy.statuses()) == (True, FROZEN)
    feed.narrow_to()
    eventually(lambda: psutil.STATUS_STOPPED not in proxy.statuses())


def test_a_server_with_a_guard_of_its_own_starts_once_delegation_is_allowed(start, feed):
    feed.narrow_to({"kinds": ["delegate"]})
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(start, "--child", "tools")
        eventually(lambda: feed.rows and feed.rows[0].acks and "delegate" in feed.rows[0].acks[-1]["kinds"])
        feed.narrow_to()
        assert starting.result().env["FLEETCONTROL_WORKER_ID"] == "tools"
