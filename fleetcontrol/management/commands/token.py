"""The `token` command."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from datetime import datetime, timedelta
from typing import Any

from django.core.management import CommandError
from django.utils import timezone

from fleetcontrol.audit.hashing import rfc3339
from fleetcontrol.cli.arguments import add_labels, positive
from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.grants import find_user
from fleetcontrol.scopes.models import JOIN_OPTIONS
from fleetcontrol.scopes.tokens import (
    OVERLAP_SECONDS,
    add_scope_token,
    add_user_token,
    live_tokens,
    revoke_token,
    rotate_token,
)
from fleetcontrol.workers.agents import add_agent

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def duration(typed: str) -> int:
    if typed.strip() == "0":
        return 0
    if not (found := re.fullmatch(r"([0-9]{1,6}) *([smhd])", typed.strip().lower())):
        raise ArgumentTypeError("use a whole number and s, m, h or d, like 90d")
    return int(found[1]) * _UNITS[found[2]]


class Command(DatabaseCommand):
    help = "Make, list, rotate or revoke tokens. A new secret is printed alone."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = actions.add_parser("add", help="make a token")
        kind = add.add_mutually_exclusive_group(required=True)
        kind.add_argument("--user", metavar="NAME", help="one that acts as this user")
        kind.add_argument("--join", metavar="SCOPE", help="one that enrols workers in this scope")
        kind.add_argument("--observer", metavar="SCOPE", help="one that reports on workers in this scope")
        kind.add_argument("--gateway", metavar="SCOPE", help="one for a gateway, which serves this scope's agents")
        kind.add_argument("--agent", metavar="SCOPE", help="an agent's key, for the agent called --name in this scope")
        add.add_argument("--gated", action="store_true", help="all its workers' side effects pass through the gate")
        add.add_argument("--may-continue", action="store_true", help="its workers may go on while out of contact")
        add.add_argument("--adds-scopes", action="store_true", help="its workers may add scopes below its own")
        add.add_argument("--name", default="", help="a name to know it by")
        add_labels(add, "a label that all its workers carry")
        actions.add_parser("list", help="show each token's id, expiry and last use, between tabs")
        rotate = actions.add_parser("rotate", help="give a token a new secret")
        rotate.add_argument(
            "--overlap", type=duration, default=OVERLAP_SECONDS, help="how long the old one works (default: 1d)"
        )
        for action, default in ((add, "never"), (rotate, "as long as before")):
            action.add_argument("--expires-in", type=duration, metavar="TIME", help=f"like 90d (default: {default})")
        for action in (rotate, actions.add_parser("revoke", help="end a token")):
            action.add_argument("id", type=positive)

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        seconds = options.get("expires_in")
        expiry = {} if seconds is None else {"expires_at": timezone.now() + timedelta(seconds=seconds)}
        if action == "add":
            self.stdout.write(_add(expiry, **options))
        elif action == "rotate":
            overlap = options["overlap"]
            _, secret = rotate_token(actor=COMMAND_LINE, token_id=options["id"], overlap_seconds=overlap, **expiry)
            self.stdout.write(secret)
        elif action == "revoke":
            revoke_token(actor=COMMAND_LINE, token_id=options["id"])
            self.stdout.write(f"Revoked token {options['id']}.")
        else:
            self._list()

    def _list(self) -> None:
        self.stdout.write("id\tkind\tfor\texpires\tlast used\tname")
        for token in live_tokens().order_by("pk"):
            times = [rfc3339(at.replace(microsecond=0)) if at else "-" for at in (token.expires_at, token.last_used_at)]
            self.stdout.write(
                "\t".join([str(token.pk), token.kind, str(token.scope or token.user), *times, token.name])
            )


def _add(expiry: dict[str, datetime], *, user: str | None, name: str, **options: Any) -> str:
    labels, expires_at = options["labels"], expiry.get("expires_at")
    if labels and options["join"] is None and options["agent"] is None:
        raise CommandError("--label goes with --join or --agent.", returncode=2)
    chosen = {option: True for option in JOIN_OPTIONS if options[option]}
    if chosen and options["join"] is None:
        raise CommandError(f"--{min(chosen).replace('_', '-')} goes with --join.", returncode=2)
    if user is not None:
        return add_user_token(actor=COMMAND_LINE, user=find_user(user), name=name, **expiry)[1]
    if options["agent"] is not None:
        if not name.strip():
            raise CommandError("--agent needs --name, which the roster shows.", returncode=2)
        return add_agent(
            actor=COMMAND_LINE, scope=options["agent"], worker_id=name, labels=labels, expires_at=expires_at
        )[1]
    kind = next(each for each in ("join", "observer", "gateway") if options[each] is not None)
    return add_scope_token(
        actor=COMMAND_LINE, kind=kind, scope=options[kind], name=name, labels=labels, expires_at=expires_at, **chosen
    )[1]
