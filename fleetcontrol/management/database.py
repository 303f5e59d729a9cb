"""What the commands that work on the database share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import httpx
from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command
from django.db import Error, connection
from filelock import FileLock

from fleetcontrol.guard.outbound import http_client
from fleetcontrol.guard.settings import server_url, setting
from fleetcontrol.operations.backup import TABLE as BACKUP_TABLE
from fleetcontrol.operations.databases import describe, has_tables, make_private, refuse_foreign, refuse_newer
from fleetcontrol.sweep.models import SweepState
from fleetcontrol.validation.refusals import Conflict, Refusal

_MIGRATION_LOCK = 0x666C656574
_ASKING_SECONDS = 5


class DatabaseCommand(BaseCommand):
    """Migrates first, so that any of them can be the first command ever run."""

    works_for_the_server = True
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
            if self.works_for_the_server:
                require_servers_database()
            migrate()
            return super().execute(*args, **options)
        except Refusal as refusal:
            raise CommandError(f"{refusal.field}: {refusal.message}" if refusal.field else refusal.message) from None
        except Error as error:
            raise CommandError(f"The database failed: {error}") from None


def require_servers_database(*, of_any_release: bool = False) -> None:
    """With FLEETCONTROL_URL set, that server's installation is meant. Refuse a database that is seen to be another."""
    refuse_foreign()
    if not of_any_release:
        refuse_newer()
    if not (url := server_url(setting("URL"))):
        return
    installed, before = has_tables(), _last_sweep()
    try:
        with http_client(base_url=url, timeout=_ASKING_SECONDS) as client:
            answer = client.get("/healthz")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError):
        # The server may be down, or about to be started for the first time on a database that was named for it.
        another = not (installed or setting("DATA_DIR") or os.environ.get("DATABASE_URL"))
    else:
        another = not installed or _swept_elsewhere(answer, before, _last_sweep())
    if another:
        raise Conflict(
            f"This command works on the database, and {describe()} is not that of the server in FLEETCONTROL_URL. "
            "Run it with the server's FLEETCONTROL_DATA_DIR or DATABASE_URL, or use the board. "
            "If you mean another installation, unset FLEETCONTROL_URL."
        )


def _last_sweep() -> datetime | None:
    return SweepState.objects.values_list("ran_at", flat=True).first() if has_tables() else None


def _swept_elsewhere(health: httpx.Response, before: datetime | None, after: datetime | None) -> bool:
    """A server reads the time of the last sweep from its database, to the microsecond, so that tells two apart."""
    try:
        swept = datetime.fromisoformat(health.json()["sweep"]["last_ran_at"])
    except (ValueError, KeyError, TypeError):
        return False
    return swept not in (before, after) and not (before and after and before < swept < after)


def migrate() -> None:
    with alone():
        refuse_foreign()
        refuse_newer()
        make_private()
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
