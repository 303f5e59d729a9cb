"""Settings that take more than a line to read: the public address, and the generated secret key."""

import re
import secrets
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
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                draft = path.with_suffix(".new")
                draft.touch(mode=0o600)
                draft.write_text(secrets.token_urlsafe(50))
                draft.replace(path)
    return path.read_text().strip()
