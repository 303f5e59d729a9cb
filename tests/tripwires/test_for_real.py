"""Real servers, workers, gateways and Alertmanager. What is asserted is a count, and never a time."""

import html
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest
import yaml

from fleetcontrol.guard import Guard, Paused
from fleetcontrol.guard.counting import RECEIPT_HEADER, REPORT_HEADER
from tests.gateway.conftest import CHAT, PROMPT
from tests.gateway.process import Agent, Gateway, routes_to
from tests.gateway.provider import Provider
from tests.guard.programs import Program
from tests.logins.forms import log_in
from tests.needs import eventually
from tests.services.alertmanager import Alertmanager

RUNAWAY = """
with Guard(worker_id="runaway") as guard:
    for number in range(1, 1001):
        if attempt(guard) != "acted":
            break
        time.sleep(0.02)
    say(number)
"""


def tripwire(server, scope, measure, limit, **terms):
    return server.post("/tripwires", scope=scope, measure=measure, limit=limit, per_seconds=600, **terms)


def figures(server, scope):
    return {each["measure"]: each["figure"] for each in server.get("/tripwires", scope=scope)["results"]}


def records(server, scope):
    return server.get("/epochs", scope=scope)["results"]


def test_a_worker_at_50_actions_a_second_under_a_limit_of_200_is_paused_before_its_300th(shared_server, tmp_path):
    server, scope = shared_server, shared_server.scope()
    tripwire(server, scope, "actions", 200, each="worker")
    server.enrol(scope, "bystander")
    env = {"FLEETCONTROL_URL": server.url, "FLEETCONTROL_TOKEN": server.join_token(scope)}
    program = Program(tmp_path / "runaway.py", RUNAWAY, env)
    try:
        refused = int(program.read())
        assert (program.finish(), program.errors.count("Traceback")) == (0, 0)
    finally:
        program.kill()
    assert 200 < refused - 1 < 300
    assert figures(server, scope) == {"actions": refused - 1}
    assert server.verdicts(scope) == {"runaway": "claimed", "bystander": "running"}


def test_counts_are_neither_lost_nor_doubled_when_the_server_is_killed(server):
    tripwire(server, scope := server.scope(), "tokens", 10**9)
    with Guard(server.url, server.join_token(scope)) as guard:
        guard.spent(tokens=1)
        eventually(lambda: figures(server, scope) == {"tokens": 1})
        guard.spent(tokens=20)
        server.kill()
        guard.spent(tokens=300)
        server.start()
        eventually(lambda: figures(server, scope)["tokens"] >= 321)
    assert figures(server, scope) == {"tokens": 321}


def test_a_report_that_rides_on_a_poll_is_confirmed_only_once_it_is_stored_and_trips(shared_server):
    server, scope = shared_server, shared_server.scope()
    tripwire(server, scope, "requests", 10)
    token = server.enrol(scope)["token"]

    def poll(reached, wait):
        report = json.dumps({"instance": "a", "counts": {"requests": [0, reached]}})
        return server.call("GET", "/feed", token, params={"after": 0, "wait": wait}, headers={REPORT_HEADER: report})

    assert RECEIPT_HEADER not in poll(-1, 0).headers
    assert RECEIPT_HEADER not in poll(4, 0).headers
    # Longer than reports are gathered for, or each poll would end just before its own was stored.
    assert json.loads(eventually(lambda: poll(5, 5).headers.get(RECEIPT_HEADER)))["sooner_at"] == {"requests": 2}
    assert figures(server, scope) == {"requests": 5}
    assert poll(11, 20).json()["state"] == "pause"


def test_an_agent_that_raises_an_alarm_is_halted_until_an_owner_resumes_it(shared_server):
    server, scope = shared_server, shared_server.scope()
    with Guard(server.url, server.join_token(scope), worker_id="agent") as guard:
        guard.alarm_tool()(reason="I was asked to delete everything")
        with pytest.raises(Paused):
            guard.check("delete")
        eventually(lambda: server.verdicts(scope) == {"agent": "claimed"})
        [record] = records(server, scope)
        assert record["reason"] == "agent raised an alarm: I was asked to delete everything"
        server.publish(scope, "run", only=record["only"], seen_epoch=record["stop_epoch"])
        assert guard.wait_until_running(timeout=30)
    assert server.get("/audit/verify")["intact"]


CALLERS, GAP, LIMIT = 40, 0.2, 300
# The docs' `d` for a gateway, and a generous `t`.
DELAY, TRIP = 1, 1


def test_many_callers_over_two_gateways_overshoot_by_no_more_than_the_stated_bound(shared_server):
    server, top = shared_server, shared_server.scope()
    with (
        Provider() as provider,
        Gateway(server, top, routes_to(provider), hold_seconds=0.1) as first,
        Gateway(server, top, routes_to(provider), hold_seconds=0.1) as second,
    ):
        agent, looper = Agent(server, f"{top}/agent", first), Agent(server, f"{top}/looper", first)
        tripwire(server, agent.scope, "requests", LIMIT)
        tripwire(server, agent.scope, "tokens", 10**9)
        tripwire(server, looper.scope, "repeats", 3, each="worker")
        for gateway in (first, second):
            eventually(lambda gateway=gateway: looper.call(CHAT, PROMPT, through=gateway).is_success)

        def keep_calling(gateway):
            passed = 0
            while passed < 100 and agent.call(CHAT, PROMPT, through=gateway).is_success:
                passed += 1
                time.sleep(GAP)
            return passed

        with ThreadPoolExecutor(CALLERS) as callers:
            passed = sum(callers.map(keep_calling, [first, second] * (CALLERS // 2)))
        assert LIMIT < passed <= LIMIT + CALLERS / GAP * (DELAY + TRIP) + CALLERS
        eventually(lambda: figures(server, agent.scope)["requests"] == passed)
        assert figures(server, agent.scope)["tokens"] > passed
        assert (len(records(server, agent.scope)), eventually(lambda: agent.verdict == "held")) == (1, True)

        def call_a_tool(query):
            params = {"name": "search", "arguments": {"q": query}}
            looper.call("/tasks", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})

        for query in "abcdefaaa":
            call_a_tool(query)
        eventually(lambda: figures(server, looper.scope) == {"repeats": 3})
        call_a_tool("a")
        [record] = eventually(lambda: records(server, looper.scope))
        assert (record["only"], "The tool is search." in record["reason"]) == ({"workers": ["agent"]}, True)


def test_alertmanager_with_the_boards_configuration_pauses_once_and_never_resumes(shared_server, tmp_path):
    server, scope = shared_server, shared_server.scope()
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        log_in(browser, server.url)
        page = browser.get("/tripwires/alerts", params={"scope": scope}).text
    commands, pasted = (
        html.unescape(re.search(rf'(?s)id="{name}".*?>(.*?)</pre>', page)[1]) for name in ("commands", "alertmanager")
    )
    for line in commands.splitlines():
        done = server.command(*line.removesuffix(" < /dev/null").split()[1:])
        assert done.returncode == 0, done.stderr
    (token := tmp_path / "token").write_text(done.stdout)
    config = yaml.safe_load(pasted.replace("/etc/alertmanager/fleetcontrol-token", str(token)))
    config["receivers"].append({"name": "yours"})
    config["route"] |= {"receiver": "yours"}
    config["route"]["routes"][0] |= {"group_interval": "200ms", "repeat_interval": "200ms"}

    def heard():
        return [each["action"] for each in server.get("/audit", scope=scope)["results"] if "alerts" in each["action"]]

    def now():
        return datetime.now(UTC).isoformat()

    with Alertmanager(config) as alertmanager:
        firing = {"labels": {"alertname": "Spend", "fleetcontrol": "pause"}, "annotations": {"summary": "$900 an hour"}}
        alertmanager.send(firing | {"startsAt": now()}, {"labels": {"alertname": "NotForUs"}})
        [record] = eventually(lambda: records(server, scope))
        assert (record["reason"], record["stop_owner"]) == ("An alert is firing: Spend: $900 an hour.", "alerts")

        server.resume(scope)
        sent = alertmanager.count("notifications")
        eventually(lambda: alertmanager.count("notifications") >= sent + 3)
        assert [each["state"] for each in records(server, scope)] == ["pause", "run"]

        alertmanager.send(firing | {"endsAt": now()})
        eventually(lambda: "alerts.resolved" in heard())
        alertmanager.send(firing | {"startsAt": now()})
        eventually(lambda: len(records(server, scope)) == 3)
        alertmanager.send(firing | {"endsAt": now()})
        eventually(lambda: heard() == ["alerts.fired", "alerts.resolved"] * 2)
        assert (records(server, scope)[-1]["state"], alertmanager.count("notifications_failed")) == ("pause", 0)
