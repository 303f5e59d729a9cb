import json
import logging
import time
from collections import Counter
from decimal import Decimal

import pytest

from fleetcontrol.guard import Paused
from fleetcontrol.guard.adapter import Adapter, ThreadlessGuard
from fleetcontrol.guard.counting import MOST_REPEATED, RECEIPT_HEADER, REPORT_HEADER, Meter
from fleetcontrol.guard.settings import read_settings
from fleetcontrol.guard.testing import FakeGuard
from tests.guard.scripted_server import JOIN_TOKEN, Reply, echoing
from tests.needs import eventually


def counted(*reports):
    """As a server adds them up."""
    highest, sums = {}, Counter()
    for name, (confirmed, reached) in (each for report in reports for each in report["counts"].items()):
        before = max(highest.get(name, 0), confirmed)
        highest[name] = max(before, reached)
        sums[name.partition("#")[0]] += highest[name] - before
    return dict(sums)


def told(feed):
    return counted(*(request.body for request in feed.seen("usage")))


def act(guard, times=1, kind="send", **options):
    for _ in range(times):
        with guard.action(kind, **options):
            pass


def pace(within, **sooner_at):
    return {"stored": True, "within_seconds": within, "sooner_at": sooner_at}


def test_admitted_actions_are_counted_once_each_and_checks_and_refusals_are_not(feed, connect):
    adapter = Adapter(guard := connect())
    act(guard, 3)
    guard.check("send")
    guard.task("t").run(lambda _: act(guard, kind="delete"))
    adapter.tool("search").result(lambda: None)
    (work := adapter.tool_work("fetch")).start()
    work.release()
    work.start()
    work.end()
    feed.publish("pause")
    eventually(lambda: guard.state == "pause")
    with pytest.raises(Paused):
        act(guard)
    guard.close()
    assert told(feed) == {"actions:send": 3, "actions:claim": 1, "actions:delete": 1, "actions:write": 2}


def test_many_actions_make_few_calls_and_an_idle_worker_makes_none(feed, connect):
    guard = connect()
    time.sleep(0.4)
    assert feed.seen("usage") == []
    act(guard, 2000)
    eventually(lambda: told(feed) == {"actions:send": 2000})
    calls = len(feed.seen("usage"))
    guard.close()
    assert len(feed.seen("usage")) == calls < 20


def test_repeats_are_told_by_a_hash_and_never_by_the_arguments(feed, connect):
    guard = connect()

    @guard.action("write", tool="decorated")
    def decorated(what):
        pass

    act(guard, 3, tool="search", arguments={"q": "private words", "page": 1})
    act(guard, 1, tool="search", arguments={"page": 1, "q": "private words"})
    act(guard, 1, tool="search", arguments={"q": "private words", "page": 2})
    act(guard, 5, tool="unknown")
    for what in ("a", "b", "a", object(), object()):
        decorated(what)
    guard.close()
    assert {name: count for name, count in told(feed).items() if "repeats" in name} == {
        "repeats:search": 3,
        "repeats:decorated": 1,
    }
    assert "private" not in str([request.body for request in feed.requests])


def test_a_loop_among_more_repeated_calls_than_a_report_holds_is_counted_whole():
    meter, reports = Meter(time.monotonic), []
    for number in range(3000):
        for tool, arguments in (("loop", "1"), ("other", f"{number:x}"), ("other", f"{number:x}")):
            meter.add_call(tool, arguments)
        if number % 700 == 0:
            reports.append(meter.report())
            meter.confirm(reports[-1])
    reports.append(meter.report())
    assert counted(*reports)["repeats:loop"] == 2999
    assert max(len(report["counts"]) for report in reports) <= MOST_REPEATED + 1


def test_spending_adds_up_to_the_millionth_and_no_price_is_not_a_price_of_zero(feed, connect):
    guard = connect()
    for _ in range(100):
        guard.spent(usd=0.0000002)
    guard.spent(usd=Decimal("1.5"), tokens=10)
    guard.spent(tokens=5)
    guard.close()
    assert told(feed) == {"requests": 102, "usd_micros": 1_500_020, "tokens": 15, "unpriced": 1}


@pytest.mark.parametrize("amount", [-1, float("inf"), float("nan"), "3", True, 1j, 10**400])
@pytest.mark.parametrize("name", ["usd", "tokens"])
def test_an_amount_that_is_negative_infinite_or_no_number_is_refused(name, amount):
    with pytest.raises(ValueError, match=f"{name} must be a number from 0 up"):
        FakeGuard().spent(**{name: amount})


def test_counting_goes_on_after_an_absurd_amount():
    meter = Meter(time.monotonic)
    meter.add_spending(1e300, None)
    meter.confirm(meter.report())
    meter.add_spending(2, None)
    assert counted(meter.report()) == {"requests": 1, "usd_micros": 2_000_000}


def test_a_report_that_failed_is_sent_again_with_what_came_after_it(feed, connect):
    feed.script("usage", Reply(503))
    act(guard := connect(), 2)
    eventually(lambda: feed.seen("usage"))
    act(guard, 3)
    feed.script("usage", None)
    eventually(lambda: feed.seen("usage")[-1].body["counts"] == {"actions:send": [0, 5]})


def test_a_worker_that_was_told_to_wait_reports_at_once_when_it_has_used_much(feed, connect):
    feed.script("usage", Reply(201, pace(60, actions=50)))
    act(guard := connect())
    eventually(lambda: feed.seen("usage"))
    act(guard, 49)
    time.sleep(0.6)
    assert told(feed) == {"actions:send": 1}
    act(guard, kind="write")
    eventually(lambda: told(feed) == {"actions:send": 50, "actions:write": 1})


@pytest.mark.parametrize("proxy_drops_headers", [False, True])
def test_in_a_large_fleet_polls_carry_the_reports_unless_they_bring_no_receipt(feed, connect, proxy_drops_headers):
    def with_a_receipt(request):
        time.sleep(min(int(request.query["wait"]), 0.3))
        reply = echoing(request, feed.ordinary(request).body)
        reply.headers |= {} if proxy_drops_headers else {RECEIPT_HEADER: json.dumps(pace(2))}
        return reply

    def carried():
        return [json.loads(text) for request in feed.seen("feed") if (text := request.headers.get(REPORT_HEADER))]

    feed.lease_seconds = 4
    feed.script("feed", with_a_receipt)
    act(guard := connect())
    eventually(lambda: feed.seen("usage"))
    act(guard, 4)
    assert counted(*eventually(carried)) == {"actions:send": 4}
    time.sleep(0.5)
    guard.close()
    assert told(feed) == {"actions:send": 5 if proxy_drops_headers else 1}


def test_a_guard_with_no_thread_makes_no_call_for_its_counts_until_it_closes(feed):
    with ThreadlessGuard(read_settings(feed.url, JOIN_TOKEN, "job"), max_age=0) as guard:
        act(guard, 3)
        assert feed.seen("usage") == []
        assert counted(json.loads(feed.seen("feed")[-1].headers[REPORT_HEADER])) == {"actions:send": 2}
    assert told(feed) == {"actions:send": 3}


def test_an_alarm_pauses_at_once_and_only_a_resume_of_its_record_ends_it(feed, connect):
    feed.script("alarm", Reply(503))
    guard = connect()
    assert "paused" in guard.alarm_tool()("I keep mailing the same person")
    with pytest.raises(Paused, match="raised an alarm: I keep mailing"):
        act(guard)
    for state in ("pause", "run"):
        feed.publish(state)
        eventually(lambda: guard.epoch == feed.epoch)
    assert guard.state == "pause"

    feed.script("alarm", Reply(201, {"stop_epoch": 3}))
    tries = len(feed.seen("alarm"))
    eventually(lambda: len(feed.seen("alarm")) > tries)
    assert (guard.state, len({request.body["id"] for request in feed.seen("alarm")})) == ("pause", 1)
    feed.publish("run", epoch=4)
    assert guard.wait_until_running(timeout=30)


def test_an_alarm_that_is_raised_just_before_closing_still_reaches_the_server(feed, connect):
    feed.script("alarm", Reply(201, {"stop_epoch": 1}))
    (guard := connect()).raise_alarm("the key is sk-ant-api03-abcdefghijklmnopqrstuvwxyz0123456789")
    guard.close()
    [reason] = [request.body["reason"] for request in feed.seen("alarm")]
    assert reason.startswith("the key is ")
    assert "abcdef" not in reason


def test_a_server_that_knows_no_counts_is_asked_once_and_an_alarm_holds_until_a_halt_is_resumed(feed, connect, caplog):
    for route in ("usage", "alarm"):
        feed.script(route, Reply(404))
    with caplog.at_level(logging.INFO):
        act(guard := connect())
        eventually(lambda: feed.seen("usage"))
        act(guard, 10)
        time.sleep(0.6)
    assert (len(feed.seen("usage")), [each for each in caplog.records if each.levelno > logging.INFO]) == (1, [])

    guard.raise_alarm("looping")
    eventually(lambda: "nobody was called" in caplog.text)
    assert guard.state == "pause"
    feed.publish("pause")
    eventually(lambda: guard.epoch == 1)
    feed.publish("run")
    assert guard.wait_until_running(timeout=30)


def test_a_fake_guard_lists_its_alarms_and_is_resumed_like_any_pause():
    (guard := FakeGuard()).alarm_tool()("looping")
    assert (guard.alarms, guard.state) == (["looping"], "pause")
    guard.resume()
    assert guard.state == "run"
