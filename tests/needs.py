"""What a test needs from the machine. Without it the test skips and names it; in CI a skip fails."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest

# `.ci/run` installs here the programs that Debian does not package.
TOOLS = Path(os.environ.get("FLEETCONTROL_TEST_TOOLS", Path.home() / ".cache/fleetcontrol-test-tools"))


def program(name):
    """The path of a program, or a skip."""
    folders = [os.environ["PATH"], "/usr/sbin", TOOLS / "bin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout=30):
    """Wait for another process or thread to make `condition()` true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.05)
    return value
