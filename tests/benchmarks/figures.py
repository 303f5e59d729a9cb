"""What a benchmark reports."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.installation import Installation


class Figure(NamedTuple):
    measure: str
    value: str
    target: str = ""
    met: bool | None = None


def at_most(measure, value, limit, detail=""):
    """A ratio, against its target."""
    return Figure(measure, f"{value:.2f}{detail and f' ({detail})'}", f"at most {limit:g}", value <= limit)


def progress(text):
    print(f"  {text}", flush=True)


@contextmanager
def folder():
    with tempfile.TemporaryDirectory(prefix="fleetcontrol-bench-") as name:
        yield Path(name)


@contextmanager
def default_server(**env):
    with folder() as path, Installation(path, env=env) as server:
        yield server


def filled(server, call):
    """Run a function of `history` on an installation's database, before it is started, and return what that does."""
    source = f"import json; from tests.benchmarks import history; print(json.dumps(history.{call}))"
    ran = server.command("shell", "--no-imports", "--command", source, timeout=900)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)
