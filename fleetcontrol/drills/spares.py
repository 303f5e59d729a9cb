"""Spare credentials, which a rehearsal fences for real."""

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.drills.models import Spare
from fleetcontrol.fencing.backends import BackendError, get_backend
from fleetcontrol.fencing.coverage import live_credentials
from fleetcontrol.fencing.credentials import usable_backends
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import chain, rehearsals
from fleetcontrol.validation.refusals import Conflict, Invalid
from fleetcontrol.validation.text import MAX_REF, checked, clean


def live_spares() -> QuerySet[Spare]:
    return Spare.objects.filter(removed_at=None).select_related("scope")


def spare_for(scope: Scope) -> Spare | None:
    """Its own, or else the nearest above it."""
    return max(
        live_spares().filter(scope__name__in=chain(scope.name)), key=lambda s: len(chain(s.scope.name)), default=None
    )


def set_spare(*, actor: Actor, scope: str, backend: str, ref: str) -> Spare:
    """It replaces the scope's own. The back end is asked first."""
    name = clean(backend).lower()
    _scope_that_may_use(Authority(actor), scope, name)
    ref = _accepted_by_backend(name, checked(ref, field="ref", limit=MAX_REF))
    with write():
        found = _scope_that_may_use(Authority(actor), scope, name)
        spare = Spare(scope=found, backend=name, ref=ref, created_by=actor.name)
        check_unheld(spare)
        live_spares().filter(scope=found).update(removed_at=clock.now())
        spare.save()
        _audit(actor, Action.SPARE_SET, spare)
        return spare


def find_spare(authority: Authority, pk: int) -> Spare:
    """One that it may remove."""
    spare = live_spares().filter(pk=pk).first()
    authority.require_on_row(Act.ADMINISTER, spare.scope.name if spare else None, f"spare {pk}")
    assert spare
    return spare


def remove_spare(*, actor: Actor, spare_id: int) -> None:
    with write():
        spare = find_spare(Authority(actor), spare_id)
        spare.removed_at = clock.now()
        spare.save(update_fields=["removed_at"])
        _audit(actor, Action.SPARE_REMOVED, spare)


def check_unheld(spare: Spare) -> None:
    holders = live_credentials().filter(target__backend=spare.backend, target__ref=spare.ref)
    if holders.exclude(rehearsals("scope__name")).exists():
        raise Conflict(f"A real worker or join token holds {spare}. A spare is one that nothing uses.", field="ref")


def _scope_that_may_use(authority: Authority, scope: str, backend: str) -> Scope:
    found = authority.find(scope, Act.ADMINISTER)
    if backend not in (usable := usable_backends(authority, found.name)):
        raise Invalid(
            f"No back end of that name can be used there. Those that can: {', '.join(usable) or 'none'}.",
            field="backend",
        )
    return found


def _accepted_by_backend(name: str, ref: str) -> str:
    try:
        backend = get_backend(name)
        if backend.kills_processes:
            raise Invalid("A rehearsal only pauses, so it never uses a back end that kills.", field="backend")
        backend.preflight(ref := backend.canonical(ref))
    except BackendError as error:
        raise Invalid(str(error), field="ref") from None
    return checked(ref, field="ref", limit=MAX_REF)


def _audit(actor: Actor, action: Action, spare: Spare) -> None:
    actor.audit(action, spare.scope.name, f"spare:{spare.pk}", backend=spare.backend, ref=spare.ref)
