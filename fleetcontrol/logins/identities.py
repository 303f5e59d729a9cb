"""The account of someone whom the provider vouches for. It is found by issuer and subject, never by name or e-mail."""

import itertools
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fleetcontrol.audit.hashing import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.logins.groups import SSO, follow_groups
from fleetcontrol.oidc_settings import Oidc
from fleetcontrol.refusals import Forbidden, Invalid
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.people import add_user, change_email
from fleetcontrol.text import clean

logger = logging.getLogger(__name__)
_OVERAGE_ADVICE = "An admin can have it send only the groups that are assigned to this application."


def admit(oidc: Oidc, claims: Mapping[str, Any]) -> User:
    """Find or make the account, and bring its roles into line with its groups. One that was removed is left so."""
    sso_id, groups = digest([oidc.issuer.lower(), claims["sub"]]), _groups(claims.get(oidc.groups_claim))
    with write():
        user = User.objects.filter(sso_id=sso_id).first()
        if oidc.rules and _are_withheld(oidc, claims):
            groups = _groups_as_before(user)
        rules = [rule for rule in oidc.rules if rule.group in groups]
        if user is None and oidc.rules and not rules:
            named = clean(", ".join(groups))[:500] or f"none, in the claim '{oidc.groups_claim}'"
            raise Forbidden(f"None of your groups has a role here. The provider named: {named}.")
        user = user or add_user(actor=SSO, username=_free_name(claims), sso_id=sso_id)
        if user.is_active:
            _follow_email(user, claims)
            follow_groups(user, rules)
        return user


def _groups(claim: Any) -> list[str]:
    """Providers leave the claim out for someone in no group, and some give a single group bare."""
    return [each for each in (claim if isinstance(claim, list) else [claim]) if isinstance(each, str)]


def _are_withheld(oidc: Oidc, claims: Mapping[str, Any]) -> bool:
    """For someone in very many groups, Microsoft Entra names a source in place of the list."""
    elsewhere = oidc.groups_claim in claims.get("_claim_names", ())
    return oidc.groups_claim not in claims and (elsewhere or (oidc.groups_claim == "groups" and "hasgroups" in claims))


def _groups_as_before(user: User | None) -> list[str]:
    if user is None:
        raise Forbidden(f"You are in more groups than the provider will list. {_OVERAGE_ADVICE}")
    logger.warning("The provider did not list the groups of %s, who keeps the last. %s", user.username, _OVERAGE_ADVICE)
    return [grant.group for grant in live_grants().filter(user=user) if grant.group]


def _free_name(claims: Mapping[str, Any]) -> str:
    offered = (str(claims.get(claim) or "").lower() for claim in ("preferred_username", "email", "sub"))
    name = next(filter(None, (re.sub(r"[^a-z0-9@._+-]+", "-", each).strip("@._+-") for each in offered)), "user")[:130]
    names = itertools.chain([name, f"{name}+sso"], (f"{name}+sso{number}" for number in itertools.count(2)))
    return next(each for each in names if not User.objects.filter(username=each).exists())


def _follow_email(user: User, claims: Mapping[str, Any]) -> None:
    """Owners are paged there, so only an address that the provider has verified is taken."""
    email = claims.get("email")
    if claims.get("email_verified") in (True, "true") and isinstance(email, str) and email != user.email:
        with suppress(Invalid):
            change_email(actor=SSO, username=user.username, email=email)
