"""Keys, routes and bad input."""

import gzip
import json
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest

from fleetcontrol.gateway.agents import MOST_WAITING
from tests.gateway import provider as stand_in
from tests.gateway.conftest import CHAT, PROMPT, halt
from tests.gateway.process import KEYS, answer_on, read_until
from tests.gateway.provider import CLOSE, STREAM, WAIT, chunk, event, whole
from tests.needs import eventually


@pytest.mark.parametrize("place", ["Authorization: Bearer {}", "x-api-key: {}", "X-Goog-Api-Key: {} ", "?key={}"])
def test_the_agents_key_is_taken_wherever_an_sdk_puts_it_and_is_never_passed_on(place, caller, provider, gateway):
    place = place.format(caller.key)
    query, header = (f"{place}&page=2", "X-Other: 1") if place[0] == "?" else ("?page=2", place)
    request = (
        f"GET /web/a%20b{query} HTTP/1.1\r\n{header}\r\nX-Copy: {caller.key}\r\napi-key: mine\r\nX-Kept: 1\r\n\r\n"
    )
    with gateway.connect(request.encode()) as connection:
        assert answer_on(connection) == (200, '{"path": "/site/a%20b?page=2"}')
    [asked] = provider.asked
    assert (asked.headers["authorization"], asked.headers["x-kept"]) == (f"Bearer {KEYS['web']}", "1")
    assert (caller.key in repr(asked), "api-key" in asked.headers) == (False, False)


@pytest.mark.parametrize(
    ("path", "reached"),
    [
        ("/OpenAI//v1/chat/completions", "/v1/chat/completions"),
        ("/versioned/v1/chat/completions", "/v1/chat/completions"),
        ("/versioned/chat/completions", "/v1/chat/completions"),
        ("/openai/v1/fine_tuning/jobs", "/v1/fine_tuning/jobs"),
    ],
)
def test_a_base_url_works_as_people_type_it_and_so_does_a_path_that_the_operator_allows(
    path, reached, caller, provider
):
    assert (caller.call(path, PROMPT).status_code, provider.asked[0].path) == (200, reached)


def test_an_error_has_the_shape_of_its_provider_with_the_reason_and_the_epoch(agent):
    epoch = halt(agent, "stop")
    message = f"fleetcontrol: This agent is stopped at epoch {epoch}: the budget is gone"
    paths = [CHAT, "/anthropic/v1/messages", "/gemini/v1beta/models/m:generateContent", "/tasks", "/web/"]
    answers = [agent.call(path, {"id": 7, "method": "tools/call"}) for path in paths]
    assert [answer.status_code for answer in answers] == [400, 400, 400, 403, 403]
    for answer in answers:
        said = answer.json()["error"]["message"], answer.headers["Fleetcontrol-Epoch"], answer.headers["x-should-retry"]
        assert said == (message, str(epoch), "false")
    openai, anthropic, gemini, mcp, _ = (answer.json() for answer in answers)
    assert (openai["error"]["code"], anthropic["type"], mcp["id"]) == ("fleetcontrol_stopped", "error", 7)
    assert (gemini["error"]["code"], gemini["error"]["status"]) == (400, "FAILED_PRECONDITION")


def test_a_key_opens_only_its_own_routes(new_agent, provider):
    agent = new_agent(routes=["Web"])
    assert [agent.call(path, PROMPT).status_code for path in ("/web/", CHAT)] == [200, 403]
    assert "/web." in agent.call("/wbe/").json()["error"]["message"]
    assert len(provider.asked) == 1


@pytest.mark.parametrize("key", [None, "sk-of-my-own", "fca_unknown"])
def test_an_unknown_key_is_401_and_is_told_of_no_route(key, gateway, provider):
    answer = gateway.http.get("/web/" if key else "/none/", headers={"x-api-key": key} if key else {})
    assert (answer.status_code, "starts with fca_" in answer.text, provider.asked) == (401, True, [])


def test_a_rotated_key_works_until_its_overlap_ends_and_a_revoked_one_is_cut(agent, provider, gateway, control):
    batch = agent.call("/openai/v1/batches", {}).json()["id"]
    provider.slow, request = True, agent.request(CHAT, PROMPT | {"stream": True})

    def hung_up():
        return [asked.hung_up for asked in provider.asked if asked.path.endswith("completions")]

    with gateway.connect(request) as old:
        read_until(old, b"Hello")
        new_key = control.post(f"/tokens/{agent.made['id']}/rotate", overlap_seconds=1)["token"]
        with gateway.connect(request.replace(agent.key.encode(), new_key.encode())) as new:
            read_until(new, b"Hello")
            read_until(old, b"revoked, or has expired")
            assert (agent.call(CHAT, PROMPT).status_code, hung_up()[1], provider.work[batch]) == (
                401,
                False,
                "in_progress",
            )
            assert control.call("DELETE", f"/tokens/{agent.made['id']}").is_success
            read_until(new, b"revoked, or has expired")
    eventually(lambda: all(hung_up()) and provider.work[batch] == "cancelled" and not gateway.metric("open"))


BAD_REQUESTS = {
    "dots": ("/web/a/../../secret", b"", "", 400, "'..'"),
    "encoded dots": ("/web/%2E%2e/secret", b"", "", 400, "'..'"),
    "dots with a parameter": ("/web/..;/secret", b"", "", 400, "'..'"),
    "encoded slash": ("/openai/v1/files%2F..", b"", "", 400, "encoded slash"),
    "twice encoded slash": ("/web/a%252fb", b"", "", 400, "encoded slash"),
    "backslash": ("/web/a\\b", b"", "", 400, "backslash"),
    "encoded line break": ("/web/a%0d%0aX:y", b"", "", 400, "control character"),
    "absolute address": ("http://127.0.0.1:1/web/", b"", "", 404, "name of a route"),
    "long path": ("/web/" + "a" * 5000, b"", "", 414, "4,000"),
    "large header": ("/web/", b"", f"X-Large: {'a' * 70_000}\r\n", 431, "64 KB"),
    "endless header": ("/web/", b"", f"X-Large: {'a' * 3_000_000}", 431, "64 KB"),
    "many headers": ("/web/", b"", "A: 1\r\n" * 201, 431, "200 headers"),
    "two lengths": ("/web/", b"", "Transfer-Encoding: chunked\r\n", 400, "not valid HTTP"),
    "half an object": (CHAT, b'{"model": "gpt', "", 400, "one JSON object"),
    "an array": (CHAT, b"[]", "", 400, "one JSON object"),
    "deep nesting": (CHAT, b'{"messages":' + b"[" * 200_000, "", 400, "one JSON object"),
    "not UTF-8": (CHAT, b'{"stream": true, "\xff": 1, "model": "\xff"}', "", 400, "one JSON object"),
    "compressed": (CHAT, gzip.compress(b"{}"), "Content-Encoding: gzip\r\n", 415, "uncompressed"),
    "a batch of MCP calls": ("/tasks", b'[{"method": "tools/call"}]', "", 400, "one JSON object"),
    "a WebSocket": ("/openai/v1/responses", b"", "Connection: Upgrade\r\nUpgrade: websocket\r\n", 426, "WebSocket"),
    "a body for a page": ("/metrics", b"x", "Connection: Upgrade\r\nUpgrade: h2c\r\n", 400, "takes no body"),
    "credentials": ("/openai/v1/realtime/client_secrets", b"{}", "", 403, "FLEETCONTROL_ALLOW_OPENAI"),
    "a session": ("/anthropic/v1/sessions", b"{}", "", 403, "FLEETCONTROL_ALLOW_ANTHROPIC"),
    "tuning": ("/gemini/v1beta/tunedModels", b"{}", "", 403, "FLEETCONTROL_ALLOW_GEMINI"),
    "another method": ("/gemini/v1beta/files?%24httpMethod=POST", b"", "", 400, "override"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_told_why_and_reaches_no_provider(case, caller, provider, gateway):
    path, body, headers, status, cause = BAD_REQUESTS[case]
    with gateway.connect(caller.request(path, body, headers=headers)) as connection:
        answer = answer_on(connection)
    assert (answer[0], cause in json.loads(answer[1])["error"]["message"], provider.asked) == (status, True, [])


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [(b"Length: 0", b"Length: 100000001", 413), (b"HTTP/1.1", b"HTTP/1.0", 505), (b"POST", b"TRACE", 405)],
)
def test_a_request_that_cannot_be_relayed_is_refused_before_its_body(old, new, status, caller, gateway):
    with gateway.connect(caller.request("/web/").replace(old, new)) as connection:
        assert answer_on(connection)[0] == status


def test_a_body_of_no_stated_length_is_refused_at_the_limit(caller, provider):
    answer = caller.call("/web/", content=(b"x" * 10**6 for _ in range(101)))
    assert (answer.status_code, provider.asked) == (413, [])


def test_a_prompt_with_large_images_passes_unchanged(caller, provider):
    body = json.dumps(PROMPT | {"images": ["QUJD" * 2_000_000] * 4, "half an emoji": "\ud83d"}).encode()
    assert (caller.call(CHAT, content=body).status_code, provider.asked[0].body == body) == (200, True)


def test_javas_offer_of_http_2_and_curls_expect_are_served_on_one_connection(caller, gateway, provider):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    with gateway.connect(caller.request(CHAT, PROMPT, headers=offer)) as connection:
        assert (answer_on(connection)[0], provider.asked[0].json) == (200, PROMPT)
        connection.sendall(caller.request("/web/", b"body", headers="Expect: 100-continue\r\n")[:-4])
        read_until(connection, b"100 Continue\r\n\r\n")
        connection.sendall(b"body" + caller.request("/web/pipelined"))
        assert (answer_on(connection)[0], connection.recv(1)) == (200, b"")
    assert [asked.path for asked in provider.asked[1:]] == ["/site/"]


def test_slow_and_silent_clients_and_a_provider_that_hangs_are_given_up_on(caller, provider, impatient):
    request, endless = caller.request(CHAT, PROMPT), chunk(b"data: %b\n\n" % (b"x" * 100_000))
    with ExitStack() as stack:
        silent, half_a_head, half_a_body = (stack.enter_context(impatient.connect(request[:n])) for n in (0, 20, -5))
        waiting = []
        for reply in ([WAIT], [STREAM, chunk(b"data: {}\n\n"), WAIT], [STREAM, *[endless] * 500, WAIT]):
            provider.script(*reply)
            waiting.append(stack.enter_context(impatient.connect(request)))
            eventually(lambda: len(provider.asked) == len(waiting))
        unanswered, stalled, _never_read = waiting
        assert [answer_on(each)[0] for each in (half_a_head, half_a_body, unanswered)] == [408, 408, 504]
        read_until(stalled, b"has sent nothing for 1 s")
        assert silent.recv(1) == b""
        eventually(lambda: not impatient.metric("open"))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ([CLOSE], "closed the connection"),
        ([b"hello\r\n\r\n"], "not HTTP"),
        ([b"HTTP/1.1 200 OK\r\nX: " + b"a" * 1_000_000, WAIT], "headers are too large"),
        ([whole(b"", 301, b"Location: /moved\r\n")], "redirects to /moved"),
        ([whole(b"x", 200, b"Content-Encoding: br\r\n")], "compressed"),
        ([whole(gzip.compress(bytes(33_000_000)), 200, b"Content-Encoding: gzip\r\n")], "too large"),
    ],
    ids=["closes", "garbage", "endless header", "redirect", "brotli", "bomb"],
)
def test_a_provider_that_misbehaves_is_a_502_that_says_how(reply, cause, caller, provider):
    provider.script(*reply)
    answer = caller.call(CHAT, PROMPT)
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (502, True)


def test_a_provider_that_is_down_is_named_and_may_be_retried(caller):
    answer = caller.call("/down/v1/chat/completions", PROMPT)
    assert (answer.status_code, answer.headers["Retry-After"]) == (502, "1")
    assert "route down: Connection refused" in answer.text


def test_half_an_answer_that_is_no_stream_is_broken_off(caller, provider):
    provider.script(whole({"choices": []})[:-3], WAIT, CLOSE)
    with caller.stream(CHAT, PROMPT) as answer:
        provider.release()
        with pytest.raises(httpx.RemoteProtocolError):
            answer.read()


def test_a_providers_second_answer_never_reaches_the_next_request(caller, provider):
    provider.script(whole(b"first") + whole(b"stray")[:-2])
    assert caller.call("/web/").text == "first"
    assert caller.call("/web/", method="HEAD").status_code == 200
    assert caller.call("/web/next").json() == {"path": "/site/next"}


@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("/anthropic/v1/messages", stand_in.messages),
        ("/gemini/v1/models/m:streamGenerateContent", stand_in.generate_content),
    ],
)
def test_a_stream_that_breaks_at_any_byte_is_whole_events_and_then_an_error(path, api, caller, provider, gateway):
    first, second, *_ = api(PROMPT)[1]
    for length in range(len(second)):
        provider.script(STREAM + chunk(first + second[:length]) + chunk(b""))
        with gateway.connect(caller.request(path, PROMPT)) as connection:
            body = read_until(connection, b"fleetcontrol: ").partition(b"\r\n\r\n")[2]
        assert (first in body, body.endswith(b"0\r\n\r\n")) == (True, False)
        # A lone carriage return ends a line too, so the last byte of Gemini's blank line adds nothing.
        assert (b" from" in body) == (second[length:] == b"\n" and second.endswith(b"\r\n"))


def test_waiting_is_bounded_and_a_client_that_has_left_is_not_passed_on(agent, caller, provider, gateway):
    halt(agent, "pause")
    with ExitStack() as stack:
        held = [stack.enter_context(gateway.connect(agent.request("/web/"))) for _ in range(MOST_WAITING)]
        eventually(lambda: gateway.metric("waiting") == MOST_WAITING)
        one_more = agent.call("/web/")
        assert (one_more.status_code, one_more.headers["Retry-After"], "budget" in one_more.text) == (503, "5", True)
        assert caller.call("/web/other").is_success
        for connection in held[1:]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        eventually(lambda: gateway.metric("waiting") == 1)
        agent.resume()
        assert answer_on(held[0])[0] == 200
    assert [asked.path for asked in provider.asked] == ["/site/other", "/site/"]


def test_the_bodies_of_one_agent_take_bounded_memory_and_none_of_anothers(agent, caller, gateway):
    eventually(lambda: agent.call("/web/").is_success)
    head, part = agent.request("/web/").replace(b"Length: 0", b"Length: 99000000"), bytes(90_000_000)
    with ExitStack() as stack:
        uploads = [stack.enter_context(gateway.connect(head)) for _ in range(3)]
        for upload in uploads:
            upload.sendall(part)
        assert answer_on(uploads[-1])[0] == 429
        assert caller.call("/web/", content=b"small").is_success
    eventually(lambda: agent.call("/web/", content=part[:80_000_000]).is_success)


def test_a_flood_of_silent_connections_closes_the_oldest_and_no_request(agent, impatient, provider):
    provider.script(STREAM, chunk(b"data: first\n\n"), WAIT)
    with ExitStack() as stack:
        listening = stack.enter_context(impatient.connect(agent.request("/tasks", method="GET")))
        read_until(listening, b"first")
        silent = [stack.enter_context(impatient.connect()) for _ in range(150)]
        assert answer_on(silent[0])[0] == 503
        assert (agent.call("/down/v1/files", through=impatient).status_code, provider.asked[0].hung_up) == (502, False)


def test_a_stream_of_several_answers_is_whole_only_when_each_has_ended(caller, provider):
    def part(index, ending=None):
        return chunk(event({"choices": [{"index": index, "delta": {"content": "a"}, "finish_reason": ending}]}))

    provider.script(STREAM, part(0), part(1), part(0, "stop"), part(1, "stop"), chunk(b""))
    with caller.stream(CHAT, PROMPT) as whole_stream:
        assert b"fleetcontrol" not in whole_stream.read()
    provider.script(STREAM, part(0), part(1), part(0, "stop"), chunk(b""))
    with pytest.raises(httpx.RemoteProtocolError), caller.stream(CHAT, PROMPT) as half:
        half.read()
