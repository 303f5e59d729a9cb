"""Reading a body whole before any thread is given to its request."""

import asyncio

from django.conf import settings

from fleetcontrol.api.parsing import too_large
from fleetcontrol.front.alarms import Alarms
from fleetcontrol.front.http import Call, Receive
from fleetcontrol.refusals import Invalid, TooSlow, Unavailable

PATIENCE_SECONDS = 10
# A client that is still sending when the connection closes may never see the refusal.
_DISCARDED_AT_MOST = 16 * 1024 * 1024
# Any decision or plain acknowledgement is smaller, so no crowd of large bodies can keep one out.
_ALWAYS_TAKEN = 32 * 1024
_HELD_AT_MOST = 64 * 1024 * 1024


class Bodies:
    """Those that one process holds, from their first byte until they are answered."""

    def __init__(self, alarms: Alarms) -> None:
        self._alarms, self._held = alarms, 0

    async def read(self, call: Call, receive: Receive) -> None:
        """Fill in its body. Call `release` afterwards, however this ends."""
        chunks, size, more, kept, largest = [], 0, True, True, settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        task = asyncio.current_task()
        assert task
        due = self._alarms.call(task.cancel, after=PATIENCE_SECONDS)
        try:
            while more and size <= _DISCARDED_AT_MOST:
                message = await receive()
                if message["type"] != "http.request":
                    raise Invalid("The connection closed before the body had arrived.")
                size, more = size + len(message.get("body", b"")), message.get("more_body", False)
                if kept := kept and (size <= _ALWAYS_TAKEN or (size <= largest and self._take_room(call, size))):
                    chunks.append(message.get("body", b""))
                else:
                    chunks.clear()
                    self.release(call)
        except asyncio.CancelledError:
            if task.cancel in due or task.uncancel():
                raise
            raise TooSlow(f"A request's body must arrive within {PATIENCE_SECONDS} seconds.") from None
        finally:
            due.discard(task.cancel)
        if not kept:
            raise too_large() if size > largest else Unavailable("Too many large bodies are arriving. Try again.")
        call.body = b"".join(chunks)

    def release(self, call: Call) -> None:
        self._held, call.room = self._held - call.room, 0

    def _take_room(self, call: Call, size: int) -> bool:
        self._held, call.room = self._held - call.room + size, size
        return self._held <= _HELD_AT_MOST
