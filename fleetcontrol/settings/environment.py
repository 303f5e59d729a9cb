"""Settings that take more than a line to read: the public address, and the generated secret key."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured
from filelock import FileLock

_ADDRESS = re.compile(r"(https?)://([^\s/?#@]+)(/[^\s?#]*)?", re.IGNORECASE)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_public_url(typed: str) -> str:
    """As a browser writes it, with no capitals in the host and no default port: a form's origin must match it."""
    if not typed.strip():
        return ""
    if not (parts := _ADDRESS.fullmatch(typed.strip())):
        raise ImproperlyConfigured(
            "FLEETCONTROL_PUBLIC_URL must be http:// or https://, a host, and at most a port and a path, "
            "as in https://control.example.com:8443/fleet"
        )
    scheme, host, path = parts[1].lower(), parts[2].lower(), parts[3] or ""
    return f"{scheme}://{host.removesuffix(_DEFAULT_PORTS[scheme])}{path.rstrip('/')}"


def read_or_create_secret_key(path: Path) -> str:
    if not read_keys(path):
        with FileLock(path.with_suffix(".lock")):
            if not read_keys(path):
                write_keys(path, [new_key()])
    return read_keys(path)[0]


def new_key() -> str:
    return secrets.token_urlsafe(50)


def read_keys(path: Path) -> list[str]:
    """The keys in a file, one to a line."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except FileNotFoundError:
        return []
    return [line.strip() for line in lines if line.strip()]


def write_keys(path: Path, keys: list[str]) -> None:
    """Replace the file whole. It is on disk before anything can be encrypted with a key in it."""
    draft = path.with_suffix(".new")
    draft.touch(mode=0o600)
    draft.write_text("\n".join(keys))
    with suppress(OSError):  # Or a command run with sudo would take the key away from the server.
        os.chown(draft, path.parent.stat().st_uid, -1)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
