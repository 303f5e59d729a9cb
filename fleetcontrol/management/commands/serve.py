"""The `serve` command."""

import os
import socket
from argparse import ArgumentParser
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db import connection

from fleetcontrol.audit.writing import write
from fleetcontrol.cli.arguments import port, positive
from fleetcontrol.encryption.fields import in_the_clear
from fleetcontrol.encryption.rekeying import count, encrypt_the_plain
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.publishing import at_least_a_pause, draft, put_in_force, sign
from fleetcontrol.epochs.schedules import publish_schedules
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.federation.mirroring import pause_unheard
from fleetcontrol.front.application import Application
from fleetcontrol.management.database import DatabaseCommand, alone
from fleetcontrol.management.serving import address_of, serve
from fleetcontrol.notifications.messages import board_link
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.invitations import invite_first_owner
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.sweep.models import Uptime


class Command(DatabaseCommand):
    help = "Migrate the database, then serve the board and the API, and keep deadlines."
    works_for_the_server = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
        parser.add_argument("--port", type=port, default=8000, help="(default: %(default)s)")
        parser.add_argument("--workers", type=positive, default=1, help="server processes (default: %(default)s)")
        parser.add_argument("--paused", action="store_true", help="pause everything before any worker is answered")

    def handle(self, *args: Any, host: str, port: int, workers: int, paused: bool, **options: Any) -> None:
        address = address_of(host.strip(), port)
        shown = socket.gethostname() if address in ("0.0.0.0", "::") else host.strip()
        shown = f"[{shown}]" if ":" in shown else shown
        settings.SERVED_AT = os.environ["FLEETCONTROL_SERVED_AT"] = f"http://{shown}:{port}"
        self.stdout.write(f"Serving {settings.PUBLIC_URL or settings.SERVED_AT}, with its data in {settings.DATA_DIR}")
        self._attend_to_a_generated_key()
        if secret := invite_first_owner():
            link = board_link("board:invitation", secret)
            self.stdout.write(f"Create the first owner with this link, which works once:\n\n  {link}\n")
        # Before any worker can be told to run.
        if paused:
            self.stdout.write(
                f"Everything is halted, by epoch {_pause_everything().stop_epoch}, until an owner resumes '*'."
            )
        self.stdout.flush()
        publish_schedules()
        pause_unheard()
        serve(Application().serve, address=address, port=port, processes=workers)

    def _attend_to_a_generated_key(self) -> None:
        """Beside PostgreSQL the data folder may not last, so the only copy of a secret waits for a key that has."""
        if settings.GIVEN_KEY or connection.vendor == "sqlite":
            return
        made_at = datetime.fromtimestamp(settings.KEY_FILE.stat().st_mtime, UTC)
        if Uptime.objects.filter(last_at__gt=made_at).exists():
            with alone():
                encrypt_the_plain()
            return
        self.stdout.write(
            f"The secret key in {settings.KEY_FILE} is new. Keep it, and give it to every process, or set "
            "FLEETCONTROL_SECRET_KEY: stored secrets cannot be read without it."
        )
        if count(in_the_clear):
            self.stdout.write("Secrets from before the upgrade stay unencrypted until a restart finds that key.")


def _pause_everything() -> Record:
    with write():
        authority = Authority(COMMAND_LINE)
        standing = standing_of(authority.find(ROOT))
        record = draft(state=at_least_a_pause(standing), reason="The server was started with --paused.")
        sign(record, authority, Act.PAUSE, ROOT)
        return put_in_force(record, actor=COMMAND_LINE, standing=standing)
