"""The guarantees that hold for every back end, whoever wrote it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ._interface import Backend, BackendError, Prior, ReadBack, Refused, UnknownReference

MAX_REF = 500
MAX_TEXT = 600


class Guarded(Backend):
    """Makes references canonical, checks before each fence, and turns any failure into a safe `BackendError`."""

    def __init__(self, backend: Backend, variable: str, secrets: list[str]) -> None:
        self._backend = backend
        self._variable = variable
        self._secrets = secrets
        self.ref_hint = backend.ref_hint
        self.does_not_stop = backend.does_not_stop
        self.kills_processes = backend.kills_processes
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
        from fleetcontrol.guard._outbound import bad_settings  # Late, since it loads httpx.

        cause = _safe(f"{type(error).__name__}: {error}", secrets).rstrip(".")
        advice = "Check the URL, that the back end is up, and that its account has the permissions in the docs."
        advice += bad_settings() if isinstance(error, OSError) else ""
        raise BackendError(f"{variable}: {cause}. {advice}") from None


def _safe(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:MAX_TEXT]
