"""What a test needs from the machine. Without it the test skips and names it; in CI a skip fails."""

import os
import shutil
import socket
import time
from pathlib import Path

import psutil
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
    started = asked = time.monotonic()
    while not (value := condition()):
        now = time.monotonic()
        assert now < started + timeout, f"still {value!r} after {timeout} s"
        # More rarely the longer a wait or an answer takes, since asking takes CPU from what is being waited for.
        time.sleep(min(0.01 + (now - started) / 5 + (now - asked), 0.25))
        asked = time.monotonic()
    return value


def status_of(process):
    """One that has gone counts as a zombie. It may go between any two questions about it."""
    try:
        return process.status() if process.is_running() else psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def has_ended(*processes):
    return all(status_of(process) == psutil.STATUS_ZOMBIE for process in processes)


def node():
    """The Node that has the providers' SDKs beside it."""
    folder = TOOLS.with_name(f"{TOOLS.name}-node")
    if not (folder / "installed").exists():
        pytest.skip("Node and the SDKs for it are not installed; .ci/install-servers installs them")
    return folder / "bin/node"
