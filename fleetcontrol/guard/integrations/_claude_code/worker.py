"""The process that is on the roster for one Claude Code process, answers its hooks and counts its tool calls."""

import json
import os
import select
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from fleetcontrol.guard import Guard, Halted, Stopped
from fleetcontrol.guard.adapter import ANY_TOOL, Adapter, Work
from fleetcontrol.guard.integrations._mcp_messages import is_unique
from fleetcontrol.guard.settings import read_settings

TICK_SECONDS = 0.5
HOOK_SECONDS = 5.0
# The tools of a subagent come through the hook one by one, so it can wait out a pause and not be in flight.
DELEGATING = {"Agent", "Task"}
# Claude Code's own tools that only look. Any other may have a side effect.
READ_ONLY = ("Read", "Glob", "Grep", "WebSearch")


@dataclass
class _Call:
    work: Work
    earlier: set[psutil.Process] | None  # For a shell command, the processes that it did not start.
    succeeded: bool | None = None  # None until Claude Code is done with it.
    orphaned: bool = False


class Tools:
    """The tool calls in flight, each until Claude Code is done with it and the processes that it started have ended."""

    def __init__(self, adapter: Adapter, claude: psutil.Process) -> None:
        self._adapter = adapter
        self._claude = claude
        self._calls: dict[str, _Call] = {}
        self._below: set[psutil.Process] = set()

    def start(self, call_id: str, work: Work, *, shell: bool) -> bool:
        try:
            work.start()
        except Halted:
            return False
        if again := self._calls.get(call_id):  # The hook is installed twice, or the model reuses ids.
            work.end()
            again.succeeded = None
        else:
            self._note_below()
            self._calls[call_id] = _Call(work, self._processes() if shell else None)
        return True

    def end(self, call_id: str, *, succeeded: bool) -> None:
        if (call := self._calls.get(call_id)) and call.succeeded is None:
            call.succeeded = succeeded

    def end_all(self) -> None:
        for call_id in self._calls:
            self.end(call_id, succeeded=False)

    def orphan_all(self) -> None:
        """Once Claude Code has died, keep its calls in flight while any process that it left may go on with them."""
        for call in self._calls.values():
            call.orphaned = call.succeeded is None
            if call.succeeded is None and call.earlier is None:
                call.earlier = set()
        self.end_all()

    def settle(self) -> bool:
        """End the calls that are over. Returns whether anything is still in flight."""
        if self._calls:
            self._note_below()
        ended = {call_id: call for call_id, call in self._calls.items() if call.succeeded is not None}
        # Twice, because one listing can miss both a process that forks and exits, and its child.
        shell = any(call.earlier is not None for call in ended.values())
        running = self._processes() | self._processes() if shell else set()
        for call_id, call in ended.items():
            if call.earlier is None or running <= call.earlier:
                self._report(self._calls.pop(call_id))
                call.work.end(completed=bool(call.succeeded))
        return bool(self._calls)

    def _report(self, call: _Call) -> None:
        if call.work.halted and (halt := call.work.refusal):
            self._adapter.report(call.work.outcome("completed") if call.succeeded else call.work.cut_short(halt))
        elif call.orphaned:
            self._adapter.report(call.work.outcome("unknown", "Claude Code ended before this did."))

    def _note_below(self) -> None:
        """Remember Claude Code's descendants, which leave its tree once it, or a launcher, has gone."""
        self._below = {process for process in self._below if process.is_running()}
        with suppress(psutil.NoSuchProcess):
            self._below |= set(self._claude.children(recursive=True))

    def _processes(self) -> set[psutil.Process]:
        """The processes that were seen below Claude Code, or that left its tree unseen but still carry its id."""
        self._note_below()
        found = set()
        for process in psutil.process_iter(["environ", "cmdline", "status"]):
            environment, line = process.info["environ"] or {}, " ".join(process.info["cmdline"] or ())
            ours = process in self._below or environment.get("CLAUDE_PID") == str(self._claude.pid)
            hook = "CLAUDE_PROJECT_DIR" in environment and ("claude-hook" in line or f"{__package__}.worker" in line)
            if ours and not hook and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.add(process)
        return found


class Worker:
    def __init__(self, guard: Guard, claude: psutil.Process) -> None:
        self._adapter = Adapter(guard, read_only=READ_ONLY)
        self._claude = claude
        self._tools = Tools(self._adapter, claude)

    def serve(self, listener: socket.socket) -> None:
        while _is_alive(self._claude):
            if select.select([listener], [], [], TICK_SECONDS)[0] and _is_alive(self._claude):
                with suppress(OSError, ValueError):
                    self._take_call(listener)
            self._tools.settle()
        Path(listener.getsockname()).unlink(missing_ok=True)
        listener.close()
        self._tools.orphan_all()
        while self._tools.settle():
            select.select([], [], [], TICK_SECONDS)

    def _take_call(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        connection.settimeout(HOOK_SECONDS)
        with connection, connection.makefile("rw") as stream:
            print(json.dumps(self._answer(json.loads(stream.readline()))), file=stream, flush=True)

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        for call in request.get("ended", ()):
            self._tools.end(call, succeeded=request["succeeded"])
        if request.get("all_ended"):
            self._tools.end_all()
        stop = self._adapter.last_stop
        last_stop = stop.epoch if stop else 0
        # A stop ends a wait even if a resume has followed it.
        missed = stop if stop and request.get("last_stop", last_stop) != last_stop else None
        if not missed and self._admit(request):
            return {"again": False, "refusal": ""}
        refusal = missed or self._adapter.refusal_of(**_action(request))
        if not refusal or self._adapter.connecting or not (request["last"] or isinstance(refusal, Stopped)):
            return {"again": True, "last_stop": last_stop}
        if "start" in request:
            self._adapter.report(self._work_of(request).cut_short(refusal))
        return {"again": False, "refusal": str(refusal)}

    def _work_of(self, request: dict[str, Any]) -> Work:
        call = request["start"].partition("/")[2]  # Claude Code passes this on to an MCP server.
        work = self._adapter.tool_work(request["tool"], arguments=request.get("arguments") or None)
        return work.identify(ref=request.get("session"), call=call if is_unique(call) else "")

    def _admit(self, request: dict[str, Any]) -> bool:
        if "start" in request and request["tool"] not in DELEGATING:
            return self._tools.start(request["start"], self._work_of(request), shell=request["shell"])
        return not ("start" in request or request.get("spend")) or self._adapter.admits(**_action(request))


def _action(request: dict[str, Any]) -> dict[str, Any]:
    if "start" not in request:
        return {"kind": "spend", "tool": "", "effect": False}
    return {"kind": "delegate" if request["tool"] in DELEGATING else "write", "tool": request["tool"] or ANY_TOOL}


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    claude = psutil.Process(int(sys.argv[1]))
    if os.fork():  # Out of the hook's process tree, which Claude Code kills when the user interrupts it.
        os._exit(0)
    # No state folder: a successor must not take up the row of a worker that died with a tool in flight.
    settings = read_settings(worker_id=read_settings().worker_id or f"{socket.gethostname()}/claude-code", state_dir="")
    with Guard.from_settings(replace(settings, ends_with_its_process=False)) as guard:
        Worker(guard, claude).serve(socket.socket(fileno=0))


if __name__ == "__main__":
    main()
