"""The address at which people reach the board."""

import re

from django.core.exceptions import ImproperlyConfigured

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
