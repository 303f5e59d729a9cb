"""The `secrets` command."""

from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.encryption.fields import in_the_clear, under
from fleetcontrol.encryption.keys import own_keys
from fleetcontrol.encryption.rekeying import columns, count, rekey
from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.sweep.unreadable import forget_fences, report


class Command(DatabaseCommand):
    help = "Check that the secret key opens the stored secrets, or encrypt them under a new one."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        actions.add_parser("check", help="say which keys are in use, and what cannot be read")
        actions.add_parser("rekey", help="encrypt all again, under FLEETCONTROL_SECRET_KEY or else a new key")
        actions.add_parser("forget-fences", help="with the key lost, give up lifting the fences made under it")

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        if action == "forget-fences":
            names = forget_fences(actor=COMMAND_LINE)
            self.stdout.write("\n".join(["Enable these by hand:", *names]) if names else "Every fence can be lifted.")
            return
        self._rekey() if action == "rekey" else self._check()
        if lines := report():
            raise CommandError("\n".join(lines))

    def _check(self) -> None:
        for place, key_id in enumerate(own_keys()):
            values = sum(rows.filter(under(column, key_id)).count() for rows, column in columns())
            self.stdout.write(f"Under the {'old' if place else 'present'} key {key_id}: {values:,}")
        if plain := count(in_the_clear):
            raise CommandError("\n".join([*report(), f"Not yet encrypted: {plain:,}. Restart `serve` with its key."]))

    def _rekey(self) -> None:
        try:
            key, done = rekey()
        except OSError as error:
            raise CommandError(f"Cannot change the key: {error}") from None
        with write():
            COMMAND_LINE.audit(Action.SECRETS_REKEYED, ROOT, key=key.id, values=done)
        self.stdout.write(f"Encrypted {done:,} secret(s) again, under the key {key.id}.")
        if settings.GIVEN_KEY:
            self.stdout.write("Take a backup. Then only earlier backups need FLEETCONTROL_OLD_SECRET_KEY.")
        else:
            self.stdout.write(
                f"Copy {settings.KEY_FILE} to a safe place, take a backup, and restart the server, which logs everyone "
                f"out. Earlier backups need the keys in {settings.OLD_KEYS_FILE}."
            )
