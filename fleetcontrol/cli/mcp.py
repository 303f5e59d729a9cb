"""`fleetcontrol mcp -- COMMAND`."""

import argparse
import os
import subprocess
import sys
from contextlib import suppress

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import seconds
from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.integrations._boundaries import Boundaries
from fleetcontrol.guard.integrations._mcp_proxy import Proxy


def main(command: str, arguments: list[str]) -> int:
    options = _parser(command).parse_args(arguments)
    try:
        with Guard() as guard:
            server = _start(options.program, _child_env(guard, options.child) if options.child else None)
            # Streams of its own: the interpreter cannot exit while a thread is reading from `sys.stdin`.
            from_client, to_client = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
            proxy = Proxy(Boundaries(guard, options.read_only), server, to_client, options.grace)
            status = proxy.run(from_client)
    except ValueError as error:
        raise Failure(error) from None
    if proxy.killed_by:
        raise Failure(f"{proxy.killed_by}. The server did not confirm that its calls had ended, so it was killed.")
    return status if status >= 0 else 128 - status


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"fleetcontrol {command}",
        usage="%(prog)s [options] -- COMMAND...",
        description="Guard the tool calls of a stdio MCP server. Set FLEETCONTROL_URL and FLEETCONTROL_TOKEN.",
    )
    add = parser.add_argument
    add("--grace", type=seconds, default=5, metavar="SECONDS", help="how long a stop waits for calls to end (5)")
    add("--read-only", action="append", default=[], metavar="TOOL", help="a tool that has no side effect")
    add("--child", metavar="WORKER_ID", help="put the server, which has a guard of its own, on the roster as a child")
    add("program", nargs="+", metavar="COMMAND", help="the server and its arguments")
    return parser


def _child_env(guard: Guard, worker_id: str) -> dict[str, str]:
    while True:
        with suppress(Halted):
            return guard.child_env(worker_id)
        if guard.state == "run":
            raise Failure(f"Cannot put the child {worker_id!r} on the roster. Is the server reachable?")
        print("fleetcontrol mcp: waiting for the fleet to run before starting the server.", file=sys.stderr)
        guard.wait_until_running()


def _start(program: list[str], env: dict[str, str] | None) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(program, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except OSError as error:
        raise Failure(f"Cannot start {program[0]!r}: {error.strerror}.") from None
