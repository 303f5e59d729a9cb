from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.grants import find_user
from fleetcontrol.scopes.tokens import add_scope_token, add_user_token


class Command(DatabaseCommand):
    help = "Make a token, and print it alone."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_subparsers(dest="action", required=True).add_parser("add", help="make a token")
        kind = add.add_mutually_exclusive_group(required=True)
        kind.add_argument("--user", metavar="NAME", help="one that acts as this user")
        kind.add_argument("--join", metavar="SCOPE", help="one that enrols workers in this scope")
        kind.add_argument("--observer", metavar="SCOPE", help="one that reports on workers in this scope")
        add.add_argument("--gated", action="store_true", help="all its workers' side effects pass through the gate")
        add.add_argument("--name", default="", help="a label to know it by")

    def handle(self, *args: Any, user: str | None, gated: bool, name: str, **options: Any) -> None:
        if gated and options["join"] is None:
            raise CommandError("--gated goes with --join.", returncode=2)
        if user is not None:
            _, secret = add_user_token(actor=COMMAND_LINE, user=find_user(user), name=name)
        else:
            kind = "observer" if options["join"] is None else "join"
            _, secret = add_scope_token(actor=COMMAND_LINE, kind=kind, scope=options[kind], gated=gated, name=name)
        self.stdout.write(secret)
