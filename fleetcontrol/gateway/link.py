"""The gateway as a worker: it enrols and follows its feed as a guard does, and acknowledges for all its agents."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec

from fleetcontrol.gateway import log
from fleetcontrol.gateway.agents import Agents, Listed, Report
from fleetcontrol.gateway.interruptions import as_sent
from fleetcontrol.gateway.provider_work import Follower
from fleetcontrol.gateway.settings import Settings
from fleetcontrol.guard.admission import Admission, Status
from fleetcontrol.guard.connection import THREAD_PREFIX, Backoff, CallFailed, Connection, Rider
from fleetcontrol.guard.counting import AGENT_TOTALS, UseReport
from fleetcontrol.guard.feed import Answer, Row, Unreadable, lease_clock, read_feed
from fleetcontrol.guard.narrowing import UNDERSTANDS
from fleetcontrol.guard.session import LONGEST_DELAY, Enrolment, Poller
from fleetcontrol.guard.settings import LONGEST_WORKER_ID
from fleetcontrol.guard.state_folder import SavedState, StateFolder, StopLog

MOST_IN_A_CALL = 2000
# Of work in flight, and again of interruptions. More could have the whole report refused for its size.
MOST_DETAIL_BYTES = 100_000
BYTES_IN_A_CALL = 600_000
REPORT_SECONDS = 1.0
# News that comes in a burst, such as 2,000 streams ending, goes in a few calls.
SHORTEST_GAP = 0.02
LAST_REPORT_SECONDS = 3.0


class _Connection(Connection):
    """Reads the gateway's feed where a guard's connection reads the guard's, and hands its agents to `link`."""

    largest_answer = 64_000_000

    def __init__(self, url: str, link: "Link") -> None:
        super().__init__(url)
        self._link, self._version = link, ""

    def feed(self, row: Row, *, after: int, wait: int, seconds: float, rider: Rider | None = None) -> Answer:
        nonce, sent_at = secrets.token_hex(12), lease_clock()
        # By the epoch, a server learns that its database has gone back in time.
        query = {"wait": wait, "nonce": nonce, "after": self._version, "epoch": max(after, self._link.highest_epoch)}
        query |= UNDERSTANDS
        try:
            body, headers = self._call("GET", "/gateway/feed", row.token, query=query, seconds=seconds)
            answer = read_feed(body, echoed=headers.get("Fleetcontrol-Nonce") == nonce, scope=row.scope)
        except Unreadable as error:
            raise CallFailed(str(error)) from None
        except CallFailed as failure:
            if failure.status == 401:
                self._link.lose_contact()
            if failure.status == 403:
                raise CallFailed(f"FLEETCONTROL_TOKEN is not a token of kind gateway ({failure})", 403) from None
            raise
        listed, whole = _read_agents(body.get("agents"))
        answer = replace(answer, live=answer.live and whole)
        self._link.receive(listed, answer, sent_at)
        self._version = str(body.get("version", ""))[:200]
        return answer

    def report(self, row: Row, body: dict[str, Any]) -> None:
        self._call("POST", "/gateway/acks", row.token, body=body)


class Link:
    def __init__(self, settings: Settings, agents: Agents, follower: Follower, folder: StateFolder | None) -> None:
        worker = replace(settings.worker, name=settings.worker.worker_id or _default_name())
        self._agents, self._follower = agents, follower
        self._loop = asyncio.get_running_loop()
        self._routes = [{"name": route.name, "kind": route.kind} for route in settings.routes.values()]
        self.admission, saved = Admission(lease_clock), SavedState(worker, folder)
        self.admission.inherit(saved.view_before_enrolling())
        stop_log = StopLog(self.admission, folder)
        self.admission.changes.listen(stop_log.note_status)
        self._enrolment = Enrolment(worker, self.admission, saved, stop_log)
        self._feed, self._acks, self._last = (_Connection(worker.url, self) for _ in range(3))
        self._poller = Poller(self.admission, self._enrolment, saved, self._feed)
        # Its feed has news that its own epoch does not show, and a stop must not wait behind that.
        self._poller.shortest_round = SHORTEST_GAP
        self._finished = threading.Event()
        self._caller = ThreadPoolExecutor(1, f"{THREAD_PREFIX}-acks")
        self.highest_epoch = agents.highest_epoch()
        self._seq = 0
        self._told: dict[int, Report] = {}
        self._told_own: tuple[Row, int, bool] | None = None

    def start(self) -> None:
        self.admission.changes.listen(self._report_soon)
        threading.Thread(target=self._poller.run, args=[self._finished], name=THREAD_PREFIX, daemon=True).start()
        self._reporting = asyncio.create_task(self._keep_reporting())

    def check_time(self) -> None:
        self.admission.changes.announce()
        self._feed.cut_if_late()
        self._acks.cut_if_late()

    async def close(self) -> None:
        """Report for the last time, and sign off if nothing is open."""
        self._reporting.cancel()
        with suppress(CallFailed, TimeoutError):
            await asyncio.wait_for(self._report_all(), LAST_REPORT_SECONDS)
        self._finished.set()
        self._acks.cut()
        if left := sum(len(agent.work) + len(agent.open) for agent in self._agents.all()):
            log.warning(
                "Staying on the roster: %d pieces of work go on at providers. Start again to follow them.", left
            )
        else:
            await self._loop.run_in_executor(self._caller, self._enrolment.sign_off, self._last)
        self._feed.cut()

    # The feed's thread calls these three.

    def receive(self, listed: list[Listed], answer: Answer, sent_at: float) -> None:
        """Returns once the agents obey the answer, so that the gateway's own view is never ahead of theirs."""
        trusted = not self.admission.view.why_untrusted(answer)
        self._on_loop(partial(self._agents.receive, listed, answer, sent_at, trusted=trusted))

    def lose_contact(self) -> None:
        self._on_loop(self._agents.lose_contact)

    def _report_soon(self, _: Status) -> None:
        if not self._finished.is_set():
            self._loop.call_soon_threadsafe(self._agents.news.set)

    def _on_loop(self, change: Callable[[], None]) -> None:
        async def make() -> None:
            change()
            self.highest_epoch = self._agents.highest_epoch()
            self._follower.save_soon()

        if not self._finished.is_set():
            asyncio.run_coroutine_threadsafe(make(), self._loop).result()

    async def _keep_reporting(self) -> None:
        backoff, trouble = Backoff(), ""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._agents.news.wait(), REPORT_SECONDS)
            self._agents.news.clear()
            try:
                await self._report()
            except CallFailed as failure:
                if str(failure) != trouble:
                    log.warning("Cannot acknowledge, and will keep trying: %s", failure)
                trouble = str(failure)
                if failure.status == 401:
                    self._feed.cut()  # Its next poll is refused too, and it enrols again.
                await asyncio.sleep(backoff.next_delay(at_most=LONGEST_DELAY, retry_after=failure.retry_after))
                self._agents.news.set()
            else:
                trouble = ""
                backoff.reset()
                await asyncio.sleep(SHORTEST_GAP)

    async def _report_all(self) -> None:
        await self._report()
        while self._agents.cut_short and self._enrolment.row and self.admission.view.heard:
            await self._report()

    async def _report(self) -> None:
        """Tell the server what has changed. The reports are taken in one turn of the loop, which admits nothing."""
        row, view = self._enrolment.row, self.admission.view
        reports = [agent.report() for agent in self._agents.all()]
        uses = {report.id: self._agents.with_id(report.id).use(report) for report in reports}
        if row is None or not view.heard:
            return
        own = (row, view.ack_epoch, view.state != "run" and not any(report.open for report in reports))
        if self._told_own is None or self._told_own[0] is not row:
            self._told = {}
        changed = [report for report in reports if uses[report.id] or self._told.get(report.id) != report]
        cut_short = self._agents.cut_short
        if not (changed or cut_short) and own == self._told_own:
            return
        news = {report.id: self._news_in(report, uses[report.id]) for report in changed}
        for batch in _in_calls(changed, news):
            self._seq = max(self._seq, row.seq) + 1
            body: dict[str, Any] = {"seq": self._seq, "enforced_epoch": own[1], "believes_stopped": own[2]}
            agents, outcomes = [news[report.id] for report in batch], list(map(as_sent, told := cut_short.batch()))
            for each in agents[_how_many_fit(each["in_flight"] for each in agents) :]:
                each["in_flight"] = []
            told = told[: _how_many_fit(outcomes)]
            body |= {"routes": self._routes, "agents": agents, "outcomes": outcomes[: len(told)]}
            # A call that fails may still have been stored.
            self._told_own = (row, -1, False)
            for report in batch:
                self._told.pop(report.id, None)
            await self._loop.run_in_executor(self._caller, self._acks.report, row, body)
            for report in batch:
                self._told[report.id] = report
                if use := uses[report.id]:
                    self._agents.with_id(report.id).meter.confirm(use)
            cut_short.delivered(told)
        self._told_own = own
        if cut_short:
            self._agents.news.set()

    def _news_in(self, report: Report, use: UseReport | None) -> dict[str, Any]:
        """The server keeps the tools that it was told of, and a busy agent is reported every second."""
        told = self._told.get(report.id)
        state = {name: value for name, value in report.as_sent().items() if name not in AGENT_TOTALS}
        return state | {"tools": report.tools[len(told.tools) if told else 0 :], "use": use}


def _in_calls(reports: list[Report], news: dict[int, dict[str, Any]]) -> list[list[Report]]:
    """At least one call, and none that the server would refuse for its size."""
    calls: list[list[Report]] = [[]]
    room = BYTES_IN_A_CALL
    for report in reports:
        size = len(json.dumps(news[report.id] | {"in_flight": []}))
        if calls[-1] and (size > room or len(calls[-1]) == MOST_IN_A_CALL):
            calls.append([])
            room = BYTES_IN_A_CALL
        calls[-1].append(report)
        room -= size
    return calls


def _how_many_fit(details: Iterable[object]) -> int:
    return sum(size <= MOST_DETAIL_BYTES for size in accumulate(len(json.dumps(each)) for each in details))


def _read_agents(entries: object) -> tuple[list[Listed], bool]:
    """The entries that can be read, and whether that is all of them. A damaged answer can still carry a halt."""
    listed = []
    for entry in entries if isinstance(entries, list) else ():
        with suppress(msgspec.ValidationError, UnicodeError):
            listed.append(msgspec.convert(entry, Listed))
    return listed, isinstance(entries, list) and len(listed) == len(entries)


def _default_name() -> str:
    return f"{socket.gethostname()}/gateway"[:LONGEST_WORKER_ID]
