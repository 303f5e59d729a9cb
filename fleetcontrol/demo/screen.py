"""What the demo shows in its terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fleetcontrol.demo.cast import CAST, OWNER, Part

_MANNERS = {"obeys": "", "slow": "slow to finish", "offline": "starts late", "ignores": "ignores a halt"}
_STYLES = {"did": "green", "holding": "blue", "still": "yellow", "refused": "red"}


class Screen:
    """A table that is kept up to date in a terminal, and otherwise a line for each thing that a worker does."""

    def __init__(self) -> None:
        self.console = Console()
        self._latest = {part: "offline" if part.manner == "offline" else "starting" for part in CAST}

    def welcome(self, *, link: str, url: str, password: str, token: str) -> None:
        print(
            f"Open this link to log in, then click Pause. Ctrl-C ends the demo and deletes its data.\n\n  {link}\n\n"
            f"It works once. After that, log in as {OWNER} with the password {password}\n"
            f"For the commands: export FLEETCONTROL_URL={url} FLEETCONTROL_TOKEN={token}\n",
            flush=True,
        )

    def hear(self, part: Part, line: str) -> None:
        self._latest[part] = line
        if not self.console.is_terminal:
            self.console.out(f"{part.worker_id:<16}{line}", highlight=False)

    def __rich__(self) -> Table:
        table = Table("worker", "", "now", box=None)
        for part, line in self._latest.items():
            style = _STYLES.get(line.replace(":", " ").split()[0], "dim")
            table.add_row(part.worker_id, Text(_MANNERS[part.manner], "dim"), Text(line, style))
        return table
