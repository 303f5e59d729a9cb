"""`mcp`: guard the tool calls of a stdio MCP server.

    client ── wrapper ── reaper ── proxy ── server ── whatever it starts

The wrapper and the reaper are those of `run`, and the proxy is their supervisor. So the server dies with any of them.
"""

import os
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from functools import partial

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import seconds
from fleetcontrol.cli.mcp.proxy import ENDING_SIGNALS, Proxy, log
from fleetcontrol.cli.mcp.server import Server
from fleetcontrol.cli.run import named_after
from fleetcontrol.cli.run.processes import end_as
from fleetcontrol.cli.run.supervisor import log_without_blocking
from fleetcontrol.cli.run.wrapper import Relay, fork_supervisor
from fleetcontrol.guard import Guard
from fleetcontrol.guard.adapter import Adapter
from fleetcontrol.guard.settings import Settings, checked_worker_id, read_settings


def main(command: str, arguments: list[str]) -> int:
    options = _parse(command, arguments)
    try:
        settings = read_settings()
        options.child = options.child and checked_worker_id(options.child)
    except ValueError as error:
        raise Failure(error) from None
    settings = named_after(options.program, settings)
    sys.set_int_max_str_digits(0)  # A tool's arguments may hold any number.
    if sys.platform == "linux":
        fork_supervisor(partial(_supervise, options, settings))
    end_as(_supervise(options, settings, None, set()))


def _parse(command: str, arguments: list[str]) -> Namespace:
    parser = ArgumentParser(
        prog=f"fleetcontrol {command}",
        usage="%(prog)s [options] -- COMMAND...",
        description="Guard the tool calls of a stdio MCP server. Set FLEETCONTROL_URL and FLEETCONTROL_TOKEN.",
    )
    add = parser.add_argument
    add("--grace", type=seconds, default=5, metavar="SECONDS", help="how long a cancelled call has to end (5)")
    add("--read-only", action="append", default=[], metavar="TOOL", help="a tool that has no side effect")
    add("--child", metavar="WORKER_ID", help="put the server, which has a guard of its own, on the roster as a child")
    add("program", nargs="+", metavar="COMMAND", help="the server and its arguments")
    return parser.parse_args(arguments)


def _supervise(options: Namespace, settings: Settings, relay: Relay | None, signal_mask: set[int]) -> int:
    if relay:
        os.setsid()  # Clients end a server by signalling its process group.
    messages = log_without_blocking(f"fleetcontrol mcp {settings.name}")
    with Guard.from_settings(settings) as guard:
        proxy = Proxy(Adapter(guard, read_only=options.read_only), options.grace, options.child)
        _listen_for_signals(proxy, relay)
        try:
            code = proxy.run(partial(Server, options.program, signal_mask=signal_mask))
        except Failure as failure:
            log.error("%s", failure)
            code = 1
    messages.stop()
    return code


def _listen_for_signals(proxy: Proxy, relay: Relay | None) -> None:
    def pass_on(relay: Relay) -> None:
        number = 0
        while number != signal.SIGKILL:
            for number, _ in relay.receive(60):
                proxy.take_signal(number)
            proxy.wake()

    if relay:
        relay.wake_on_child_exit()
        threading.Thread(target=pass_on, args=(relay,), daemon=True).start()
    else:
        for number in ENDING_SIGNALS:
            signal.signal(number, lambda number, _: proxy.take_signal(number))
