"""What a benchmark reports."""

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
def default_server():
    with folder() as path, Installation(path) as server:
        yield server
