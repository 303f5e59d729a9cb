"""The `fleetcontrol` command. It loads Django only for the commands that work on the database."""

import gc
import os
import sys
from importlib import import_module
from typing import NoReturn

from fleetcontrol.cli.distributions import NO_SERVER, describe_version, has_server

# Each command's module, which has `main(command, arguments) -> int`. None is a Django command.
_COMMANDS: dict[str, tuple[str | None, str]] = {
    "serve": (None, "migrate, then serve the board and the API"),
    "stack": (None, "serve with PostgreSQL, Redis and Celery, all on this machine"),
    "demo": ("fleetcontrol.demo.launch", "try it on a throwaway fleet of real worker processes"),
    "pause": ("fleetcontrol.cli.decisions", "let work in flight finish, and start no more"),
    "stop": ("fleetcontrol.cli.decisions", "cancel work in flight too, and fence credentials"),
    "resume": ("fleetcontrol.cli.decisions", "let a scope run again"),
    "approve": ("fleetcontrol.cli.decisions", "be the second owner of a resume"),
    "override": (None, "stand in for the second owner, on the server's host; everyone is told"),
    "status": ("fleetcontrol.cli.status", "show a scope's state, and who is unaccounted for"),
    "scopes": ("fleetcontrol.cli.incident", "list the scopes"),
    "workers": ("fleetcontrol.cli.incident", "list a scope's workers, worst first"),
    "vouch": ("fleetcontrol.cli.incident", "state that workers have stopped"),
    "retire": ("fleetcontrol.cli.incident", "take workers off the roster for good"),
    "fence": ("fleetcontrol.cli.incident", "take workers' credentials away"),
    "lift": ("fleetcontrol.cli.incident", "give them back"),
    "escalations": ("fleetcontrol.cli.incident", "list the escalations that are open"),
    "take": ("fleetcontrol.cli.incident", "take an escalation, which stops its paging for a while"),
    "interruptions": ("fleetcontrol.cli.incident", "list the work that was cut short"),
    "dealt-with": ("fleetcontrol.cli.incident", "mark interruptions as dealt with"),
    "report": ("fleetcontrol.cli.incident", "show a halt's incident report"),
    "run": ("fleetcontrol.cli.run", "guard a program that has no guard of its own"),
    "gateway": ("fleetcontrol.cli.gateway", "hold or cut the model and tool calls of unmodified agents"),
    "claude": ("fleetcontrol.guard.integrations._claude_code.hook", "start Claude Code, guarded"),
    "claude-hook": ("fleetcontrol.guard.integrations._claude_code.hook", "guard Claude Code, as its hook"),
    "watch": ("fleetcontrol.management.watch", "report the workers whose containers have terminated"),
    "apply": ("fleetcontrol.cli.settings_file", "make scopes, roles, channels and the like match a file"),
    "export": ("fleetcontrol.cli.settings_file", "print that file"),
    "check-guard": ("fleetcontrol.demo.check_guard", "see which promises a worker in any language keeps"),
    "readiness": ("fleetcontrol.cli.readiness", "check that a stop of a scope would work"),
    "drill": ("fleetcontrol.cli.drill", "rehearse a halt, or call the roll, halting no real worker"),
    "mcp": ("fleetcontrol.cli.mcp", "guard the tool calls of a stdio MCP server"),
    "audit": ("fleetcontrol.management.audit", "verify or export the history"),
    "backup": ("fleetcontrol.management.backups", "copy the database to one file, while it is in use"),
    "restore": ("fleetcontrol.management.backups", "check a backup, and put it in place, paused"),
    "move": ("fleetcontrol.management.backups", "move from SQLite to PostgreSQL"),
    "secrets": (None, "check the secret key, or encrypt under a new one"),
    "user": (None, "add a user, or let one back in"),
    "token": (None, "make, list, rotate or revoke tokens"),
    "scope": (None, "add a scope"),
    "role": (None, "grant a role"),
}


class Failure(Exception):
    """Ends a command with this message and exit status 1. `status` is the API's, if that refused."""

    def __init__(self, message: object, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def main() -> NoReturn:
    command, *arguments = sys.argv[1:] or [""]
    if command in ("-h", "--help", "help"):
        print(_usage())
        sys.exit(0)
    if command == "--version":
        print(describe_version())
        sys.exit(0)
    try:
        sys.exit(_run(command, arguments))
    except Failure as failure:
        sys.exit(f"fleetcontrol {command}: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


def start_django() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetcontrol.settings"
    # Loading and migrating make many objects that all stay, and would by default be searched again and again.
    gc.set_threshold(50_000, 20, 20)
    import django
    from django.core.exceptions import ImproperlyConfigured

    try:
        django.setup()
    except (ImproperlyConfigured, OSError) as error:
        raise Failure(f"Cannot start with these settings: {error}") from None


def _run(command: str, arguments: list[str]) -> int:
    module, _ = _COMMANDS.get(command, (None, ""))
    if _is_installed(module):
        return int(import_module(module).main(command, arguments)) if module else _run_in_django(command, arguments)
    if command in _COMMANDS:
        raise Failure(NO_SERVER)
    return _refuse_unknown(command)


def _is_installed(module: str | None) -> bool:
    return (module or "").startswith(("fleetcontrol.cli.", "fleetcontrol.guard.")) or has_server()


def _run_in_django(command: str, arguments: list[str]) -> int:
    """Run a command that needs the database, or one of Django's own, such as `makemigrations`."""
    start_django()
    from django.core.management import execute_from_command_line, get_commands

    if command not in get_commands():
        return _refuse_unknown(command)
    execute_from_command_line(["fleetcontrol", command, *arguments])
    return 0


def _refuse_unknown(command: str) -> int:
    print(_usage(), f"\nNo command {command!r}." if command else "", file=sys.stderr)
    return 2


def _usage() -> str:
    lines = [f"  {name:<15}{summary}" for name, (module, summary) in _COMMANDS.items() if _is_installed(module)]
    return "\n".join(["usage: fleetcontrol COMMAND [--help]", "", *lines, ""])
