"""Giving and taking roles."""

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority, live_grants
from fleetcontrol.scopes.models import Grant, Role, User
from fleetcontrol.scopes.names import ROOT, chain
from fleetcontrol.validation.refusals import Conflict, Invalid, NotFound
from fleetcontrol.validation.text import clean, did_you_mean


def visible_grants(authority: Authority) -> QuerySet[Grant]:
    return live_grants().filter(authority.within(Act.ADMINISTER, "scope__name"))


def owners_of(name: str) -> QuerySet[Grant]:
    """The grants of those who can stop and resume this scope."""
    return live_grants().filter(role=Role.OWNER, scope__name__in=chain(name))


def ownerless_scopes(authority: Authority) -> list[str]:
    """Of those that it administers, from the top down."""
    owned = set(live_grants().filter(role=Role.OWNER).values_list("scope__name", flat=True))
    names = authority.scopes(Act.ADMINISTER).values_list("name", flat=True)
    return sorted((name for name in names if owned.isdisjoint(chain(name))), key=chain)


def find_user(typed: str, *, field: str = "user") -> User:
    name = clean(typed).lower()
    if user := User.objects.filter(username=name, is_active=True).first():
        return user
    near = did_you_mean(name[:150], User.objects.filter(is_active=True).values_list("username", flat=True))
    raise NotFound(f"No user {name[:150]!r}. {near} An admin of '*' can add one.".replace("  ", " "), field=field)


def grant_role(*, actor: Actor, user: str, role: str, scope: str, group: str | None = None) -> Grant:
    """Granting what is already held changes nothing, except that one made by hand no longer ends with a group."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        if (role := role.strip().lower()) not in Role.values:
            raise Invalid(f"Use one of {', '.join(Role.values)}.", field="role")
        held = {"user": find_user(user), "role": role, "scope": found, "revoked_at": None}
        if group is None and (from_group := Grant.objects.filter(**held).exclude(group=None).first()):
            end_grant(actor, from_group)
        grant, new = Grant.objects.get_or_create(**held, defaults={"created_by": actor.name, "group": group})
        if new:
            _audit(actor, Action.GRANT_ADDED, grant)
        return grant


def revoke_grant(*, actor: Actor, grant_id: int, confirm: bool = False) -> None:
    """Removing a scope's last owner needs `confirm`. The root's last admin cannot be removed."""
    with write():
        grant = live_grants().filter(pk=grant_id).first()
        Authority(actor).require_on_row(Act.ADMINISTER, grant.scope.name if grant else None, f"grant {grant_id}")
        assert grant
        if not confirm and grant.role == Role.OWNER and owners_of(grant.scope.name).count() == 1:
            raise Conflict(
                f"{grant.user.username} is the last owner of '{grant.scope.name}': nobody could stop or resume it. "
                "Grant the role to someone else first, or confirm.",
                field="confirm",
            )
        if (grant.role, grant.scope.name) == (Role.ADMIN, ROOT) and root_admins().count() == 1:
            raise Conflict(f"{grant.user.username} is the last admin of '*'. Grant the role to someone else first.")
        end_grant(actor, grant)


def end_grant(actor: Actor, grant: Grant) -> None:
    """Inside a `write()` that has checked authority, and that answers for a scope left with no owner."""
    grant.revoked_at = clock.now()
    grant.save(update_fields=["revoked_at"])
    _audit(actor, Action.GRANT_REVOKED, grant)


def root_admins() -> QuerySet[Grant]:
    return live_grants().filter(role=Role.ADMIN, scope__name=ROOT)


def _audit(actor: Actor, action: Action, grant: Grant) -> None:
    origin = {"group": grant.group} if grant.group else {}
    actor.audit(action, grant.scope.name, f"grant:{grant.pk}", user=grant.user.username, role=grant.role, **origin)
