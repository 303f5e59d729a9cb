"""What the commands that work on the database share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command
from django.db import Error, connection
from filelock import FileLock

from fleetcontrol.backups.seal import TABLE as BACKUP_TABLE
from fleetcontrol.refusals import Refusal

_MIGRATION_LOCK = 0x666C656574


class DatabaseCommand(BaseCommand):
    """Migrates first, so that any of them can be the first command ever run."""

    requires_system_checks = ()
    suppressed_base_arguments = {
        "--force-color",
        "--no-color",
        "--pythonpath",
        "--settings",
        "--traceback",
        "--verbosity",
        "--version",
    }

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            migrate()
            return super().execute(*args, **options)
        except Refusal as refusal:
            raise CommandError(f"{refusal.field}: {refusal.message}" if refusal.field else refusal.message) from None
        except Error as error:
            raise CommandError(f"The database failed: {error}") from None


def migrate() -> None:
    with alone():
        if BACKUP_TABLE in connection.introspection.table_names():
            raise CommandError(
                f"{connection.settings_dict['NAME']} is a backup, or was moved to PostgreSQL, so it may lack a halt. "
                "Set DATABASE_URL, or put it to use with `fleetcontrol restore --replace`."
            )
        call_command("migrate", verbosity=0, skip_checks=True)


@contextmanager
def alone() -> Iterator[None]:
    """Several servers may start at once, or one during a restore."""
    if connection.vendor != "postgresql":
        with FileLock(settings.DATA_DIR / "migrate.lock"):
            yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [_MIGRATION_LOCK])
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [_MIGRATION_LOCK])
