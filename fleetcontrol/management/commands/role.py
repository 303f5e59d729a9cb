"""The `role` command."""

from argparse import ArgumentParser
from typing import Any

from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.grants import grant_role
from fleetcontrol.scopes.models import Role


class Command(DatabaseCommand):
    help = "Grant a role on a scope and all below it."

    def add_arguments(self, parser: ArgumentParser) -> None:
        grant = parser.add_subparsers(dest="action", required=True).add_parser("grant", help="grant a role")
        grant.add_argument("user")
        grant.add_argument("role", type=lambda typed: typed.strip().lower(), choices=Role.values)
        grant.add_argument("scope")

    def handle(self, *args: Any, user: str, role: str, scope: str, **options: Any) -> None:
        grant = grant_role(actor=COMMAND_LINE, user=user, role=role, scope=scope)
        self.stdout.write(f"{grant.user.username} is {grant.role} of {grant.scope.name}.")
