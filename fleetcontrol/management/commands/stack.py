"""The `stack` command."""

import shlex
import signal
import tempfile
from argparse import ArgumentParser
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError

from fleetcontrol.cli.arguments import port, positive
from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.management.serving import address_of
from fleetcontrol.management.stack import Stack


class Command(BaseCommand):
    help = "Run PostgreSQL, Redis, several server processes, and Celery's worker and beat, all on loopback."
    requires_system_checks = ()
    suppressed_base_arguments = DatabaseCommand.suppressed_base_arguments

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=port, default=8000, help="(default: %(default)s)")
        parser.add_argument("--workers", type=positive, default=2, help="server processes (default: %(default)s)")
        parser.add_argument("--folder", type=Path, help="keep the data and logs here (default: delete them at exit)")

    def handle(self, *args: Any, port: int, workers: int, folder: Path | None, **options: Any) -> None:
        address_of("127.0.0.1", port)
        for ending in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(ending, signal.default_int_handler)
        place = nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="fleetcontrol-stack-")
        try:
            with place as chosen, suppress(KeyboardInterrupt):
                (path := Path(chosen).resolve()).mkdir(parents=True, exist_ok=True)
                stack = Stack(path)
                self._introduce(stack, path)
                stack.run("--port", str(port), "--workers", str(workers))
        except OSError as error:
            raise CommandError(f"Cannot run the stack: {error}") from None

    def _introduce(self, stack: Stack, folder: Path) -> None:
        exports = "\n".join(f"  export {name}={shlex.quote(value)}" for name, value in stack.env.items())
        self.stdout.write(f"Logs are in {folder}. Ctrl-C ends it all. To run other commands on it:\n\n{exports}\n\n")
        self.stdout.flush()
