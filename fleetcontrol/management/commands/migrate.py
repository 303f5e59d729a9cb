"""Django's `migrate`, which here also refuses a newer database and encrypts an older one's secrets."""

from typing import Any

from django.conf import settings
from django.core.management import CommandError
from django.core.management.commands import migrate
from django.db import connection

from fleetcontrol.encryption.rekeying import encrypt_the_plain
from fleetcontrol.operations.databases import refuse_newer
from fleetcontrol.validation.refusals import Refusal


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        try:
            refuse_newer()
        except Refusal as refusal:
            raise CommandError(refusal.message) from None
        super().handle(*args, **options)
        is_whole = not any(options[name] for name in ("app_label", "plan", "check_unapplied", "fake", "prune"))
        # With PostgreSQL a generated key may be any machine's, so only `serve` takes it for the installation's.
        if is_whole and (settings.GIVEN_KEY or connection.vendor == "sqlite"):
            encrypt_the_plain()
