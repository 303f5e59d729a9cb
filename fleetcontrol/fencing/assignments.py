"""Which admins may use which back end. Its account can disable anything in it, so the root's admins decide."""

from django.db.models import QuerySet
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.fencing.backends import backend_names
from fleetcontrol.fencing.models import Assignment
from fleetcontrol.refusals import Invalid, NotFound
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT, chain


def live_assignments() -> QuerySet[Assignment]:
    return Assignment.objects.filter(removed_at=None).select_related("scope")


def find_assignment(authority: Authority, pk: int) -> Assignment:
    authority.require(Act.ADMINISTER, ROOT)
    if (assignment := live_assignments().filter(pk=pk).first()) is None:
        raise NotFound(f"No assignment {pk}.")
    return assignment


def usable_backends(authority: Authority, scope: str) -> list[str]:
    if authority.may(Act.ADMINISTER, ROOT):
        return backend_names()
    assigned = set(live_assignments().filter(scope__name__in=chain(scope)).values_list("backend", flat=True))
    return [name for name in backend_names() if name in assigned and authority.may(Act.ADMINISTER, scope)]


def assign_backend(*, actor: Actor, backend: str, scope: str) -> Assignment:
    with write():
        authority = Authority(actor)
        authority.require(Act.ADMINISTER, ROOT)
        found = authority.find(scope, Act.ADMINISTER)
        if (name := backend.strip().lower()) not in backend_names():
            raise Invalid(
                f"No back end has that name. Set up: {', '.join(backend_names()) or 'none'}.", field="backend"
            )
        assignment, new = live_assignments().get_or_create(
            backend=name, scope=found, defaults={"created_by": actor.name}
        )
        if new:
            actor.audit("backend.assigned", found.name, f"backend:{name}")
        return assignment


def unassign_backend(*, actor: Actor, assignment_id: int) -> None:
    """Credentials that were attached under it stay."""
    with write():
        assignment = find_assignment(Authority(actor), assignment_id)
        assignment.removed_at = timezone.now()
        assignment.save(update_fields=["removed_at"])
        actor.audit("backend.unassigned", assignment.scope.name, f"backend:{assignment.backend}")
