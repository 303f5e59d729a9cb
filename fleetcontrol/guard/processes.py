"""Naming a process so that another on its host can tell that it is gone, and saying where in a cluster it runs."""

import hashlib
import os
import re
import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from fleetcontrol.guard.masking import clean_text
from fleetcontrol.guard.settings import setting

LONGEST_NAME = 100
_LOCAL = re.compile(r"([0-9a-f]{32}):([1-9][0-9]{0,8}):([0-9]{1,20})")
# Among the fields of /proc/PID/stat that follow the program's name.
_STATE, _THREADS, _START = 0, 17, 19


def whereabouts(*, checkable: bool) -> dict[str, str]:
    """What a worker says of its process when it enrols. Unless `checkable`, no other on its host can see it end."""
    pod_uid = "" if _is_anothers_pod() else setting("POD_UID").lower()
    told = {"process": _name(os.getpid(), checkable)}
    if pod_uid:
        # By the node's clock, which also dates the ends of its containers.
        told |= {"pod_uid": pod_uid, "container": setting("CONTAINER"), "alive_at": datetime.now(UTC).isoformat()}
    return {name: clean_text(value, LONGEST_NAME) for name, value in told.items()}


def pod_to_hand_down(environment: dict[str, str]) -> dict[str, str]:
    """A child's environment, which has this pod's uid. It gets a mark that voids that if the child starts elsewhere."""
    if not setting("POD_UID") or _is_anothers_pod():
        return environment
    return environment | {"FLEETCONTROL_PARENT_POD": f"{setting('POD_UID')} {_host()}"}


def _is_anothers_pod() -> bool:
    pod_uid, _, host = setting("PARENT_POD").partition(" ")
    return pod_uid == setting("POD_UID") and not (host and host == _host())


def is_gone(process: str) -> bool:
    """Whether that process was in this one's own table, and has surely ended."""
    if not (named := _LOCAL.fullmatch(process)) or named[1] != _host():
        return False
    try:
        with suppress(PermissionError):
            os.kill(int(named[2]), 0)
        # Not at once, since /proc may hide other users' processes.
        fields = _stat(int(named[2]))
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    # Its id has gone to another. Or it waits to be reaped, and not because only its first thread has ended.
    return fields[_START] != named[3] or (fields[_STATE] == "Z" and fields[_THREADS] == "1")


def any_has(token: str) -> bool:
    """Whether a process was started with this token, as are those that its first holder leaves behind."""
    entry = f"FLEETCONTROL_TOKEN={token}".encode()
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if entry in environment.read_bytes().split(b"\0"):
                return True
    return False


@cache
def _name(pid: int, checkable: bool) -> str:
    with suppress(OSError):
        if checkable and (host := _host()):
            return f"{host}:{pid}:{_stat(pid)[_START]}"
    return secrets.token_hex(16)


def _host() -> str:
    """A name for this boot of this machine, and this process's view of its processes. Nothing, if that is unsure."""
    with suppress(OSError):
        # Otherwise /proc is of another namespace than the one whose ids this process uses.
        if Path("/proc/self").readlink().name == str(os.getpid()):
            spaces = [
                each.readlink() for each in map(Path, ("/proc/self/ns/pid", "/proc/self/ns/time")) if each.exists()
            ]
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            if spaces and boot.strip():
                return hashlib.sha256(ascii([socket.gethostname(), boot, *map(str, spaces)]).encode()).hexdigest()[:32]
    return ""


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
