"""Work that a request leaves running at the provider: following it to its end, cancelling it, and remembering it."""

import asyncio
import os
import re
import secrets
import time
from base64 import b64encode
from contextlib import suppress

import msgspec
from msgspec.json import encode

from fleetcontrol.gateway import apis, events, log
from fleetcontrol.gateway.actions import UNKNOWN, Action
from fleetcontrol.gateway.agents import Agent, Agents, Count, too_many
from fleetcontrol.gateway.interruptions import Subject
from fleetcontrol.gateway.refusals import Refusal
from fleetcontrol.gateway.settings import Route
from fleetcontrol.gateway.upstream import Pool
from fleetcontrol.guard.feed import Pause, RecordState, View
from fleetcontrol.guard.state_folder import StateFolder

FILE, FORMAT, LARGEST_FILE = "gateway.json", 1, 200_000_000
MOST_OF_AN_AGENT = 1000
MOST_CALLS_AT_ONCE = 32
CALL_SECONDS = 30
FIRST_DELAY, LONGEST_DELAY, LONGEST_DELAY_IN_A_HALT = 0.25, 30, 2
# Work that cannot be looked up is counted for this long. Providers end a batch after two days at most.
LOST_SECONDS, LOST_BATCH_SECONDS = 3600, 49 * 3600
# An MCP call whose stream the server closed is cancelled, unless its client has come back for it by then.
RESUME_SECONDS = 600
MCP_NO_SUCH_TASK = -32602

_MCP_HEADERS = "content-type: application/json\r\naccept: application/json, text/event-stream\r\n"
_APIS: dict[str, type[apis.Call]] = {
    api.__name__: api for api in (apis.Responses, apis.Interaction, apis.Batch, apis.Mcp)
}
# The headers that say where the work is, and in which version of the API.
_KEPT_HEADERS = re.compile(
    rb"^(?:anthropic-(?:version|beta|workspace-id)|openai-(?:organization|project)|x-goog-user-project|api-revision"
    rb"|mcp-(?:session-id|protocol-version)): [ -~]{0,1000}\r\n",
    re.MULTILINE,
)


class Record(msgspec.Struct):
    """All that is stored of one piece of work."""

    agent: int
    route: str
    url: str
    api: str
    path: str
    headers: str
    model: str = ""
    prompt_tokens: int = 0  # An estimate, in case the provider never tells.
    meta: dict[str, object] = {}
    id: str = ""  # Empty until the provider has said.
    request_id: int | str | None = None  # Of an MCP call that goes on with no connection.
    cancelled: bool = False
    since: float = msgspec.field(default_factory=time.time)
    action: Action = UNKNOWN

    @property
    def session(self) -> bytes:
        return apis.mcp_session(self.headers.encode())


class _Stored(msgspec.Struct):
    format: int
    server: str
    work: list[Record]
    views: dict[int, tuple[RecordState, Count, Count]]
    pauses: dict[int, list[Count]] = {}  # The epochs of each agent's pauses of some actions.


class Work:
    def __init__(self, follower: "Follower", agent: Agent, record: Record) -> None:
        self.record = record
        self.since = time.monotonic() - max(time.time() - record.since, 0)
        self.is_listed = False  # Among the interruptions.
        self._follower, self._agent = follower, agent
        self._woken = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        agent.work[self] = None
        agent.changed()

    @property
    def subject(self) -> Subject:
        record = self.record
        what = record.action.tool if record.api == apis.Mcp.__name__ else record.model
        return Subject.of(record.action, record.route, f"{what or 'work'}, left running", ref=record.id)

    def identify(self, work_id: str) -> None:
        self.record.id = work_id
        self._follower.save_soon()
        self._woken.set()

    def follow(self) -> None:
        """Start asking after it, once no connection tells of it any more."""
        if self._task is None and self in self._agent.work:
            self._task = asyncio.create_task(self._follow())

    def cancel(self) -> None:
        if not self.record.cancelled:
            self.record.cancelled = True
            self._follower.save_soon()
            self._woken.set()

    def end(self, last_seen: apis.Call | None = None) -> None:
        if self._agent.work.pop(self, True) is None:
            if last_seen:
                last_seen.count(self._agent.totals, whole=True, seconds=0)
            self._follower.save_soon()
            self._agent.settle_soon()
            self._woken.set()

    async def _follow(self) -> None:
        record, pool = self.record, self._follower.pools.get(self.record.route)
        if pool is None or str(pool.route.url) != record.url:
            log.error(
                "Work of agent %s is at %s, so bring back the route %s.", self._agent.name, record.url, record.route
            )
        elif record.id:
            await self._follow_by_id(pool)
        elif record.request_id is not None:
            await self._cancel_mcp_call(pool)
        else:
            await self._count_as_lost(pool, "the provider never said what it had started")

    async def _follow_by_id(self, pool: Pool) -> None:
        delay, missing, accepted, troubled = FIRST_DELAY, 0, False, False
        while self in self._agent.work:
            self._woken.clear()
            if self.record.cancelled and not accepted:
                accepted = 200 <= (await self._ask(pool, cancel=True))[0] < 300
                delay = FIRST_DELAY if accepted else delay
            status, seen = await self._ask(pool, cancel=False)
            forgotten = isinstance(seen, apis.Mcp) and _code(seen.error) == MCP_NO_SUCH_TASK
            # Work that was made a moment ago may not be found yet.
            missing = missing + 1 if status in (404, 410) or forgotten else 0
            if seen.work_ended or (missing > 2 and forgotten):
                return self.end(seen)
            if missing > 2:
                # It was deleted, or its session has ended, or the route's key is now another account's.
                return await self._count_as_lost(pool, "the provider no longer shows it, and never said that it ended")
            if status not in (200, 404) and not troubled:
                troubled, trouble = True, f"it answered {status}" if status else "it does not answer"
                log.warning("Cannot follow work at the route %s, and will keep trying: %s.", pool.route.name, trouble)
            await self._rest(delay)
            delay = min(delay * 2, LONGEST_DELAY)
        return None

    async def _cancel_mcp_call(self, pool: Pool) -> None:
        record = self.record
        while self in self._agent.work and not record.cancelled and time.time() < record.since + RESUME_SECONDS:
            self._woken.clear()
            await self._rest(LONGEST_DELAY)
        params = {"requestId": record.request_id, "reason": "Cancelled by the fleetcontrol gateway."}
        message = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
        delay, delivered = FIRST_DELAY, 0
        while self in self._agent.work:
            status, _ = await self._fetch(pool, b"POST", record.path, _MCP_HEADERS, encode(message))
            # Twice, since the first may overtake the call that it cancels.
            delivered += 200 <= status < 300 or status in (400, 404)
            is_lost = time.time() > record.since + RESUME_SECONDS + LOST_SECONDS and self._is_running()
            if delivered == 2 or is_lost:
                return self.end()
            await asyncio.sleep(delay)
            delay = min(delay * 2, LONGEST_DELAY)
        return None

    async def _count_as_lost(self, pool: Pool, cause: str) -> None:
        record = self.record
        seconds = LOST_BATCH_SECONDS if record.api == apis.Batch.__name__ else LOST_SECONDS
        log.warning(
            "Agent %s may have work at the route %s that cannot be followed or cancelled: %s. Look for it there. "
            "It counts as open for %d h, and until any halt then in force has ended.",
            *(self._agent.name, record.route, cause, seconds // 3600),
        )
        await asyncio.sleep(seconds if record.id else record.since + seconds - time.time())
        while not self._is_running():  # noqa: ASYNC110
            await asyncio.sleep(FIRST_DELAY)
        self.end(self._blank_call(pool))

    def _is_running(self) -> bool:
        """Only then is work given up for lost: time alone must not make a halted agent read as held."""
        return self._agent.revoked or (self._agent.view.heard and not self._agent.view.halts(*self.record.action))

    async def _rest(self, seconds: float) -> None:
        """Cut short by a cancellation, and by a halt, in which someone is waiting for the end."""
        rested = 0.0
        while rested < seconds and not self._woken.is_set() and not (rested and self._agent.in_halt):
            step = min(seconds - rested, LONGEST_DELAY_IN_A_HALT)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), step)
            rested += step

    async def _ask(self, pool: Pool, *, cancel: bool) -> tuple[int, apis.Call]:
        record, seen = self.record, self._blank_call(pool)
        if isinstance(seen, apis.Mcp):
            method = "tasks/cancel" if cancel else "tasks/get"
            params = {"taskId": record.id, **({"_meta": record.meta} if record.meta else {})}
            message = {"jsonrpc": "2.0", "id": f"fleetcontrol-{secrets.token_hex(8)}", "method": method}
            headers = f"{_MCP_HEADERS}mcp-method: {method}\r\nmcp-name: {_mcp_name(record.id)}\r\n"
            status, body = await self._fetch(pool, b"POST", record.path, headers, encode(message | {"params": params}))
            for data in [events.data_of(event) for event in events.split(body)[0]] or [body]:
                seen.read_answer(data)
            return (500 if cancel and seen.error else status), seen
        path = f"{record.path}/{record.id}"
        if cancel:
            path += ":cancel" if (pool.route.kind, record.api) == ("gemini", "Batch") else "/cancel"
        status, body = await self._fetch(pool, b"POST" if cancel else b"GET", path)
        if status == 200:
            seen.read_answer(body)
        return status, seen

    def _blank_call(self, pool: Pool) -> apis.Call:
        api = _APIS[self.record.api]
        call = api(apis.Target(pool.route, b"GET", b"", api))
        if isinstance(call, apis.ModelCall):
            call.model, call.prompt_tokens = self.record.model, self.record.prompt_tokens
        return call

    async def _fetch(
        self, pool: Pool, method: bytes, path: str, more: str = "", body: bytes = b""
    ) -> tuple[int, bytes]:
        """The status is 0 if there was no answer."""
        try:
            async with self._follower.slots[pool], asyncio.timeout(CALL_SECONDS):
                return await pool.fetch(method, path.encode(), (self.record.headers + more).encode(), body)
        except (Refusal, TimeoutError):
            return 0, b""


class Follower:
    """All the work of all agents, and the file that keeps it, with each agent's highest epoch."""

    def __init__(self, agents: Agents, pools: dict[str, Pool], folder: StateFolder | None, server: str) -> None:
        self.pools = pools
        self.slots = {pool: asyncio.Semaphore(MOST_CALLS_AT_ONCE) for pool in pools.values()}
        self._agents, self._server = agents, server
        self._folder = folder if folder and folder.held else None
        self._writing = asyncio.Lock()
        self._next_save: asyncio.Task[bool] | None = None
        self._saved = ""
        self._open_calls: dict[apis.Call, Record] = {}

    def restore(self) -> None:
        """Raises `ValueError` if the file cannot be read, since going on would hide the work in it."""
        if self._folder is None or not os.path.lexists(self._folder.path / FILE):
            return
        try:
            stored = msgspec.json.decode(self._folder.read_state(FILE, LARGEST_FILE) or b"", type=_Stored)
        except msgspec.DecodeError:
            stored = None
        if stored is None or stored.format != FORMAT or any(record.api not in _APIS for record in stored.work):
            raise ValueError(
                f"{self._folder.path / FILE} cannot be read, is damaged or is a newer fleetcontrol's. It lists the "
                "work that agents left at providers. Look for that there, then remove the file."
            )
        for number, (state, epoch, state_epoch) in stored.views.items() if stored.server == self._server else ():
            pauses = tuple(map(Pause, stored.pauses.get(number, ())))
            self._agents.with_id(number).view = View(state, epoch=epoch, state_epoch=state_epoch, pauses=pauses)
        for record in stored.work:
            Work(self, self._agents.with_id(record.agent), record).follow()

    def add(self, agent: Agent, call: apis.Call, headers: bytes, request_id: int | str | None = None) -> Work:
        self.save_soon()
        return Work(self, agent, _record(agent, call, headers, request_id))

    def remember(self, agent: Agent, call: apis.Call, headers: bytes) -> None:
        """Keep an open MCP call in the file, so that the next gateway cancels it if this one is killed."""
        self._open_calls[call] = msgspec.structs.replace(_record(agent, call, headers, call.request_id), cancelled=True)

    def forget(self, call: apis.Call) -> None:
        if self._open_calls.pop(call, None):
            self.save_soon()

    def check_room(self, agent: Agent) -> None:
        if len(agent.work) >= MOST_OF_AN_AGENT:
            raise too_many(f"{MOST_OF_AN_AGENT:,} pieces of background work")

    def check_deletion(self, target: apis.Target, headers: bytes) -> None:
        """Deleting work, or its MCP session, would hide it from the gateway and need not end it."""
        path, session = apis.plain_path(target.path), apis.mcp_session(headers)
        for record in (work.record for agent in self._agents.all() for work in agent.work):
            named = path.endswith(f"/{record.id}") or (session and session == record.session)
            if named and record.id and record.route == target.route.name:
                raise Refusal(409, "still_running", "That still has work running. Cancel it, and delete it later.")

    def mcp_calls(self, agent: Agent, route: Route, session: bytes, request_ids: list[object]) -> list[Work]:
        """Those of these calls that go on with no connection."""
        calls = [work for work in agent.work if work.record.request_id is not None and work.record.route == route.name]
        return [work for work in calls if work.record.request_id in request_ids and work.record.session == session]

    def save_soon(self) -> "asyncio.Task[bool]":
        """The task's result is whether all is as safe as it can be, which it is with no state folder at all."""
        if self._next_save is None:
            self._next_save = asyncio.create_task(self._save())
        return self._next_save

    async def _save(self) -> bool:
        async with self._writing:
            self._next_save = None
            if self._folder is None:
                return True
            agents = self._agents.all()
            views = {
                each.id: (each.view.state, each.view.epoch, each.view.state_epoch)
                for each in agents
                if not each.revoked
            }
            records = [*(work.record for agent in agents for work in agent.work), *self._open_calls.values()]
            pauses = {each.id: [pause.epoch for pause in each.view.pauses] for each in agents if each.view.pauses}
            text = encode(_Stored(FORMAT, self._server, records, views, pauses)).decode()
            if text != self._saved and await asyncio.to_thread(self._folder.write_state, text, FILE):
                self._saved = text
            return text == self._saved


def _record(agent: Agent, call: apis.Call, headers: bytes, request_id: int | str | None) -> Record:
    target, kept = call.target, b"".join(_KEPT_HEADERS.findall(headers)[:10]).decode()
    route, api = target.route, type(call).__name__
    record = Record(agent.id, route.name, str(route.url), api, target.work.decode(), kept, request_id=request_id)
    record.action = call.action
    if isinstance(call, apis.ModelCall):
        record.model, record.prompt_tokens = call.model, call.prompt_tokens
    elif isinstance(call, apis.Mcp):
        record.meta = call.meta
    return record


def _mcp_name(value: str) -> str:
    """The value as MCP writes it in a header."""
    plain = re.fullmatch(r"[!-~]+", value) and not value.startswith("=?")
    return value if plain else f"=?base64?{b64encode(value.encode()).decode()}?="


def _code(error: object) -> object:
    return error.get("code") if isinstance(error, dict) else None
