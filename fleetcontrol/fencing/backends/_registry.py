"""From `FLEETCONTROL_BACKEND_<NAME>=URL` to a back end, with the guarantees that hold whoever wrote it."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import cast

from fleetcontrol.fencing.backends._address import Address
from fleetcontrol.fencing.backends._interface import Backend, BackendError, Prior, ReadBack, Refused, UnknownReference

MAX_REF = 500
MAX_TEXT = 600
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


class Guarded(Backend):
    """Makes references canonical, checks before each fence, and turns any failure into a safe `BackendError`."""

    def __init__(self, backend: Backend, variable: str, secrets: list[str]) -> None:
        self._backend = backend
        self._variable = variable
        self._secrets = secrets
        self.ref_hint = backend.ref_hint
        self.does_not_stop = backend.does_not_stop
        self.kills_processes = backend.kills_processes
        self.deleting_cuts_off = backend.deleting_cuts_off
        self.delay_seconds = backend.delay_seconds

    def canonical(self, ref: str) -> str:
        with explained(self._variable, self._secrets):
            ref = ref.strip()
            if not 0 < len(ref) <= MAX_REF or not ref.isprintable():
                raise Refused(f"A reference is one line of 1 to {MAX_REF} characters: {self.ref_hint}.")
            if re.search(r"://[^/@]*:[^@]+@", ref):
                raise Refused(f"That is a URL with a password, and secrets are never stored. Give {self.ref_hint}.")
            return self._backend.canonical(ref)

    def check(self, ref: str) -> Prior:
        ref = self.canonical(ref)
        with explained(self._variable, self._secrets):
            # As it will come back from storage; a state that cannot be stored fails before anything is fenced.
            return dict(json.loads(json.dumps(self._backend.check(ref), allow_nan=False)))

    def preflight(self, ref: str) -> None:
        ref = self.canonical(ref)
        self.check(ref)
        with explained(self._variable, self._secrets):
            self._backend.preflight(ref)

    def stand_by(self) -> None:
        with explained(self._variable, self._secrets):
            self._backend.stand_by()

    def fence(self, ref: str, revocation_ref: str) -> None:
        ref = self.canonical(ref)
        with explained(self._variable, self._secrets):
            self._backend.check(ref)
            self._backend.fence(ref, revocation_ref)

    def read_back(self, ref: str) -> ReadBack:
        ref = self.canonical(ref)
        with explained(self._variable, self._secrets):
            found = self._backend.read_back(ref)
            return ReadBack(found.disabled is True, _safe(found.detail, self._secrets))

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        ref = self.canonical(ref)
        with explained(self._variable, self._secrets):
            self._backend.lift(ref, prior, revocation_ref)


@contextmanager
def explained(variable: str, secrets: list[str]) -> Iterator[None]:
    # `from None` keeps the client's own exception, which may quote the URL, out of logged tracebacks.
    try:
        yield
    except Refused as error:
        raise Refused(_safe(str(error), secrets)) from None
    except UnknownReference as error:
        raise UnknownReference(_safe(str(error), secrets)) from None
    except BackendError as error:
        raise BackendError(f"{variable}: {_safe(str(error), secrets)}") from None
    except Exception as error:
        from fleetcontrol.guard.outbound import bad_settings  # Late, since it loads httpx.

        cause = _safe(f"{type(error).__name__}: {error}", secrets).rstrip(".")
        advice = "Check the URL, that the back end is up, and that its account has the permissions in the docs."
        advice += bad_settings() if isinstance(error, OSError) else ""
        raise BackendError(f"{variable}: {cause}. {advice}") from None


def _safe(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:MAX_TEXT]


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
