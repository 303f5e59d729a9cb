"""Single sign-on, as the environment sets it up. Reading it calls no provider."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured

from fleetcontrol.scopes.names import parse_name
from fleetcontrol.validation.refusals import Invalid

_PREFIX = "FLEETCONTROL_OIDC_"
_ISSUER = re.compile(r"(https://[^\s/?#@]+|http://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?)(/[^\s?#]*)?", re.I)
# A group's name may have commas and equals signs of its own, as a directory's do.
_RULE = re.compile(r"([^;\n]+?)=\s*(\w+)\s*@ *([^\s,;]+)[\s,;]*")
_ROLES = ("auditor", "responder", "owner", "admin")
_UNFINISHED = re.compile(rf"= *({'|'.join(_ROLES)}) *, ", re.I)


class Rule(NamedTuple):
    group: str
    role: str
    scope: str


@dataclass(frozen=True)
class Oidc:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: tuple[str, ...]
    groups_claim: str
    rules: tuple[Rule, ...]


def read_oidc(environment: Mapping[str, str]) -> Oidc | None:
    given = {name.removeprefix(_PREFIX): text.strip() for name, text in environment.items() if name.startswith(_PREFIX)}
    if not any(given.values()):
        return None
    issuer = given.get("ISSUER", "").rstrip("/").removesuffix("/.well-known/openid-configuration")
    if not _ISSUER.fullmatch(issuer):
        raise ImproperlyConfigured(f"{_PREFIX}ISSUER must be the provider's https:// address, or http:// on loopback.")
    if not given.get("CLIENT_ID"):
        raise ImproperlyConfigured(f"Single sign-on needs {_PREFIX}CLIENT_ID too.")
    return Oidc(
        issuer=issuer,
        client_id=given["CLIENT_ID"],
        client_secret=given.get("CLIENT_SECRET", ""),
        scopes=("openid", *(given.get("SCOPES") or "profile email").replace(",", " ").split()),
        groups_claim=given.get("GROUPS_CLAIM") or "groups",
        rules=tuple(_rules(given.get("ROLES", ""))),
    )


def _rules(rest: str) -> Iterator[Rule]:
    while rest:
        found = _RULE.match(rest)
        if not (found and found[1].strip() and found[2].lower() in _ROLES) or _UNFINISHED.search(found[1]):
            raise ImproperlyConfigured(
                f"{_PREFIX}ROLES cannot be read from {rest[:60]!r}. Write GROUP=ROLE@SCOPE, with semicolons between, "
                f"and one of the roles {', '.join(_ROLES)}."
            )
        try:
            yield Rule(found[1].strip(), found[2].lower(), parse_name(found[3]))
        except Invalid as refusal:
            raise ImproperlyConfigured(f"{_PREFIX}ROLES: {refusal.message}") from None
        rest = rest[found.end() :]
