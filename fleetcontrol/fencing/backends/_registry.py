"""From `FLEETCONTROL_BACKEND_<NAME>=URL` to a back end."""

import os
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import cast

from ._address import Address
from ._guarded import Guarded, explained
from ._interface import Backend, BackendError

PREFIX = "FLEETCONTROL_BACKEND_"
GROUP = "fleetcontrol.backends"
BUILT_IN = {
    "_iam:Iam [aws]": ["aws-iam"],
    "_kubernetes:Kubernetes [kubernetes]": ["kubernetes"],
    "_litellm:LiteLLM": ["litellm", "litellm+http"],
    "_postgres:Postgres": ["postgres", "postgresql"],
    "_redis:Redis": ["redis", "rediss"],
    "_vault:Vault [vault]": ["vault", "vault+http"],
    "_webhook:Webhook": ["webhook", "webhook+http"],
}


def backend_names() -> list[str]:
    """The names of the back ends that the environment sets up, working or not. Never fails."""
    return sorted(_urls())


def get_backend(name: str) -> Backend:
    """The back end called `name`, without connecting to it. It and all its methods raise only `BackendError`."""
    name = name.strip().lower()
    variable = PREFIX + name.upper()
    url = _urls().get(name)
    if url is None:
        known = ", ".join(backend_names()) or "none"
        raise BackendError(f"No back end is called '{name}' (set up: {known}). Set {variable} on the server.")
    with explained(variable, secrets=[]):
        address = Address(url)
    with explained(variable, address.secrets):
        backend = _load(address.scheme)(address.url)
        return Guarded(backend, variable, address.secrets)


def _urls() -> dict[str, str]:
    settings = {key.removeprefix(PREFIX): url.strip() for key, url in os.environ.items() if key.startswith(PREFIX)}
    return {name.lower(): url for name, url in settings.items() if name and url}


def _load(scheme: str) -> Callable[[str], Backend]:
    points = {point.name: point for point in entry_points(group=GROUP)}
    for target, schemes in BUILT_IN.items():
        points |= {name: EntryPoint(name, f"{__package__}.{target}", GROUP) for name in schemes}
    if scheme not in points:
        raise BackendError(f"No back end handles {scheme}:// URLs. Use one of: {', '.join(sorted(points))}.")
    point = points[scheme]
    try:
        return cast(Callable[[str], Backend], point.load())
    except ModuleNotFoundError as error:
        package = point.dist.name if point.dist else "fleetcontrol"
        wanted = f"{package}[{','.join(point.extras)}]" if point.extras else error.name
        raise BackendError(f"{error.name} is not installed on the server. Run: pip install '{wanted}'") from None
