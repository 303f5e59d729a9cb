"""Roles that follow the provider's groups. Grants made by hand are never touched."""

import logging
from collections.abc import Sequence

from fleetcontrol.links import board_link
from fleetcontrol.oidc_settings import Rule
from fleetcontrol.outbox.messages import Message, notify
from fleetcontrol.outbox.wording import inert
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import live_grants, live_scopes
from fleetcontrol.scopes.grants import end_grant, grant_role, owners_of
from fleetcontrol.scopes.models import Grant, Role, User

logger = logging.getLogger(__name__)
SSO = Actor("system:sso", trusted=True)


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
    entry = SSO.audit("grant.last_owner_lost", name, f"grant:{grant.pk}", user=username, group=grant.group)
    message = Message(
        event="grant.last_owner_lost",
        title=f"{name} has no owner left",
        lines=[
            f"{inert(username)} no longer has that role through the group {inert(grant.group or '')}.",
            "Nobody can stop or resume it until an admin grants the role, or a member of the group logs in.",
        ],
        link=board_link("board:roles"),
        data={"user": username, "group": grant.group},
    )
    notify(scope=grant.scope, cause=f"last-owner:{entry.pk}", message=message)
