"""`claude`, which starts Claude Code with the hook, and `claude-hook`, one call of it."""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from argparse import ArgumentParser
from typing import Any, NoReturn

from fleetcontrol.guard.adapter import fingerprint

BLOCK = 2  # Any other failure lets the tool run.
GATES = ("UserPromptSubmit", "PreToolUse", "PostToolBatch")
REPORTS = ("PostToolUse", "PostToolUseFailure", "Stop")
# Shorter than any timeout that Claude Code gives a hook by default.
DEFAULT_WAIT = 30
WAIT_IN_SETTINGS = 86_400
LONGEST_WAIT = 1_000_000  # Claude Code's timers overflow at 24 days.
OVERTIME_SECONDS = 20
ASK_EVERY_SECONDS = 0.25
# With either of the first two, Claude Code runs no hook of any settings. The third would replace the hook's.
UNHOOKING_FLAGS = {"--bare", "--safe-mode", "--settings"}
UNHOOKING_VARIABLES = ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE")
# -P, or a folder named fleetcontrol in the project would be run in place of this package.
FLEETCONTROL = (sys.executable, "-P", "-m", "fleetcontrol")


def main(command: str, arguments: list[str]) -> int:
    if command == "claude" and arguments in (["-h"], ["--help"]):
        print("usage: fleetcontrol claude [ARGUMENT ...]\n\nStart Claude Code, guarded. See `claude --help`.")
        return 0
    if command == "claude":
        _start_claude(arguments)
    parser = ArgumentParser(f"fleetcontrol {command}", description="Guard Claude Code, as its hook.")
    parser.add_argument("--settings", action="store_true", help="print the settings that install this hook")
    parser.add_argument("--wait", type=int, metavar="SECONDS", help="how long to sit out a pause before ending the run")
    options = parser.parse_args(arguments)
    if not 0 <= (options.wait or 0) <= LONGEST_WAIT:
        parser.error(f"--wait takes 0 to {LONGEST_WAIT} seconds")
    if options.settings:
        print(json.dumps(_settings(WAIT_IN_SETTINGS if options.wait is None else options.wait), indent=2))
        return 0
    return _answer(DEFAULT_WAIT if options.wait is None else options.wait)


def _start_claude(arguments: list[str]) -> NoReturn:
    if not (claude := shutil.which("claude")):
        sys.exit("fleetcontrol claude: No command 'claude'. Install Claude Code, or add its folder to PATH.")
    flags = {argument.partition("=")[0] for argument in arguments}
    if flags & UNHOOKING_FLAGS or any(os.environ.get(name, "0") not in ("", "0") for name in UNHOOKING_VARIABLES):
        os.execv(sys.executable, [*FLEETCONTROL, "run", "--", claude, *arguments])
    os.execv(claude, [claude, "--settings", json.dumps(_settings(WAIT_IN_SETTINGS)), *arguments])


def _settings(wait: int) -> dict[str, Any]:
    line = shlex.join([*FLEETCONTROL, "claude-hook", "--wait", str(wait)])
    gate = {"command": f"{line} || exit {BLOCK}", "timeout": wait + 2 * OVERTIME_SECONDS, "onFailure": "block"}
    hooks = dict.fromkeys(GATES, gate) | {name: {"command": line} for name in REPORTS}
    return {
        "hooks": {name: [{"hooks": [{"type": "command", **hook}]}] for name, hook in hooks.items()},
        "disableAllHooks": False,
        "env": dict.fromkeys(UNHOOKING_VARIABLES, "0"),
    }


def _answer(wait: int) -> int:
    name = None
    try:
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, _give_up)
        signal.alarm(wait + OVERTIME_SECONDS)
        event = json.load(sys.stdin.buffer)
        if (name := event["hook_event_name"]) not in GATES + REPORTS:
            raise ValueError(f"it does not handle {name!r}")
        if refusal := _ask(_essentials(event), wait):
            print(json.dumps(_refuse(name, refusal)), flush=True)
    except BaseException as error:
        print(f"The fleetcontrol hook failed ({type(error).__name__}: {error}). Do not retry.", file=sys.stderr)
        return 1 if name in REPORTS else BLOCK  # To block `Stop` would keep Claude Code going.
    return 0


def _essentials(event: dict[str, Any]) -> dict[str, Any]:
    """The part of a hook's event that the worker needs. A tool's input and output may be huge or secret."""
    name = event["hook_event_name"]
    agent = event.get("agent_id", "")  # Behind some gateways, a call's id is unique only within one conversation.
    if name == "PreToolUse":
        starts_processes = "command" in event.get("tool_input", ())
        call = {"tool": str(event["tool_name"]), "arguments": fingerprint(event.get("tool_input"))}
        call["session"] = str(event.get("session_id", ""))[:200]
        return {"start": f"{agent}/{event['tool_use_id']}", "shell": starts_processes, **call}
    if name == "Stop":
        return {"all_ended": event.get("background_tasks") == []}
    calls = {"UserPromptSubmit": [], "PostToolBatch": event.get("tool_calls", [])}.get(name, [event])
    return {
        "ended": [f"{agent}/{call['tool_use_id']}" for call in calls],
        "succeeded": name == "PostToolUse",
        "spend": name in GATES,
    }


def _ask(request: dict[str, Any], wait: int) -> str:
    """The worker's refusal, or nothing. The hook does the waiting, so nothing is admitted for one that was killed."""
    # Imported here, so that a failure blocks the tool too.
    from fleetcontrol.guard.integrations._claude_code.client import WorkerClient

    worker, began = WorkerClient(), time.monotonic()
    while True:
        waited = time.monotonic() - began
        answer = worker.ask(request | {"last": waited >= wait})
        if not answer["again"]:
            return str(answer["refusal"])
        request["last_stop"] = answer["last_stop"]
        time.sleep(ASK_EVERY_SECONDS)


def _refuse(name: str, refusal: str) -> dict[str, Any]:
    reason = f"fleetcontrol refused this. Do not retry it, or try another way. {refusal}"
    denial = {"hookEventName": name, "permissionDecision": "deny", "permissionDecisionReason": reason}
    decision = {"hookSpecificOutput": denial} if name == "PreToolUse" else {"decision": "block", "reason": reason}
    return {**decision, "continue": False, "stopReason": reason}


def _give_up(number: int, _: object) -> NoReturn:
    raise TimeoutError("no answer in time" if number == signal.SIGALRM else "it was told to end")
