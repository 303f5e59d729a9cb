import re
from decimal import Decimal
from types import SimpleNamespace

import httpx
import pytest
from genai_prices.data_snapshot import get_snapshot

from fleetcontrol.gateway import link, usage
from fleetcontrol.gateway.settings import Route
from tests.gateway.conftest import CHAT, PROMPT
from tests.gateway.process import read_until
from tests.gateway.provider import whole
from tests.needs import eventually

FIGURES = ("input_tokens", "output_tokens", "usd", "unpriced")


@pytest.fixture
def used(gateway):
    """What has been used since the test began, once nothing is open."""

    def read():
        eventually(lambda: not gateway.metric("open"))
        return [gateway.metric(name) for name in FIGURES]

    before = read()
    return lambda: [round(now - then, 6) for now, then in zip(read(), before, strict=True)]


def test_the_usage_chunk_is_asked_for_and_reaches_only_an_agent_that_wanted_it(caller, provider, used):
    options = [{"include_obfuscation": False}, {"include_usage": True}]
    answers = [caller.call(CHAT, PROMPT | {"stream": True, "stream_options": each}).text for each in options]
    assert ["prompt_tokens" in answer for answer in answers] == [False, True]
    assert provider.asked[0].json == PROMPT | {"stream": True, "stream_options": options[0] | options[1]}
    assert used() == [2000, 400, 0.0065, 0]


@pytest.mark.parametrize("stream", [True, False], ids=["in a stream", "before any answer"])
def test_a_hang_up_ends_the_call_upstream_and_what_it_used_is_estimated(stream, caller, provider, gateway, used):
    provider.slow, prompt = True, {"model": "gpt-5", "messages": "four " * 2000, "image": "QUJD" * 500_000}
    with gateway.connect(caller.request(CHAT, prompt | {"stream": stream, "max_tokens": 2})) as connection:
        read_until(connection, b"from") if stream else eventually(lambda: provider.asked)
    eventually(lambda: provider.asked[0].hung_up)
    tokens_in, tokens_out, usd, unpriced = used()
    assert (tokens_in, unpriced) == (pytest.approx(2500 + usage.TOKENS_AN_ATTACHMENT, rel=0.02), 0)
    assert tokens_out == 2 if stream else tokens_out <= 2
    assert usd == pytest.approx((tokens_in * 1.25 + tokens_out * 10) / 10**6, abs=2e-6)


def test_a_hang_up_keeps_the_counts_that_the_provider_had_told(caller, provider, gateway, used):
    provider.slow, asked = True, {"model": "claude-opus-4-6", "stream": True}
    with gateway.connect(caller.request("/anthropic/v1/messages", asked)) as connection:
        read_until(connection, b"Hello")
    assert used()[:2] == [1000, 2]


def test_cached_tokens_are_priced_as_such(caller, provider, used):
    counts = {"input_tokens": 100, "cache_read_input_tokens": 10_000, "cache_creation_input_tokens": 1000}
    provider.script(whole({"model": "claude-opus-4-6", "usage": counts | {"output_tokens": 10}}))
    caller.call("/anthropic/v1/messages", {})
    assert used() == [11_100, 10, (100 * 5 + 10_000 * 0.5 + 1000 * 6.25 + 10 * 25) / 10**6, 0]


def test_what_cannot_be_priced_is_unpriced_and_an_error_costs_nothing(caller, provider, used):
    caller.call(CHAT, PROMPT | {"model": "of-my-own"})
    caller.call("/openai/v1/audio/speech", {"model": "tts-1"})
    provider.script(whole({"error": {}}, 429))
    caller.call(CHAT, PROMPT)
    caller.call("/openai/v1/models", method="GET")
    assert used() == [1000, 200, 0, 2]


@pytest.mark.parametrize("garbage", [[1], "many", {"prompt_tokens": "9", "prompt_tokens_details": 4, "iterations": 3}])
def test_usage_that_is_garbage_costs_the_agent_no_answer(garbage, caller, provider):
    for path in (CHAT, "/anthropic/v1/messages", "/gemini/v1/models/m:generateContent", "/gemini/v1/interactions"):
        provider.script(whole(body := {"usage": garbage, "model": garbage, "status": garbage, "id": garbage}))
        assert caller.call(path, PROMPT).json() == body


def test_calls_that_are_priced_together_cost_what_they_would_apart():
    route = Route("anthropic", "anthropic", httpx.URL("http://127.0.0.1"), "", "", ())
    totals, rate = usage.Totals(), (route, "claude-sonnet-4-5", "")
    for tokens in [10_000] * 30 + [250_000, 10_000]:
        totals.add(rate, {"input_tokens": tokens})
    totals.add((*rate[:2], "batch"), {"input_tokens": 1_000_000})
    totals.settle()
    assert totals.usd == Decimal("0.31") * 3 + Decimal("0.25") * 6 + Decimal("1.5")
    starts = re.findall(
        r"Tier\(start=(\d+)", repr([each.prices for p in get_snapshot().providers for each in p.models])
    )
    assert min(map(int, starts)) >= usage.LONG_PROMPT


def test_reports_of_many_looping_agents_are_split_into_calls_that_the_server_takes():
    reports = [SimpleNamespace(id=number) for number in range(500)]
    news = {each.id: {"use": "x" * 5000} for each in reports}
    calls = link._in_calls(reports, news)
    assert [each for call in calls for each in call] == reports
    assert (len(calls), link._in_calls([], {})) == (5, [[]])
