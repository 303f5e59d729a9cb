"""A real gateway, between clients and a provider that send damaged HTTP."""

from contextlib import suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bad_input import values
from tests.bad_input.depth import TALLY, examples
from tests.gateway.conftest import CHAT, PROMPT, halt
from tests.gateway.process import KEYS, Agent, Gateway, routes_to
from tests.gateway.provider import CLOSE, STREAM, Provider, chat, chunk, whole
from tests.needs import eventually

HEADERS = ["", "Expect: 100-continue\r\n", "Transfer-Encoding: chunked\r\n", "Connection: upgrade\r\nUpgrade: h2c\r\n"]


@pytest.fixture(scope="module")
def provider():
    with Provider() as running:
        yield running


@pytest.fixture(scope="module")
def agents(targets, provider):
    """One that runs, and one that is stopped."""
    server = targets("on").server
    with Gateway(server, scope := server.scope(), routes_to(provider)) as gateway:
        running, stopped = (Agent(server, f"{scope}/{name}", gateway) for name in ("running", "stopped"))
        halt(stopped, "stop")
        yield running, stopped


def check_unharmed(agent, provider):
    eventually(lambda: not agent.gateway.metric("open"))
    provider.reset()
    assert (agent.call(CHAT, PROMPT).status_code, "Traceback" in agent.gateway.log) == (200, False), agent.gateway.log


def test_no_request_breaks_it_or_gets_a_stopped_agent_through(agents, provider):
    @examples(12, 400)
    @given(
        st.sampled_from(agents), st.sampled_from([CHAT, "/web/a?b=c", "/tasks"]), st.sampled_from(HEADERS), st.data()
    )
    def check(agent, path, header, data):
        TALLY["gateway: requests on a socket"] += 1
        provider.script(whole({}))
        request = agent.request(path, PROMPT, headers=f"X-Agent: {agents.index(agent)}\r\n{header}")
        with agent.gateway.connect(data.draw(values.damaged(request))) as connection:
            connection.settimeout(0.05)  # A request that was cut short gets no answer.
            with suppress(TimeoutError, ConnectionResetError):
                assert not connection.recv(65536).startswith(b"HTTP/1.1 500"), agent.gateway.log

    check()
    assert "1" not in {asked.headers.get("x-agent") for asked in provider.asked}
    assert not any(agents[0].key in str(asked.headers) for asked in provider.asked)
    check_unharmed(agents[0], provider)


def test_no_answer_breaks_it_or_shows_the_providers_key(agents, provider):
    answer, stream = chat({"model": KEYS["openai"]})
    replies = [
        whole(answer),
        whole({"error": KEYS["openai"]}, 401, b"X-Key: %b\r\n" % KEYS["openai"].encode()),
        STREAM + b"".join(map(chunk, [*stream, b""])),
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + b"".join(stream),
    ]

    @examples(12, 400)
    @given(st.sampled_from(replies).flatmap(values.damaged))
    def check(reply):
        TALLY["gateway: answers on a socket"] += 1
        provider.reset()
        provider.script(reply, CLOSE)
        seen = b""
        with suppress(httpx.RemoteProtocolError, httpx.ReadError), agents[0].stream(CHAT, PROMPT) as answered:
            seen += repr(answered.headers.raw).encode()
            for piece in answered.iter_raw():
                seen += piece
        assert KEYS["openai"].encode() not in seen

    check()
    check_unharmed(agents[0], provider)
