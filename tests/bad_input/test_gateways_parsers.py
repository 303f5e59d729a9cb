"""What the gateway reads of requests, answers and its settings, in this process."""

import json
import os
import re
from contextlib import suppress
from unittest.mock import patch
from urllib.parse import unquote

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcontrol.gateway import apis, events, usage
from fleetcontrol.gateway.refusals import Refusal
from fleetcontrol.gateway.settings import KEY_HEADERS, Route, read_settings
from tests.bad_input import values
from tests.bad_input.depth import TALLY, examples
from tests.gateway import provider

ASKED = {"model": "gpt-5", "stream": True, "stream_options": {"include_usage": True}, "max_tokens": 9, "prompt": "Hi."}
ASKED |= {"tools": [{"type": "function", "name": "look"}], "background": False}
TOOL_CALL = {"name": "refund", "arguments": {"order": 1}, "task": {}, "_meta": {"io.modelcontextprotocol/x": {}}}
USAGE = {"input_tokens": 90, "output_tokens": 9, "cache_read_input_tokens": 5, "promptTokenCount": 90, "speed": "fast"}
USAGE |= {"input_tokens_details": {"cached_tokens": 5, "audio_tokens": 2}, "iterations": [{"input_tokens": 3}]}
USAGE |= {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 2}], "total_input_tokens": 90}


def batch(asked):
    return {"id": "batch_1", "name": "batches/1", "status": "validating", "done": False}, []


def task(asked):
    return {"id": 1, "result": {"task": {"taskId": "t", "status": "working"}, "tools": [{"name": "refund"}]}}, []


APIS = [
    ("openai", b"/v1/chat/completions", provider.chat),
    ("openai", b"/v1/responses", provider.responses),
    ("openai", b"/v1/embeddings", provider.chat),
    ("openai", b"/v1/batches", batch),
    ("anthropic", b"/v1/messages", provider.messages),
    ("gemini", b"/v1beta/models/gemini-2.5-pro:streamGenerateContent", provider.generate_content),
    ("gemini", b"/v1beta/interactions", provider.interactions),
    ("mcp", b"", task),
]
ROUTES = {kind: Route(kind, kind, httpx.URL("http://host.invalid/base"), "", "x-key", ()) for kind in KEY_HEADERS}


def call_of(kind, path):
    target = apis.find_target(ROUTES[kind], b"POST", path)
    return target.api(target)


def request_for(kind):
    return {"id": 1, "method": "tools/call", "params": TOOL_CALL} if kind == "mcp" else ASKED


@examples(30, 1500)
@given(st.lists(st.sampled_from([b"data: a", b"data:", b"event: b", b":", b"\n", b"\r", b"\r\n", b"\xff"])), st.data())
def test_a_stream_loses_no_byte_and_gives_the_same_data_however_it_arrives(pieces, data):
    TALLY["gateway: streams of events"] += 1
    stream = b"".join(pieces)
    cut = data.draw(st.integers(0, len(stream)))
    first, rest = events.split(stream[:cut])
    second, rest = events.split(rest + stream[cut:])
    assert (b"".join([*first, *second, rest]), events.has_end(rest)) == (stream, False)
    whole = re.sub(rb"\r\n?", b"\n", stream).split(b"\n\n")[:-1]
    assert [*filter(None, map(events.data_of, first + second))] == [*filter(None, map(events.data_of, whole))]


@examples(30, 1500)
@given(
    st.sampled_from(sorted(ROUTES)),
    st.sampled_from([b"GET", b"POST", b"DELETE", b"TRACE"]),
    values.typed(
        "/", "/v1", "/chat/completions", "/messages", ".", "..", "%2e", "%2F", "%25", "%ff", ";", "/models/a:"
    ),
)
def test_a_path_is_refused_or_stays_under_its_route(kind, method, path):
    TALLY["gateway: paths"] += 1
    with suppress(Refusal):
        target = apis.find_target(ROUTES[kind], method, b"/" + path.encode(errors="surrogatepass"))
        assert re.fullmatch(rb"/base(/[!-~]*)?", target.path)
        assert ".." not in unquote(unquote(target.path.decode())).split("/")


@pytest.mark.parametrize(("kind", "path"), [each[:2] for each in APIS])
@examples(10, 300)
@given(data=st.data())
def test_a_request_is_refused_or_passed_on_whole_as_the_action_that_it_is(kind, path, data):
    TALLY["gateway: bodies of requests"] += 1
    call, body = call_of(kind, path), data.draw(values.bodies(request_for(kind)))
    try:
        sent = call.read_request(body, b"")
    except Refusal as refusal:
        assert refusal.response(kind, request_id=call.request_id).startswith(b"HTTP/1.1 400")  # noqa: PT017
        return
    if isinstance(call, apis.TextCall | apis.Mcp):
        asked, passed = (json.loads(each.decode(errors="replace"), parse_int=str) for each in (body, sent))
        assert asked | {"stream_options": 0} == passed | {"stream_options": 0}
        tools = asked.get("tools") if isinstance(asked.get("tools"), list) else []
        ours = all(isinstance(tool, dict) and tool.get("type", "function") == "function" for tool in tools)
        assert call.action.effect or (ours and asked.get("method") != "tools/call")


@pytest.mark.parametrize(("kind", "path", "answer_to"), APIS)
@examples(10, 300)
@given(data=st.data())
def test_any_answer_is_read_and_counted_as_no_less_than_nothing(kind, path, answer_to, data):
    TALLY["gateway: answers and their usage"] += 1
    call, totals, (answer, stream) = call_of(kind, path), usage.Totals(), answer_to(ASKED)
    call.read_request(json.dumps(request_for(kind)).encode(), b"")
    told = [json.loads(events.data_of(each)) for each in stream if b"[DONE]" not in each]
    told += [answer, answer | {"usage": data.draw(values.mutated(USAGE)), "service_tier": "flex"}]
    for each in data.draw(st.lists(st.sampled_from(told), min_size=1, max_size=3)):
        read = data.draw(st.sampled_from([call.read_event, call.read_answer]))
        read(data.draw(st.just(json.dumps(each).encode()) | values.bodies(each)))
    call.count(totals, whole=data.draw(st.booleans()), seconds=1)
    totals.settle()
    assert min(totals.input_tokens, totals.output_tokens, totals.usd) >= 0
    assert totals.usd or totals.unpriced or not call.metered
    assert kind == "mcp" or re.fullmatch(r"(\w[\w.=-]*)?", call.work_id)


VARIABLES = {"URL": "http://host.invalid", "TOKEN": "fcg_1", "ROUTE_A": "mcp+http://host.invalid", "KEY_A": "sk-secret"}
CHANGED = [*VARIABLES, "ROUTE_B", "HEADER_A", "ALLOW_A", "READ_ONLY_A", "HOLD_SECONDS", "LABELS", "WORKER_ID"]


@examples(30, 1500)
@given(
    st.sampled_from(CHANGED),
    st.sampled_from(["", "openai+http://", "http://"]),
    values.typed("host.invalid", "xn--", "[::1]", "99999", "sk-secret", *"[]:/@?#=+,%. é\"'"),
)
def test_a_setting_is_taken_or_refused_by_name_and_no_key_is_quoted(name, start, rest):
    TALLY["gateway: settings"] += 1
    value = os.fsdecode((start + rest).replace("\0", "").encode(errors="surrogatepass"))
    with patch.dict(os.environ, {f"FLEETCONTROL_{key}": each for key, each in (VARIABLES | {name: value}).items()}):
        try:
            routes = read_settings().routes.values()
        except ValueError as error:
            assert re.search("FLEETCONTROL_|worker id", str(error))  # noqa: PT017
            assert name != "KEY_A" or "sk-secret" not in str(error)  # noqa: PT017
        else:
            assert all(re.fullmatch(rb"([\w-]+: [ -~]+\r\n){2,3}", route.headers) for route in routes)
