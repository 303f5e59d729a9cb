"""The tool calls of one Claude Code process that are in flight."""

from contextlib import suppress
from dataclasses import dataclass

import psutil

from fleetcontrol.guard.admission import Admission, Label, describe
from fleetcontrol.guard.outcomes import Outcome, cut_short


@dataclass
class _Call:
    label: Label
    earlier: set[psutil.Process] | None  # For a shell command, the processes that it did not start.
    succeeded: bool | None = None  # None until Claude Code is done with it.


class Tools:
    """A call is in flight until Claude Code is done with it, and every process that it may have started has ended."""

    def __init__(self, admission: Admission, claude: psutil.Process) -> None:
        self._admission = admission
        self._claude = claude
        self._calls: dict[str, _Call] = {}
        self._below: set[psutil.Process] = set()

    def start(self, call_id: str, tool: str, *, shell: bool) -> bool:
        if not self._admission.enter(label := ("write", tool)):
            return False
        if again := self._calls.get(call_id):  # The hook is installed twice, or the model reuses ids.
            self._admission.leave(label, False)
            again.succeeded = None
        else:
            self._note_below()
            self._calls[call_id] = _Call(label, self._processes() if shell else None)
        return True

    def end(self, call_id: str, *, succeeded: bool) -> None:
        if (call := self._calls.get(call_id)) and call.succeeded is None:
            call.succeeded = succeeded

    def end_all(self) -> None:
        for call_id in self._calls:
            self.end(call_id, succeeded=False)

    def orphan_all(self) -> None:
        """Claude Code has died, and any process that it left, such as an MCP server, may be going on with a call."""
        for call in self._calls.values():
            if call.succeeded is None and call.earlier is None:
                call.earlier = set()
        self.end_all()

    def settle(self) -> bool:
        """Let go of what is over. Returns whether anything is still in flight."""
        if self._calls:
            self._note_below()
        ended = {call_id: call for call_id, call in self._calls.items() if call.succeeded is not None}
        # Twice, because one listing can miss both a process that forks and exits, and its child.
        shell = any(call.earlier is not None for call in ended.values())
        running = self._processes() | self._processes() if shell else set()
        for call_id, call in ended.items():
            if call.earlier is None or running <= call.earlier:
                self._report(self._calls.pop(call_id))
                self._admission.leave(call.label, bool(call.succeeded))
        return bool(self._calls)

    def _report(self, call: _Call) -> None:
        if self._admission.view.state != "run" and (halt := self._admission.refusal()):
            name, effects = call.label[1], (describe(call.label),)
            done = Outcome(name, "completed", effects=effects)
            self._admission.unreported.add(done if call.succeeded else cut_short(name, halt, effects, None))
            self._admission.changes.wake()

    def _note_below(self) -> None:
        """They are remembered, because they are no longer its descendants once it, or a launcher, has gone."""
        self._below = {process for process in self._below if process.is_running()}
        with suppress(psutil.NoSuchProcess):
            self._below |= set(self._claude.children(recursive=True))

    def _processes(self) -> set[psutil.Process]:
        """Those that were seen below Claude Code, and those that left its tree unseen but still carry its id."""
        self._note_below()
        found = set()
        for process in psutil.process_iter(["environ", "cmdline", "status"]):
            environment, line = process.info["environ"] or {}, " ".join(process.info["cmdline"] or ())
            ours = process in self._below or environment.get("CLAUDE_PID") == str(self._claude.pid)
            hook = "CLAUDE_PROJECT_DIR" in environment and ("claude-hook" in line or f"{__package__}.worker" in line)
            if ours and not hook and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.add(process)
        return found
