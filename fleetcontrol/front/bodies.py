"""Reading a body whole before any thread is given to its request."""

import asyncio

from django.conf import settings

from fleetcontrol.api.parsing import too_large
from fleetcontrol.front.http import Receive
from fleetcontrol.refusals import Invalid, TooSlow

PATIENCE_SECONDS = 10
# A client that is still sending when the connection closes may never see the refusal.
_DISCARDED_AT_MOST = 16 * 1024 * 1024


async def read_body(receive: Receive) -> bytes:
    chunks, size, more = [], 0, True
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while more and size <= _DISCARDED_AT_MOST:
                message = await receive()
                if message["type"] != "http.request":
                    raise Invalid("The connection closed before the body had arrived.")
                size, more = size + len(message.get("body", b"")), message.get("more_body", False)
                if size <= settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
                    chunks.append(message.get("body", b""))
    except TimeoutError:
        raise TooSlow(f"A request's body must arrive within {PATIENCE_SECONDS} seconds.") from None
    if size > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
        raise too_large()
    return b"".join(chunks)
