"""The `user` command."""

import sys
from argparse import ArgumentParser
from getpass import getpass
from typing import Any

from django.core.management import CommandError

from fleetcontrol.logins.totp import disable_totp
from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.notifications.messages import board_link
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.invitations import Purpose, invite
from fleetcontrol.scopes.people import add_user, change_password, hash_password
from fleetcontrol.sweep.health import link_to_the_server


class Command(DatabaseCommand):
    help = "Add a user, or let one back in."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = actions.add_parser("add", help="add a user; with no terminal and no password, it has tokens only")
        add.add_argument("--admin", action="store_true", help="grant admin and owner on *")
        add.add_argument("--email", default="")
        for action in (add, actions.add_parser("password", help="set a user's password")):
            action.add_argument("name")
            action.add_argument("--password-stdin", action="store_true", help="read the password from standard input")
        actions.add_parser("link", help="print a link that logs a user in, once").add_argument("name")
        actions.add_parser("reset-totp", help="turn off two-step login, for a lost device").add_argument("name")

    def handle(self, *args: Any, action: str, name: str, **options: Any) -> None:
        if action == "link":
            secret = invite(actor=COMMAND_LINE, username=name, purpose=Purpose.LOG_IN)
            link_to_the_server()
            self.stdout.write(board_link("board:invitation", secret))
        elif action == "reset-totp":
            user = disable_totp(actor=COMMAND_LINE, username=name)
            self.stdout.write(f"Turned off two-step login for {user.username}.")
        else:
            self._with_password(action, name, **options)

    def _with_password(self, action: str, name: str, *, password_stdin: bool, **options: Any) -> None:
        password = sys.stdin.readline().rstrip("\r\n") if password_stdin else _ask_password()
        if action == "password":
            user = change_password(actor=COMMAND_LINE, username=name, password_hash=hash_password(password))
            self.stdout.write(f"Set the password of {user.username}.")
            return
        hashed = hash_password(password) if password or password_stdin else ""
        user = add_user(
            actor=COMMAND_LINE, username=name, email=options["email"], password_hash=hashed, admin=options["admin"]
        )
        self.stdout.write(f"Added {user.username}{'' if hashed else ', with no password: it has tokens only'}.")


def _ask_password() -> str:
    if not sys.stdin.isatty():
        return ""
    if (password := getpass("Password: ")) and password != getpass("Again: "):
        raise CommandError("The two passwords differ.")
    return password
