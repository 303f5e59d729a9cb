"""Reading past records."""

from itertools import pairwise

from django.db.models import CharField, Max, Q, QuerySet, Value
from django.db.models.functions import Cast, Concat

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import at_or_below, chain, parse_name
from fleetcontrol.validation.refusals import NotFound


def visible_records(authority: Authority, scope: str = "") -> QuerySet[Record]:
    """Oldest first. With `scope`, those that bear on its workers: on its chain and below it."""
    return Record.objects.filter(bearing_on(authority, scope)).select_related("scope").order_by("stop_epoch")


def bearing_on(authority: Authority, scope: str = "", column: str = "scope__name") -> Q:
    """A filter for decisions on its scopes and above them. With `scope`, only on that scope's chain and below it."""
    authority.require_somewhere(Act.READ)
    seen = authority.within(Act.READ, column) | Q(**{f"{column}__in": authority.above()})
    if not scope.strip():
        return seen
    name = parse_name(scope)
    if name not in authority.above():
        name = authority.find(name, retired_too=True).name
    return seen & (at_or_below(name, column) | Q(**{f"{column}__in": chain(name)}))


def find_record(authority: Authority, epoch: int) -> Record:
    if record := visible_records(authority).filter(stop_epoch=epoch).first():
        return record
    raise NotFound(f"No epoch {epoch}.")


def was_overruled(actor: Actor, record: Record) -> bool:
    """Whether someone else published over one of the actor's records, since its line last ran and up to this one.

    The actor's own user counts as someone else where that came another way than this token, as on the board.
    """
    same_line = Record.objects.filter(**record.line, pk__lte=record.pk)
    last_run = same_line.filter(state=State.RUN).aggregate(epoch=Max("pk", default=0))["epoch"]
    subjects = same_line.filter(pk__gt=last_run).values(name=Concat(Value("epoch:"), Cast("pk", CharField())))
    entries = Entry.objects.filter(action=Action.EPOCH_PUBLISHED, subject__in=subjects).order_by("pk")
    via = f"token:{actor.token.pk}" if actor.token else None
    # How nearly each is the actor's own: not at all, by the same user, or with this very token.
    own = [
        (by == actor.name) + (by == actor.name and way == via)
        for by, way in entries.values_list("actor", "details__via")
    ]
    return any(later < earlier for earlier, later in pairwise(own))
