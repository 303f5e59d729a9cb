"""Reading past records."""

from django.db.models import Q, QuerySet

from fleetcontrol.epochs.models import Record
from fleetcontrol.refusals import NotFound
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import at_or_below, chain, parse_name


def visible_records(authority: Authority, scope: str = "") -> QuerySet[Record]:
    """Oldest first. With `scope`, those that bear on its workers: on its chain and below it."""
    return Record.objects.filter(bearing_on(authority, scope)).select_related("scope").order_by("stop_epoch")


def bearing_on(authority: Authority, scope: str = "") -> Q:
    """A filter for decisions on its scopes and above them. With `scope`, only on that scope's chain and below it."""
    authority.require_somewhere(Act.READ)
    seen = authority.within(Act.READ, "scope__name") | Q(scope__name__in=authority.above())
    if not scope.strip():
        return seen
    name = parse_name(scope)
    if name not in authority.above():
        name = authority.find(name, retired_too=True).name
    return seen & (at_or_below(name, "scope__name") | Q(scope__name__in=chain(name)))


def find_record(authority: Authority, epoch: int) -> Record:
    if record := visible_records(authority).filter(stop_epoch=epoch).first():
        return record
    raise NotFound(f"No epoch {epoch}.")
