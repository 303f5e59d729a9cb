"""The `override` command."""

from argparse import ArgumentParser
from typing import Any

from fleetcontrol.cli.arguments import positive
from fleetcontrol.management.database import DatabaseCommand
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.verdicts.resumes import gist, override


class Command(DatabaseCommand):
    help = "Carry out a resume that waits for a second owner, without one. Every channel of its scope is told."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", type=positive, help="the resume's number, which `status` and the board show")
        parser.add_argument("--reason", required=True, metavar="TEXT", help="why no second owner can approve")

    def handle(self, *args: Any, id: int, reason: str, **options: Any) -> None:
        resume = override(actor=COMMAND_LINE, resume_id=id, reason=reason)
        self.stdout.write(f"Let {resume.owner.username} {gist(resume)} alone. Everyone is told.")
