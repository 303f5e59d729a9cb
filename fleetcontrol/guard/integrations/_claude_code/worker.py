"""The process that is on the roster for one Claude Code process, and answers its hooks."""

import json
import os
import select
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fleetcontrol.guard import Guard, Stopped
from fleetcontrol.guard.integrations._claude_code.tools import Tools
from fleetcontrol.guard.outcomes import cut_short
from fleetcontrol.guard.settings import read_settings

TICK_SECONDS = 0.5
HOOK_SECONDS = 5.0
# The tools of a subagent come through the hook one by one, so it can wait out a pause and not be in flight.
DELEGATING = {"Agent", "Task"}


class Worker:
    def __init__(self, guard: Guard, claude: psutil.Process) -> None:
        self._admission = guard._admission
        self._claude = claude
        self._tools = Tools(self._admission, claude)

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
        stop = self._admission.last_stop
        last_stop = stop.epoch if stop else 0
        # A stop ends a wait even if a resume has followed it.
        missed = Stopped(stop.epoch, stop.reason) if stop and request.get("last_stop", last_stop) != last_stop else None
        if not missed and self._admit(request):
            return {"again": False, "refusal": ""}
        refusal = missed or self._admission.refusal()
        if (
            not refusal
            or self._admission.wait_before_refusing()
            or not (request["last"] or isinstance(refusal, Stopped))
        ):
            return {"again": True, "last_stop": last_stop}
        if "start" in request:
            self._admission.unreported.add(cut_short(request["tool"], refusal, (), None))
            self._admission.changes.wake()
        return {"again": False, "refusal": str(refusal)}

    def _admit(self, request: dict[str, Any]) -> bool:
        if "start" not in request:
            return not request.get("spend") or self._admission.admits("spend")
        if request["tool"] in DELEGATING:
            return self._admission.admits("delegate")
        return self._tools.start(request["start"], request["tool"], shell=request["shell"])


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    claude = psutil.Process(int(sys.argv[1]))
    if os.fork():  # Out of the hook's process tree, which Claude Code kills when the user interrupts it.
        os._exit(0)
    # No state folder: a successor must not take up the row of a worker that died with a tool in flight.
    with Guard(worker_id=read_settings().worker_id or f"{socket.gethostname()}/claude-code", state_dir="") as guard:
        Worker(guard, claude).serve(socket.socket(fileno=0))


if __name__ == "__main__":
    main()
