"""HTTP on real sockets, in front of a stand-in for Django."""

import asyncio
import itertools
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
import uvloop
from django.http import HttpResponse, StreamingHttpResponse

from fleetcontrol.front import connections, pools
from fleetcontrol.front.callers import Callers
from fleetcontrol.front.http import Paths
from tests.needs import eventually


def site(environ, start_response):
    path = environ["PATH_INFO"]
    if path == "/endless":
        response = StreamingHttpResponse(itertools.repeat(b"more" * 10_000))
        response.close = site.closed.set
    elif path in ("/parts", "/sized", "/broken"):
        parts = (b"%d" % (10 // n) for n in (1, 2, 0 if path == "/broken" else 5))
        response = StreamingHttpResponse(parts, headers={"Content-Length": "4"} if path == "/sized" else {})
    elif path == "/unchanged":
        response = StreamingHttpResponse([], status=304)
    else:
        shown = [environ.get("HTTP_X_SAID", ""), environ["QUERY_STRING"]]
        response = HttpResponse("|".join(shown).encode() + b"|" + environ["wsgi.input"].read())
    response._resource_closers, response.close = [], vars(response).get("close", lambda: None)
    start_response("200 OK", list(response.items()))
    return response


@pytest.fixture
def served(monkeypatch):
    """`later(seconds)` moves its clock, and `send(bytes)` gives a new socket."""

    async def start():
        shared = connections.Connections(pools.Pool(Callers(), threads=1), Paths())
        return shared, await loop.create_server(shared.accept, "127.0.0.1", 0)

    def send(data):
        (opened := sockets.enter_context(socket.create_connection(address, timeout=30))).sendall(data)
        return opened

    def later(seconds):
        clock.seconds += seconds
        loop.call_soon_threadsafe(shared.check_times)

    clock, site.closed = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds), threading.Event()
    monkeypatch.setattr(connections, "time", clock)
    monkeypatch.setattr(pools, "WSGIHandler", lambda: site)
    shared, server = (loop := uvloop.new_event_loop()).run_until_complete(start())
    address = server.sockets[0].getsockname()
    (thread := threading.Thread(target=loop.run_forever)).start()
    with ExitStack() as sockets, httpx.Client(base_url=f"http://127.0.0.1:{address[1]}", trust_env=False) as http:
        yield SimpleNamespace(send=send, later=later, shared=shared, http=http)
    eventually(lambda: not (shared.open or shared.answering))
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()


def to_the_end(opened):
    with opened.makefile("rb") as answer:
        return answer.read()


def test_one_connection_carries_whole_answers_downloads_and_heads_in_turn(served):
    asked = ["GET /parts", "GET /sized", "HEAD /parts", "HEAD /sized", "HEAD /", "GET /unchanged", "GET /?a=b"] * 20
    answers = [served.http.request(*line.split()) for line in asked]
    assert [answer.text for answer in answers] == ["1052", "1052", "", "", "", "", "|a=b|"] * 20
    assert len({id(answer.extensions["network_stream"]) for answer in answers}) == 1


@pytest.mark.parametrize(
    ("framing", "body"),
    [
        (b"Content-Length: 4", b"body"),
        (b"Transfer-Encoding: chunked", b"1\r\nb\r\n3\r\nody\r\n0\r\n\r\n"),
        (b"Expect: 100-continue\r\nContent-Length: 4", b"body"),
        (b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nContent-Length: 4", b"body"),
    ],
)
def test_a_body_arrives_however_it_is_framed_and_split(served, framing, body):
    request = b"POST / HTTP/1.1\r\nx-SAID: a\r\nX-Said: b\r\nX_Said: forged\r\n%b\r\n\r\n%b" % (framing, body)
    for cut in (len(request), len(request) - len(body), 7):
        opened, answer = served.send(request[:cut]), b""
        if cut > 7 and b"Expect" in framing:
            assert opened.recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        opened.sendall(request[cut:])
        while not answer.endswith(b"|body"):
            answer += opened.recv(1000) or pytest.fail(repr(answer))
        assert answer.endswith(b"\r\n\r\na,b||body")


def test_an_old_client_gets_a_download_with_no_chunks_and_then_the_end(served):
    assert to_the_end(served.send(b"GET /parts HTTP/1.0\r\n\r\n")).endswith(b"connection: close\r\n\r\n1052")


def test_an_address_may_be_sent_as_it_was_typed(served):
    assert to_the_end(served.send("GET /é?name=é HTTP/1.0\r\n\r\n".encode())).endswith(b"|name=%C3%A9|")


def test_the_gate_is_answered_without_the_body_that_a_proxy_only_announces(served):
    assert to_the_end(served.send(b"POST /api/v1/gate/x HTTP/1.1\r\nContent-Length: 9\r\n\r\n")).startswith(
        b"HTTP/1.1 200"
    )


def test_of_two_requests_at_once_the_first_is_answered_and_the_client_is_told_to_ask_again(served):
    answer = to_the_end(served.send(b"GET /?first HTTP/1.1\r\n\r\nGET /?second HTTP/1.1\r\n\r\n"))
    assert answer.endswith(b"connection: close\r\n\r\n|first|")


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"GET / HTTP/1.1\r\nX: %b\r\n\r\n" % (b"x" * 70_000), 431),
        (b"GET / HTTP/1.1\r\n%b\r\n" % (b"X: x\r\n" * 201), 431),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: %b" % (b"x" * 70_000), 431),
        (b"POST / HTTP/1.1\r\nContent-Length: 2000000\r\n\r\n" + b"x" * 2_000_000, 413),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400),
        (b"\x16\x03\x01", 400),
    ],
    ids=["long header", "many headers", "long trailer", "large body", "two lengths", "tunnel", "TLS"],
)
def test_a_bad_request_is_told_why_and_holds_nothing(served, request_, status):
    room, answer = served.shared.room, to_the_end(served.send(request_))
    assert (int(answer.split()[1]), b'{"detail":' in answer, served.shared.room) == (status, True, room)


def test_a_slow_body_is_refused_after_ten_seconds_and_an_idle_connection_lasts_over_a_minute(served):
    room, idle = served.shared.room, served.send(b"")
    slow = served.send(b"POST / HTTP/1.1\r\nContent-Length: 50000\r\n\r\n" + b"x" * 40_000)
    eventually(lambda: served.shared.room == room - 40_000)
    served.later(11)
    assert (to_the_end(slow).split()[1], served.shared.room) == (b"408", room)
    served.later(55)
    eventually(lambda: len(served.shared.open) == 1)
    served.later(10)
    assert to_the_end(idle) == b""


def test_a_download_that_fails_does_not_look_whole(served):
    with pytest.raises(httpx.TransportError):
        served.http.get("/broken")


@pytest.mark.parametrize("reader", ["leaves", "stalls"])
def test_a_download_gives_its_thread_back_when_its_reader(served, reader):
    opened = served.send(b"GET /endless HTTP/1.1\r\n\r\n")
    assert opened.recv(12) == b"HTTP/1.1 200"
    if reader == "leaves":
        opened.close()
    eventually(lambda: site.closed.is_set() or (reader == "stalls" and served.later(61)))
    assert served.http.get("/").is_success


def test_a_crowd_of_new_connections_is_taken_in_a_few_turns_of_the_loop():
    async def turns_to_accept(crowd):
        shared, turns = connections.Connections(None, Paths()), 0
        with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as sockets:
            await shared.listen(listener)
            for _ in range(crowd):
                sockets.enter_context(socket.create_connection(address := listener.getsockname()))
            while len(shared.open) < crowd and turns < crowd:
                turns += 1
                await asyncio.sleep(0)
            await shared.close(0)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
        return turns

    assert uvloop.run(turns_to_accept(100)) < 10
