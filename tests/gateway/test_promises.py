import gzip
import json
from urllib.parse import quote

from tests.gateway.conftest import CHAT, PROMPT, halt
from tests.gateway.process import KEYS, read_until
from tests.gateway.provider import STREAM, WAIT, Provider, chunk, whole
from tests.needs import eventually


def test_held_means_closed(agent, provider, gateway, impatient):
    """Of two gateways, one has a stream open, and then work at the provider."""
    provider.slow = True
    with gateway.connect(agent.request(CHAT, PROMPT | {"stream": True})) as stream:
        read_until(stream, b"Hello")
        agent.publish("pause")
        eventually(lambda: agent.verdict != "waiting")
        assert agent.verdict == "draining"
        provider.release()
        eventually(lambda: agent.verdict == "held")
    assert agent.call(CHAT, PROMPT, through=impatient).status_code == 503

    agent.resume()
    provider.ignores_cancelling = True
    batch = agent.call("/openai/v1/batches", {}).json()["id"]
    agent.publish("stop")
    eventually(lambda: agent.verdict != "waiting" and provider.asked[-1].method == "GET")
    assert (agent.verdict, provider.work[batch]) == ("draining", "in_progress")
    provider.work[batch] = "cancelled"
    eventually(lambda: agent.verdict == "held")
    asked = len(provider.asked)
    assert [agent.call(CHAT, PROMPT, through=each).status_code for each in (gateway, impatient)] == [400, 400]
    assert len(provider.asked) == asked


def test_keys_stay_home(agent, provider, gateway, control):
    """The provider echoes its key in every way, and redirects to another address."""
    key, heard = KEYS["openai"].encode(), []
    chunked = STREAM.replace(b"text/event-stream", b"text/plain")
    with Provider() as elsewhere:
        for reply in (
            [whole({"error": {"message": f"Incorrect API key: {KEYS['openai']}"}}, 401, b"X-Echo: %b\r\n" % key)],
            [whole(b"%b %b" % (key.replace(b"/", rb"\/"), quote(key, safe="").encode()), 400)],
            [whole(gzip.compress(b"<" + key + b">"), 500, b"Content-Encoding: gzip\r\n")],
            [STREAM, chunk(b"data: " + key[:9]), chunk(key[9:] + b"\n\ndata: [DONE]\n\n"), chunk(b"")],
            [whole(b"", 307, b"Location: %b/%b?key=%b\r\n" % (elsewhere.url.encode(), key, key))],
            [b"HTTP/1.1 401 %b\r\nContent-Length: 0\r\n\r\n" % key],
            [key + b"\r\n\r\n"],
        ):
            provider.script(*reply)
            answer = agent.call(CHAT, {**PROMPT, "user": "a private prompt"}, follow_redirects=True)
            heard.append(f"{answer.reason_phrase} {answer.headers.raw} {answer.text}")
        assert not elsewhere.asked

    provider.script(chunked, chunk(b"before " + key[:-3]), WAIT, chunk(key[-3:] + b" after"), chunk(b""))
    with agent.stream(CHAT, PROMPT) as answer:
        pieces = answer.iter_text()
        assert next(pieces) == "before "
        provider.release()
        assert "".join(pieces) == "*" * len(key) + " after"

    assert agent.call("/openai/v1/responses", {**PROMPT, "background": True, "input": "a private prompt"}).is_success
    stored = [(gateway.folder / "state/gateway.json").read_text()]
    halt(agent, "stop")
    files = [path for folder in (gateway.folder, control.folder) for path in folder.rglob("*") if path.is_file()]
    stored += [path.read_bytes().decode("latin-1") for path in files]
    everything = " ".join([*heard, *stored, gateway.http.get("/metrics").text, json.dumps(control.get("/audit"))])
    assert [text for text in ("real-openai-key", "a private prompt", agent.key) if text in everything] == []
    assert "Incorrect API key: ****" in heard[0]
    assert all(asked.headers["authorization"] == f"Bearer {KEYS['openai']}" for asked in provider.asked)
