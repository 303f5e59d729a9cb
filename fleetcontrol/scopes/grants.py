"""Giving and taking roles."""

from django.db.models import QuerySet
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.refusals import Conflict, Invalid, NotFound
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority, live_grants
from fleetcontrol.scopes.models import Grant, Role, User
from fleetcontrol.scopes.names import ROOT, chain
from fleetcontrol.text import clean


def visible_grants(authority: Authority) -> QuerySet[Grant]:
    return live_grants().filter(authority.within(Act.ADMINISTER, "scope__name"))


def owners_of(name: str) -> QuerySet[Grant]:
    """The grants of those who can stop and resume this scope."""
    return live_grants().filter(role=Role.OWNER, scope__name__in=chain(name))


def find_user(typed: str, *, field: str = "user") -> User:
    name = clean(typed).lower()
    if user := User.objects.filter(username=name, is_active=True).first():
        return user
    raise NotFound(f"No user {name[:150]!r}. An admin of '*' can add one.", field=field)


def grant_role(*, actor: Actor, user: str, role: str, scope: str) -> Grant:
    """Granting what is already held changes nothing."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        if (role := role.strip().lower()) not in Role.values:
            raise Invalid(f"Use one of {', '.join(Role.values)}.", field="role")
        grant, new = Grant.objects.get_or_create(
            user=find_user(user), role=role, scope=found, revoked_at=None, defaults={"created_by": actor.name}
        )
        if new:
            _audit(actor, "grant.added", grant)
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
        grant.revoked_at = timezone.now()
        grant.save(update_fields=["revoked_at"])
        _audit(actor, "grant.revoked", grant)


def root_admins() -> QuerySet[Grant]:
    return live_grants().filter(role=Role.ADMIN, scope__name=ROOT)


def _audit(actor: Actor, action: str, grant: Grant) -> None:
    actor.audit(action, grant.scope.name, f"grant:{grant.pk}", user=grant.user.username, role=grant.role)
