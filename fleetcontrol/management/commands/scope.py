"""The `scope` command."""

from argparse import ArgumentParser
from typing import Any

from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.tree import add_scope


class Command(DatabaseCommand):
    help = "Add a scope, and its missing ancestors."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_subparsers(dest="action", required=True).add_parser("add", help="add a scope")
        add.add_argument("name", help="a path, like fleet:research/crawlers")

    def handle(self, *args: Any, name: str, **options: Any) -> None:
        self.stdout.write(f"Added {add_scope(actor=COMMAND_LINE, name=name).name}.")
