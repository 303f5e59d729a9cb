"""The account of someone whom the sign-on provider vouches for, and the roles that follow its groups."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.hashing import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.logins.models import Membership
from fleetcontrol.notifications.messages import Message, board_link, inert, notify
from fleetcontrol.notifications.models import MessageType
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import live_grants, live_scopes
from fleetcontrol.scopes.grants import end_grant, grant_role, owners_of
from fleetcontrol.scopes.models import Grant, Role, User
from fleetcontrol.scopes.people import add_user, change_email
from fleetcontrol.settings.oidc import Oidc, Rule
from fleetcontrol.validation.refusals import Forbidden, Invalid
from fleetcontrol.validation.text import clean

logger = logging.getLogger(__name__)

SSO = Actor("system:sso", trusted=True)
_OVERAGE_ADVICE = "An admin can have it send only the groups that are assigned to this application."


def follow_groups(user: User, rules: Sequence[Rule]) -> None:
    """Inside a `write()`. `rules` are those of the groups that the user is in now."""
    held = live_grants().filter(user=user).exclude(group=None)
    lost = [grant for grant in held if (grant.group, grant.role, grant.scope.name) not in rules]
    for grant in lost:
        end_grant(SSO, grant)
    for rule in rules:
        if live_scopes().filter(name=rule.scope).exists():
            grant_role(actor=SSO, user=user.username, role=rule.role, scope=rule.scope, group=rule.group)
        else:
            logger.warning("FLEETCONTROL_OIDC_ROLES names the scope '%s', which does not exist.", rule.scope)
    for grant in lost:
        if grant.role == Role.OWNER and not owners_of(grant.scope.name).exists():
            _tell_of_last_owner(grant)


def _tell_of_last_owner(grant: Grant) -> None:
    """There is nobody to ask first, and keeping the role would let someone who has left stay in charge."""
    name, username = grant.scope.name, grant.user.username
    logger.warning("'%s' has no owner left: %s no longer has that role through a group.", name, username)
    entry = SSO.audit(Action.GRANT_LAST_OWNER_LOST, name, f"grant:{grant.pk}", user=username, group=grant.group)
    message = Message(
        event=MessageType.GRANT_LAST_OWNER_LOST,
        title=f"{name} has no owner left",
        lines=[
            f"{inert(username)} no longer has that role through the group {inert(grant.group or '')}.",
            "Nobody can stop or resume it until an admin grants the role, or a member of the group logs in.",
        ],
        link=board_link("board:roles"),
        data={"user": username, "group": grant.group},
    )
    notify(scope=grant.scope, cause=f"last-owner:{entry.pk}", message=message)


def admit(oidc: Oidc, claims: Mapping[str, Any], refresh_token: str) -> User:
    """Find or make the account, and bring its roles into line with its groups. One that was removed is left so."""
    sso_id, groups = sso_id_of(oidc, claims), groups_in(claims.get(oidc.groups_claim))
    with write():
        user = User.objects.filter(sso_id=sso_id).first()
        if oidc.rules and are_withheld(oidc, claims):
            groups = _groups_as_before(user)
        rules = [rule for rule in oidc.rules if rule.group in groups]
        if user is None and oidc.rules and not rules:
            named = clean(", ".join(groups))[:500] or f"none, in the claim '{oidc.groups_claim}'"
            raise Forbidden(f"None of your groups has a role here. The provider named: {named}.")
        user = user or add_user(actor=SSO, username=_free_name(claims), sso_id=sso_id)
        if user.is_active:
            _follow_email(user, claims)
            follow_groups(user, rules)
            _ask_from_now_on(user, refresh_token if rules else "")
        return user


def _ask_from_now_on(user: User, refresh_token: str) -> None:
    row = Membership.objects.filter(user=user).first() or Membership(user=user, lane="provider")
    row.refresh_token, row.due_at, row.unconfirmed_since = refresh_token, clock.now(), None
    # An answer that is still on its way is older than this login, and so counts for nothing.
    row.tries, row.claimed_until = row.tries + 1, None
    row.save()


def sso_id_of(oidc: Oidc, claims: Mapping[str, Any]) -> str:
    return digest([oidc.issuer.lower(), claims.get("sub")])


def groups_in(claim: Any) -> list[str]:
    """Providers leave the claim out for someone in no group, and some give a single group bare."""
    return [each for each in (claim if isinstance(claim, list) else [claim]) if isinstance(each, str)]


def are_withheld(oidc: Oidc, claims: Mapping[str, Any]) -> bool:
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
