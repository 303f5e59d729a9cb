"""The `serve` command."""

import os
import socket
from argparse import ArgumentParser
from typing import Any

from django.conf import settings

from fleetcontrol.cli.arguments import port, positive
from fleetcontrol.epochs.schedules import publish_schedules
from fleetcontrol.federation.mirroring import pause_unheard
from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.management.serving import address_of, keep_children_running, serve
from fleetcontrol.notifications.messages import board_link
from fleetcontrol.scopes.invitations import invite_first_owner


class Command(DatabaseCommand):
    help = "Migrate the database, then serve the board and the API, and keep deadlines."
    works_for_the_server = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
        parser.add_argument("--port", type=port, default=8000, help="(default: %(default)s)")
        parser.add_argument("--workers", type=positive, default=1, help="server processes (default: %(default)s)")

    def handle(self, *args: Any, host: str, port: int, workers: int, **options: Any) -> None:
        address = address_of(host.strip(), port)
        shown = socket.gethostname() if address in ("0.0.0.0", "::") else host.strip()
        shown = f"[{shown}]" if ":" in shown else shown
        settings.SERVED_AT = os.environ["FLEETCONTROL_SERVED_AT"] = f"http://{shown}:{port}"
        self.stdout.write(f"Serving {settings.PUBLIC_URL or settings.SERVED_AT}, with its data in {settings.DATA_DIR}")
        if secret := invite_first_owner():
            link = board_link("board:invitation", secret)
            self.stdout.write(f"Create the first owner with this link, which works once:\n\n  {link}\n")
        self.stdout.flush()
        # Before any worker can be told to run.
        publish_schedules()
        pause_unheard()
        keep_children_running()
        serve(address=address, port=port, processes=workers)
