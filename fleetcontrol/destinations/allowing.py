"""Allowing a scope's admins a destination in the server's own network, and taking that back."""

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.destinations.addresses import Place
from fleetcontrol.destinations.limits import Limits
from fleetcontrol.destinations.models import Destination
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT, chain
from fleetcontrol.validation.refusals import NotFound


def live_destinations() -> QuerySet[Destination]:
    return Destination.objects.filter(removed_at=None).select_related("scope")


def visible_destinations(authority: Authority) -> QuerySet[Destination]:
    authority.require(Act.ADMINISTER, ROOT)
    return live_destinations()


def allow_destination(*, actor: Actor, scope: str, address: str) -> Destination:
    """Allowing what is already allowed changes nothing."""
    with write():
        (authority := Authority(actor)).require(Act.ADMINISTER, ROOT)
        terms = {"scope": authority.find(scope, Act.ADMINISTER), "address": str(Place.parse(address))}
        row, is_new = live_destinations().get_or_create(**terms, defaults={"created_by": actor.name})
        if is_new:
            _audit(actor, Action.DESTINATION_ALLOWED, row)
        return row


def find_destination(authority: Authority, destination_id: int) -> Destination:
    if row := visible_destinations(authority).filter(pk=destination_id).first():
        return row
    raise NotFound(f"No destination {destination_id}.")


def withdraw_destination(*, actor: Actor, destination_id: int) -> None:
    """Channels and links that depend on it fail from their next call."""
    with write():
        end_destination(actor, find_destination(Authority(actor), destination_id))


def end_destination(actor: Actor, row: Destination) -> None:
    """Inside a `write()` that has checked authority."""
    row.removed_at = clock.now()
    row.save(update_fields=["removed_at"])
    _audit(actor, Action.DESTINATION_WITHDRAWN, row)


def is_limited_admin(actor: Actor) -> bool:
    """Whether what it adds is kept out of the server's own network."""
    return not Authority(actor).may(Act.ADMINISTER, ROOT)


def limits_for(scope: str) -> Limits:
    allowed = live_destinations().filter(scope__name__in=chain(scope)).values_list("address", flat=True)
    return Limits(tuple(map(Place.parse, allowed)))


def _audit(actor: Actor, action: Action, row: Destination) -> None:
    actor.audit(action, row.scope.name, f"destination:{row.pk}", address=row.address)
