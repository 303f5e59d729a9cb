"""One request, from its admission to the end of its answer: relaying it, cutting it, and counting what it used."""

import asyncio
import time
import zlib
from http import HTTPStatus
from typing import TYPE_CHECKING

from fleetcontrol.gateway import apis, events
from fleetcontrol.gateway.agents import Agent, unknown_key
from fleetcontrol.gateway.interruptions import Subject
from fleetcontrol.gateway.provider_work import Work
from fleetcontrol.gateway.refusals import Refusal, provider_failed
from fleetcontrol.gateway.upstream import LARGEST_ANSWER, Pool, Upstream
from fleetcontrol.guard.masking import masked_text

if TYPE_CHECKING:
    from fleetcontrol.gateway.clients import Client, Gateway

HOP_BY_HOP = frozenset(b"connection keep-alive proxy-connection te trailer transfer-encoding upgrade".split())
# A key that was made a moment ago is in the feed within this time.
NEW_KEY_SECONDS = 1.0
# An MCP server may answer with a task or may just work on, and only hanging up cancels the second.
TASK_SECONDS = 2.0
# The provider, or what stands in front of it, failed in a way that does not mean that nothing was started.
_UNSURE = (500, 502, 504, 520, 524)
_REFS = (b"traceparent", b"x-client-request-id", b"x-request-id")
_NOT_RELAYED = HOP_BY_HOP | {b"set-cookie", b"alt-svc", b"proxy-authenticate", b"strict-transport-security"}
_NOTED = _NOT_RELAYED | {b"content-length", b"content-type", b"content-encoding", b"location"}
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Exchange:
    """`client` is None once the agent has had its answer or has left."""

    def __init__(self, client: "Client", call: apis.Call, query: bytes, body: bytes) -> None:
        self.client: Client | None = client
        self.gateway: Gateway = client.gateway
        self.agent: Agent = client.agent
        self.call, self.digest = call, client.digest
        self.work: Work | None = None
        self._query, self._headers, self._body = query, client.headers, body
        self._upstream: Upstream | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._connecting: asyncio.Task[None] | None = None
        self.since = self._sent_at = self._waits_since = 0.0

        self._status = 0
        self._inflater: zlib._Decompress | None = None
        self._kept: bytearray | None = None  # An answer that is read whole, or the start of a stream's next event.
        self._output: list[bytes] = []
        self._head = self._held_back = b""  # Not yet written.
        self._chunked = self._streaming = self._written = self._ended = self._abandoned = False

    @property
    def subject(self) -> Subject:
        call, method = self.call, self.call.target.method.decode(errors="replace")
        what = call.action.tool if isinstance(call, apis.Mcp) else getattr(call, "model", "")
        ref = call.work_id or next(filter(None, (apis.header(self._headers, name) for name in _REFS)), b"").decode(
            "latin-1"
        )
        identity = {**call.identity, "ref": ref or call.identity.get("ref", "")}
        return Subject.of(call.action, call.target.route.name, what or method, **identity)

    # Before it is sent.

    def admit(self) -> None:
        agents = self.gateway.agents
        if self.agent is agents.strangers and (known := agents.with_key(self.digest)) is not agents.strangers:
            self.agent.leave(self)
            self.agent = known
        if self.agent is agents.strangers:
            return self.agent.hold(self)
        if self.client:
            self.gateway.spare.pop(self.client, None)
        return self.agent.admit(self)

    def wait(self) -> None:
        """Refuse it at the end of the hold, or sooner if its key stays unknown, unless it is admitted first."""
        loop, agents = asyncio.get_running_loop(), self.gateway.agents
        self._waits_since = self._waits_since or loop.time()
        ends = self._waits_since + self.gateway.settings.hold_seconds
        if self.agent is agents.strangers and agents.in_contact():
            ends = self._waits_since + NEW_KEY_SECONDS
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_at(ends, self._give_up)

    def _give_up(self) -> None:
        unknown = self.agent is self.gateway.agents.strangers and self.gateway.agents.in_contact()
        self.refuse(unknown_key() if unknown else self.agent.delay(self.call.action))

    def refuse(self, refusal: Refusal) -> None:
        self.agent.refused += 1
        if refusal.code in ("stopped", "fenced"):
            self.agent.cut_short.add(
                self.agent, self.subject, refusal, was_open=bool(self._waits_since), was_sent=False
            )
        self._tell(refusal)
        self._end(whole=False)

    def start(self) -> None:
        call, follower, self.since = self.call, self.gateway.follower, time.monotonic()
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self.agent.waiting.pop(self, None)
        try:
            if call.starts_work or call.may_start_work or call.outlives_connection:
                follower.check_room(self.agent)
            if call.target.method == b"DELETE":
                follower.check_deletion(call.target, self._headers)
        except Refusal as refusal:
            return self.refuse(refusal)
        pool = self.gateway.pools[call.target.route.name]
        if not (call.starts_work or call.outlives_gateway) and (upstream := pool.take()):
            return self._send(pool, upstream)
        self._connecting = asyncio.create_task(self._connect(pool))
        return None

    async def _connect(self, pool: Pool) -> None:
        call, follower = self.call, self.gateway.follower
        try:
            if call.starts_work:
                self.work = follower.add(self.agent, call, self._headers)
            if call.outlives_gateway:
                follower.remember(self.agent, call, self._headers)
            if (call.starts_work or call.outlives_gateway) and not await asyncio.shield(follower.save_soon()):
                message = "The gateway cannot write to its state folder, so it could lose track of this work."
                raise Refusal(503, "state_folder", message, retry_after=5)
            # Work is started on a new connection: had an old one just closed, nobody could say whether it had begun.
            upstream = (None if call.starts_work else pool.take()) or await pool.connect()
        except Refusal as failure:
            self._connecting = None
            self.on_failure(failure)
        else:
            self._connecting = None
            self._send(pool, upstream)

    def _send(self, pool: Pool, upstream: Upstream) -> None:
        target, body = self.call.target, self._body
        self._upstream, self._body = upstream, b""
        upstream.send(self, pool.head(target.method, target.path + self._query, self._headers, len(body)), body)
        self._sent_at = upstream.heard_at

    # The answer.

    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._status = status
        if self.client:
            self.client.free_body()
        lines, noted = [_STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status], {}
        for name, value in headers:
            if name in _NOTED:
                noted[name] = value
            else:
                lines += (name, b": ", value, b"\r\n")
        if location := noted.get(b"location"):
            self._refuse_redirect(location)
            lines += (b"location: ", location, b"\r\n")
        if media := noted.get(b"content-type", b""):
            lines += (b"content-type: ", media, b"\r\n")
        self._streaming = status < 300 and media[:17].lower() == b"text/event-stream"
        if self.call.reads_answer and status < 300 and not self._streaming:
            self._kept = bytearray()
        bodiless = status in (204, 304) or self.call.target.method == b"HEAD"
        if b"content-encoding" in noted and not bodiless:
            self._inflate(noted[b"content-encoding"].lower())
        if (length := noted.get(b"content-length")) and not (self._streaming or self._inflater):
            lines += (b"content-length: ", length, b"\r\n")
        elif not bodiless:
            self._chunked = True
            # nginx, in front of the gateway, would otherwise hold a stream back.
            lines.append(b"transfer-encoding: chunked\r\nx-accel-buffering: no\r\n")
        lines.append(b"connection: close\r\n\r\n" if self.client and self.client.closing else b"\r\n")
        self._head = self.call.target.route.masked(b"".join(lines))

    def _refuse_redirect(self, location: bytes) -> None:
        """The agent would follow it, and so get out of a stop's reach."""
        if 300 <= self._status < 400:
            address = self.call.target.route.masked(location).partition(b"?")[0].decode(errors="replace")
            message = f"The provider redirects to {masked_text(address, 200)}, and the gateway follows no redirect."
            raise Refusal(502, "redirected", message)

    def _inflate(self, encoding: bytes) -> None:
        """For a provider that compresses unasked. Such an answer could be neither searched for the key nor cut."""
        if encoding in (b"gzip", b"x-gzip", b"deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        elif encoding != b"identity":
            raise Refusal(502, "provider_failed", "The provider compressed its answer unasked, and not with gzip.")

    def on_body(self, data: bytes) -> None:
        if self._inflater:
            try:
                data = self._inflater.decompress(data, LARGEST_ANSWER - sum(map(len, self._output)) or 1)
            except zlib.error:
                raise provider_failed("The provider's compressed answer is damaged.") from None
            if self._inflater.unconsumed_tail or self._inflater.unused_data:
                raise provider_failed("The provider's compressed answer is too large, or goes on after its end.")
        if self._streaming:
            return self._relay_events(data)
        if self._kept is not None:
            self._kept += data
            if len(self._kept) > LARGEST_ANSWER:
                self._kept = None
        return self._output.append(data)

    def _relay_events(self, data: bytes) -> None:
        """Only whole events go out, so that a cut at any moment falls between two."""
        if partial := self._kept:
            seam = bytes(partial[-3:]) + data
            partial += data
            if len(partial) > LARGEST_ANSWER:
                raise provider_failed("One event of the provider's stream is too large.")
            if not events.has_end(seam):
                return
            data = bytes(partial)
        whole, rest = events.split(data)
        self._kept = bytearray(rest) if rest else None
        call = self.call
        self._output += (
            [each for each in whole if call.read_event(events.data_of(each))] if call.reads_answer else whole
        )

    def flush(self) -> None:
        call = self.call
        if call.work_id or call.listens:
            self._note_work()
        if self._output or self._streaming:
            self._write()
        if self.client is None and call.work_id:
            self._end(whole=False)

    def on_end(self) -> None:
        self._upstream, call = None, self.call
        if self._inflater and not self._inflater.eof:
            raise provider_failed("The provider's compressed answer breaks off.")
        if not self._streaming:
            if self._kept is not None:
                call.read_answer(bytes(self._kept))
        elif self._kept:
            call.read_event(events.data_of(bytes(self._kept)))
            if call.finished:
                self._output.append(bytes(self._kept))
        if call.work_id or call.listens:
            self._note_work()
        # An MCP server of 2025 may close a stream, and leave its client to resume it.
        if self._streaming and not call.finished and not call.outlives_connection:
            raise provider_failed("The provider's stream ended before its answer was complete.")
        self._write(last=True)
        self.agent.note_tools(call.tools)
        if client := self.client:
            self.client = None
            client.answered()
        self._end(whole=True)
        if call.cancels is not None and self._status < 300:
            self._end_cancelled_call()

    def _end_cancelled_call(self) -> None:
        """An MCP server does not answer a call that its client has cancelled, so that would stay open."""
        route, request_id, session = self.call.target.route, self.call.cancels, apis.mcp_session(self._headers)
        for other in list(self.agent.open) if session else ():
            if (other.call.target.route, other.call.request_id) == (route, request_id) and apis.mcp_session(
                other._headers
            ) == session:
                other.cut(Refusal(400, "cancelled", "The client cancelled this call."))
        for work in self.gateway.follower.mcp_calls(self.agent, route, session, [request_id]):
            work.cancel()

    def on_failure(self, failure: Refusal) -> None:
        self._upstream = None
        if self.call.work_id:
            self._note_work()
        self._tell(failure)
        self._end(whole=False)

    def _write(self, ending: bytes = b"", *, last: bool = False) -> None:
        route, output = self.call.target.route, self._output
        data = route.masked(self._held_back + b"".join(output))
        output.clear()
        if not (last or self._streaming):
            whole = len(data) - _start_of_secret(data, route.secrets)
            data, self._held_back = data[:whole], data[whole:]
        data += ending
        if self._chunked:
            data = (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if last else b"")
        if self.client and (data or self._head):
            data, self._head, self._written = self._head + data, b"", True
            self.client.write(data)

    def _note_work(self) -> None:
        call, follower = self.call, self.gateway.follower
        if isinstance(call, apis.Mcp) and call.listens:
            # The answer to a call whose own stream was closed comes on one that its client has resumed.
            for work in follower.mcp_calls(
                self.agent, call.target.route, apis.mcp_session(self._headers), call.answered
            ):
                work.end()
            return call.answered.clear()
        if self.work is None:
            self.work = follower.add(self.agent, call, self._headers)
        if not self.work.record.id:
            self.work.identify(call.work_id)
            if self._abandoned:
                self.work.cancel()
        return None

    # Ending.

    def cut(self, refusal: Refusal) -> None:
        if not (self._abandoned or self._ended or self.call.listens or refusal.code == "cancelled"):
            self.agent.cut_short.add(self.agent, self.subject, refusal, was_open=True, was_sent=bool(self._sent_at))
            if self.work:
                self.work.is_listed = True
        self._tell(refusal)
        self.abandon()

    def abandon(self) -> None:
        """The agent is gone. The call ends too, as soon as the provider has said what work it started."""
        self.client = None
        if self._abandoned or self._ended:
            return
        self._abandoned, call, upstream = True, self.call, self._upstream
        if upstream and upstream.transport.get_write_buffer_size() and not self._status:
            self._sent_at = 0  # The provider has only part of the request, and gets no more.
        if not (upstream and self._sent_at and (call.starts_work or call.may_start_work)) or call.work_id:
            self._end(whole=False)
            return
        self.resume_reading()
        if isinstance(call, apis.Mcp):
            self._timer = asyncio.get_running_loop().call_later(TASK_SECONDS, self._cancel_as_plain_call)

    def _cancel_as_plain_call(self) -> None:
        if not self.call.starts_work:
            self._end(whole=False)
        elif self.call.outlives_connection:
            self._leave_call().cancel()

    def pause_reading(self) -> None:
        if self._upstream:
            self._upstream.pause()

    def resume_reading(self) -> None:
        if self._upstream:
            self._upstream.resume()

    def check_provider(self, now: float) -> None:
        seconds, upstream = self.gateway.settings.provider_seconds, self._upstream
        if upstream and not upstream.paused and now > upstream.heard_at + seconds and not self.call.listens:
            message = f"The provider has sent nothing for {seconds:g} s."
            self._tell(Refusal(504, "provider_silent", message, retry_after=1))
            self._end(whole=False)

    def _tell(self, refusal: Refusal) -> None:
        """Answer with the refusal, or end the answer under way so that it cannot pass for a whole one."""
        if (client := self.client) is None:
            return
        if not self._written and not (self._streaming and self._output):
            client.refuse(refusal, self.call.request_id)
        elif self._streaming and self.call.listens and self.call.request_id is None:
            self._write(last=True)  # Such a stream is no answer, and its client opens another.
            client.answered()
        else:
            if self._streaming:
                self._write(self.call.error_event(refusal))
            client.break_off(refusal)
        self.client = None

    def _end(self, *, whole: bool) -> None:
        if self._ended:
            return
        self._ended, self._body, self._kept, call = True, b"", None, self.call
        if self._timer:
            self._timer.cancel()
        if self._connecting:
            self._connecting.cancel()
        if self._upstream:
            self._upstream.abort()
        accepted = bool(self._sent_at) and self._status < 300
        if self.work:
            self._leave_work(self.work, started=accepted or self._status in _UNSURE)
        elif accepted and call.metered:
            call.count(self.agent.totals, whole=whole, seconds=time.monotonic() - self._sent_at)
        self._leave_call_if_it_goes_on(accepted=accepted, whole=whole)
        if call.outlives_gateway:
            self.gateway.follower.forget(call)
        self.agent.leave(self)

    def _leave_call_if_it_goes_on(self, *, accepted: bool, whole: bool) -> None:
        call = self.call
        if accepted and call.outlives_connection and not call.finished and (self._streaming or not whole):
            work = self._leave_call()
            if not whole:
                work.cancel()
        elif call.outlives_gateway and self._status in _UNSURE:
            self._leave_call().cancel()  # A proxy that gives up on a slow tool does not end it.

    def _leave_call(self) -> Work:
        work = self.gateway.follower.add(self.agent, self.call, self._headers, self.call.request_id)
        work.follow()
        return work

    def _leave_work(self, work: Work, *, started: bool) -> None:
        call = self.call
        if not started or (not call.work_id and isinstance(call, apis.Mcp) and call.finished):
            work.end()
        elif call.work_ended:
            work.end(call)
        else:
            work.follow()


def _start_of_secret(data: bytes, secrets: tuple[bytes, ...]) -> int:
    """How many of the last bytes could be the start of a key, whose rest is still to come."""
    longest = 0
    for secret in secrets:
        start = data.find(secret[:1], max(len(data) - len(secret) + 1, 0))
        while start >= 0 and not secret.startswith(data[start:]):
            start = data.find(secret[:1], start + 1)
        if start >= 0:
            longest = max(longest, len(data) - start)
    return longest
