"""Listing, adding and removing tripwires."""

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.guard.narrowing import KINDS
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.tripwires.models import MICROS, Each, Measure, Terms, Then, Tripwire
from fleetcontrol.validation.refusals import Conflict, Invalid

LONGEST_WINDOW = 31 * 86_400
MOST_IN_A_SCOPE = 50
_HIGHEST_LIMIT = 10**15


def live_tripwires() -> QuerySet[Tripwire]:
    return Tripwire.objects.filter(removed_at=None).select_related("scope").order_by("pk")


def visible_tripwires(authority: Authority, scope: str = "") -> QuerySet[Tripwire]:
    """Not those above its scopes, whose figures tell of others."""
    return live_tripwires().filter(authority.within(Act.READ, "scope__name"), authority.narrowed(scope))


def find_tripwire(authority: Authority, tripwire_id: int) -> Tripwire:
    """A tripwire that the caller may remove."""
    wire = live_tripwires().filter(pk=tripwire_id).first()
    authority.require_on_row(Act.ADMINISTER, wire.scope.name if wire else None, f"tripwire {tripwire_id}")
    assert wire
    return wire


def draft_tripwire(scope: Scope, terms: Terms) -> Tripwire:
    """An unsaved tripwire with these terms, checked and cleaned."""
    measure = _one_of(terms.measure, Measure.values, "measure")
    kind = terms.kind.strip() and _one_of(terms.kind, KINDS, "kind")
    if kind and measure != Measure.ACTIONS:
        raise Invalid("Only the measure 'actions' takes a kind.", field="kind")
    highest = _HIGHEST_LIMIT // (MICROS if measure == Measure.USD else 1)
    if not 0 < terms.limit <= highest:
        raise Invalid(f"Use a number above 0, and at most {highest:,}.", field="limit")
    if measure != Measure.USD and terms.limit % 1:
        raise Invalid(f"A limit on {measure} is a whole number.", field="limit")
    if not 1 <= terms.per_seconds <= LONGEST_WINDOW:
        raise Invalid(f"Use from 1 second to 31 days, which is {LONGEST_WINDOW:,}.", field="per_seconds")
    wire = Tripwire(scope=scope, measure=measure, kind=kind, limit=float(terms.limit), per_seconds=terms.per_seconds)
    wire.each, wire.then = _one_of(terms.each, Each.values, "each"), _one_of(terms.then, Then.values, "then")
    return wire


def add_tripwire(*, actor: Actor, terms: Terms) -> Tripwire:
    """If one with the same terms is there already, that is returned and nothing changes."""
    with write():
        wire = draft_tripwire(Authority(actor).find(terms.scope, Act.ADMINISTER), terms)
        others = {each.terms: each for each in live_tripwires().filter(scope=wire.scope)}
        if wire.terms in others:
            return others[wire.terms]
        if len(others) >= MOST_IN_A_SCOPE:
            raise Conflict(f"A scope may have {MOST_IN_A_SCOPE} tripwires. Remove one first.")
        wire.created_by = actor.name
        wire.save()
        actor.audit(Action.TRIPWIRE_ADDED, wire.scope.name, wire.subject, **audited_terms(wire))
        return wire


def remove_tripwire(*, actor: Actor, tripwire_id: int) -> None:
    """A pause that it has published stays in force."""
    with write():
        wire = find_tripwire(Authority(actor), tripwire_id)
        wire.removed_at = clock.now()
        wire.save(update_fields=["removed_at"])
        actor.audit(Action.TRIPWIRE_REMOVED, wire.scope.name, wire.subject, **audited_terms(wire))


def audited_terms(wire: Tripwire) -> dict[str, object]:
    """The limit is text, since databases and languages write the same fraction in different ways."""
    terms = wire.terms._asdict() | {"limit": f"{wire.limit:.16g}"}
    del terms["scope"]
    return terms


def _one_of(typed: str, allowed: list[str] | tuple[str, ...], field: str) -> str:
    if (word := typed.strip().lower()) not in allowed:
        raise Invalid(f"Use one of {', '.join(allowed)}.", field=field)
    return word
