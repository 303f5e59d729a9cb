"""`run`: guard a program that has no guard of its own.

    wrapper ── reaper ── supervisor ── program ── whatever it starts

The wrapper is the process that the user started, and shares the program's process group, so a terminal and job control
work as they would without it. The supervisor holds the guard, in a session of its own, where Ctrl-Z and a signal to the
group do not reach it. If either is killed, the program's tree is killed. The reaper does that if both are.
"""

import hashlib
import os
import shutil
import socket
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import psutil

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import seconds
from fleetcontrol.guard.masking import clean_text
from fleetcontrol.guard.settings import LONGEST_WORKER_ID, Settings, read_settings


def main(command: str, arguments: list[str]) -> int:
    options = _parse(command, arguments)
    if sys.platform != "linux":
        raise Failure("This needs Linux: elsewhere, a child that detaches itself could not be found and stopped.")
    from fleetcontrol.cli.run.processes import NOT_FOUND
    from fleetcontrol.cli.run.supervisor import wrap

    try:
        settings = read_settings()
    except ValueError as error:
        raise Failure(error) from None
    name = options.command[0]
    if not shutil.which(name, os.F_OK):
        print(f"fleetcontrol run: No command {name!r}.", file=sys.stderr)
        return NOT_FOUND
    settings = named_after(options.command, settings)
    settings = replace(
        settings, worker_id=settings.worker_id or _program_on_host(options.command), tells_actions_apart=False
    )
    return wrap(options.command, settings, wait=not options.no_wait, grace=options.grace)


def named_after(command: list[str], settings: Settings) -> Settings:
    """The settings of a program's supervisor. By default its name is the program's and a hash of the rest."""
    # If all of `run` is killed at once, the program's children go on.
    settings = replace(settings, ends_with_its_process=False)
    if settings.worker_id:
        return replace(settings, name=settings.worker_id)
    own = psutil.Process().as_dict(["cmdline", "cwd"])
    mark = hashlib.sha256(ascii([command, own["cwd"], settings.state_dir]).encode()).hexdigest()[:4]
    if sum(each.info == own for each in psutil.process_iter(["cmdline", "cwd"])) > 1:
        mark += f"-{os.getpid()}"
    return replace(settings, name=f"{_program_on_host(command)[: LONGEST_WORKER_ID - 20]}-{mark}")


def _program_on_host(command: list[str]) -> str:
    return clean_text(f"{socket.gethostname()}/{Path(command[0]).name}", LONGEST_WORKER_ID)


def _parse(command: str, arguments: list[str]) -> Namespace:
    parser = ArgumentParser(
        f"fleetcontrol {command}",
        usage="%(prog)s [--no-wait] [--grace SECONDS] -- COMMAND...",
        description="Run a program as a worker. A pause freezes it and all that it started; a stop ends them.",
        epilog="Reads FLEETCONTROL_URL and FLEETCONTROL_TOKEN (a join token or a worker's).",
    )
    parser.add_argument("--no-wait", action="store_true", help="exit 75 if it may not start now, instead of waiting")
    parser.add_argument(
        "--grace", type=seconds, default=10, metavar="SECONDS", help="on a stop, from SIGTERM to SIGKILL (default: 10)"
    )
    parser.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="the program and its arguments")
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("name the program after --")
    return options
