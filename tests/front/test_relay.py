import asyncio
import itertools
import threading

import pytest
from django.http import StreamingHttpResponse

from fleetcontrol.front import handoff, relay
from fleetcontrol.front.http import Call
from fleetcontrol.refusals import Unavailable

SCOPE = {"type": "http", "http_version": "1.1", "method": "GET", "path": "/", "query_string": b"", "headers": []}


@pytest.mark.parametrize("reader", ["leaves", "fails", "stalls"])
def test_a_download_gives_its_thread_back_when_its_reader(monkeypatch, reader):
    closed, sent = threading.Event(), itertools.count()

    def endless(environ, start_response):
        start_response("200 OK", [])
        response = StreamingHttpResponse(itertools.repeat(b"more"))
        response.close = closed.set
        return response

    async def send(message):
        if next(sent) > 20 and reader != "leaves":
            await asyncio.sleep(60 if reader == "stalls" else 0)
            raise OSError

    async def receive():
        await asyncio.sleep(0 if reader == "leaves" else 60)
        return {"type": "http.disconnect"}

    monkeypatch.setattr(handoff, "WSGIHandler", lambda: endless)
    monkeypatch.setattr(relay, "STALL_SECONDS", 0.1)
    asyncio.run(asyncio.wait_for(handoff.Handoff(threads=1)(Call(SCOPE, receive=receive), send), 30))
    assert closed.is_set()


def test_a_pool_with_too_many_waiting_refuses_more_until_it_has_room(monkeypatch):
    go_on = threading.Event()

    def slow(environ, start_response):
        go_on.wait(30)
        start_response("200 OK", [])
        return StreamingHttpResponse([b"done"])

    async def crowd():
        pool, send = handoff.Handoff(threads=1, waiting=1), asyncio.Queue().put
        admitted = asyncio.gather(pool(Call(SCOPE), send), pool(Call(SCOPE), send))
        await asyncio.sleep(0)
        with pytest.raises(Unavailable):
            await pool(Call(SCOPE), send)
        go_on.set()
        await admitted
        await pool(Call(SCOPE), send)

    monkeypatch.setattr(handoff, "WSGIHandler", lambda: slow)
    asyncio.run(crowd())
