"""Reading a body whole before any thread is given to its request."""

import asyncio

from django.conf import settings

from fleetcontrol.api.parsing import too_large
from fleetcontrol.front.alarms import Alarms
from fleetcontrol.front.http import Receive
from fleetcontrol.refusals import Invalid, TooSlow

PATIENCE_SECONDS = 10
# A client that is still sending when the connection closes may never see the refusal.
_DISCARDED_AT_MOST = 16 * 1024 * 1024


async def read_body(receive: Receive, alarms: Alarms) -> bytes:
    chunks, size, more, largest = [], 0, True, settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    task = asyncio.current_task()
    assert task
    due = alarms.call(task.cancel, after=PATIENCE_SECONDS)
    try:
        while more and size <= _DISCARDED_AT_MOST:
            message = await receive()
            if message["type"] != "http.request":
                raise Invalid("The connection closed before the body had arrived.")
            size, more = size + len(message.get("body", b"")), message.get("more_body", False)
            if size <= largest:
                chunks.append(message.get("body", b""))
    except asyncio.CancelledError:
        if task.cancel in due or task.uncancel():
            raise
        raise TooSlow(f"A request's body must arrive within {PATIENCE_SECONDS} seconds.") from None
    finally:
        due.discard(task.cancel)
    if size > largest:
        raise too_large()
    return b"".join(chunks)
