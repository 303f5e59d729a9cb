import asyncio
import itertools
import threading

import pytest
from django.http import StreamingHttpResponse

from fleetcontrol.front import pools
from fleetcontrol.front.callers import Callers
from fleetcontrol.front.http import Call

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

    monkeypatch.setattr(pools, "WSGIHandler", lambda: endless)
    monkeypatch.setattr(pools, "STALL_SECONDS", 0.1)
    asyncio.run(asyncio.wait_for(pools.Pool(Callers(), threads=1)(Call(SCOPE, receive), send), 30))
    assert closed.is_set()
