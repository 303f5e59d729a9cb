"""What an unmodified agent meets, with each provider's real SDK."""

import gzip
from functools import partial

import pytest

from tests.gateway import provider as stand_in
from tests.gateway import sdks
from tests.gateway.conftest import halt
from tests.gateway.process import KEYS
from tests.gateway.provider import ANSWER, CLOSE, INPUT_TOKENS, OUTPUT_TOKENS, STREAM, WAIT, chunk
from tests.needs import eventually

# In dollars for a million tokens in and out, as each provider lists them.
PRICES = {"openai": (1.25, 10), "anthropic": (5, 25), "gemini": (0.3, 2.5)}
KINDS = {"chat": "openai", "responses": "openai", "messages": "anthropic"}
KEY_HEADERS = {"openai": "authorization", "anthropic": "x-api-key", "gemini": "x-goog-api-key"}


@pytest.fixture(scope="module")
def node():
    with (started := sdks.Node()).process:
        yield started
        started.process.kill()


class Sdk:
    def __init__(self, api, call):
        self.api, self.kind, self._call, self.heard = api, KINDS.get(api, "gemini"), call, ""

    def ask(self, agent, *, stream=False, retries=2, through=None):
        self.heard = ""
        for text in self._call((through or agent.gateway).url, agent.key, stream, retries):
            self.heard += text or ""
        return self.heard

    def fails(self, agent, match=None, **options):
        with pytest.raises(Exception, match=match) as failure:
            self.ask(agent, **options)
        # Those would be this test tripping over an event, and not the SDK raising.
        assert not isinstance(failure.value, AttributeError | LookupError | TypeError)


@pytest.fixture(params=[*sdks.PYTHON, *(f"node-{api}" for api in KINDS)])
def sdk(request):
    api = request.param.removeprefix("node-")
    return Sdk(api, sdks.PYTHON[api] if api == request.param else partial(request.getfixturevalue("node").call, api))


def reason_in_a_stream(sdk, reason):
    """Google's SDK yields an interaction's error as an event, and raises for the broken connection after it."""
    return None if sdk.api == "interactions" else reason


def test_a_call_passes_with_the_providers_key_and_its_tokens_and_cost_are_counted(sdk, caller, provider, gateway):
    figures = ("input_tokens", "output_tokens", "usd", "unpriced")
    before = [gateway.metric(name) for name in figures]
    assert [sdk.ask(caller), sdk.ask(caller, stream=True)] == [ANSWER, ANSWER]
    for asked in provider.asked:
        assert asked.headers[KEY_HEADERS[sdk.kind]].removeprefix("Bearer ") == KEYS[sdk.kind]
        assert caller.key not in repr(asked)
    eventually(lambda: not gateway.metric("open"))
    cost = (INPUT_TOKENS * PRICES[sdk.kind][0] + OUTPUT_TOKENS * PRICES[sdk.kind][1]) / 10**6
    used = [gateway.metric(name) - earlier for name, earlier in zip(figures, before, strict=True)]
    assert used == pytest.approx([2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS, 2 * cost, 0])


def test_a_pause_loses_no_call_and_a_longer_one_fails_it_with_the_reason(sdk, agent, provider, impatient, background):
    provider.slow, under_way = True, background(sdk.ask, agent, stream=True)
    eventually(lambda: sdk.heard)
    epoch = agent.publish("pause")
    eventually(lambda: agent.verdict == "draining")
    provider.release()
    assert under_way.result() == ANSWER
    eventually(lambda: agent.verdict == "held")

    sdk.fails(agent, f"paused at epoch {epoch}: the budget is gone", retries=0, through=impatient)
    waiting = background(sdk.ask, agent)
    eventually(lambda: agent.gateway.metric("waiting"))
    assert len(provider.asked) == 1
    agent.resume()
    assert (waiting.result(), len(provider.asked)) == (ANSWER, 2)


def test_a_stop_cuts_a_stream_so_that_it_raises_and_lets_nothing_more_through(sdk, agent, provider, background):
    provider.slow, reason = True, r"stopped at epoch \d+: the budget is gone"
    cut = background(sdk.fails, agent, reason_in_a_stream(sdk, reason), stream=True)
    eventually(lambda: sdk.heard)
    halt(agent, "stop")
    cut.result()
    eventually(lambda: provider.asked[0].hung_up)
    errors = agent.gateway.metric("errors")
    sdk.fails(agent, reason)
    assert (agent.gateway.metric("errors") - errors, len(provider.asked)) == (1, 1), "it must not retry"


def test_half_a_stream_from_the_provider_raises_however_it_ends(sdk, caller, provider):
    first, second, *_ = getattr(stand_in, sdk.api)({"model": "any"})[1]
    compressed = STREAM.replace(b"\r\n\r\n", b"\r\nContent-Encoding: gzip\r\n\r\n")
    unframed = STREAM.replace(b"Transfer-Encoding: chunked\r\n", b"")
    for reply in (
        [STREAM, chunk(first + second), chunk(b"")],
        [STREAM, chunk(first + second[:-20]), CLOSE],
        [compressed, chunk(gzip.compress(first + second)[:-8]), chunk(b"")],
        [unframed, first + second[:-1], CLOSE],
    ):
        provider.script(*reply)
        sdk.fails(caller, reason_in_a_stream(sdk, "fleetcontrol: The provider"), stream=True, retries=0)


def test_a_stop_in_the_middle_of_an_event_of_a_compressed_stream_raises_with_the_reason(agent, provider, background):
    sdk, (first, second, *_) = Sdk("chat", sdks.chat), stand_in.chat({"model": "any"})[1]
    head = STREAM.replace(b"\r\n\r\n", b"\r\nContent-Encoding: gzip\r\n\r\n")
    provider.script(head, chunk(gzip.compress(first + second[:30])[:-8]), WAIT)
    cut = background(sdk.fails, agent, "the budget is gone", stream=True)
    eventually(lambda: sdk.heard)
    agent.publish("stop")
    cut.result()


def test_a_call_outlasts_the_hold_by_the_sdks_own_retry(agent, provider, impatient, background):
    halt(agent, "pause")
    errors = impatient.metric("errors")
    calls = [background(Sdk(api, sdks.PYTHON[api]).ask, agent, through=impatient) for api in ("chat", "messages")]
    eventually(lambda: impatient.metric("errors") == errors + 2)
    agent.resume()
    assert [call.result() for call in calls] == [ANSWER, ANSWER]
