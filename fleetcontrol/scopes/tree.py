"""Adding scopes and changing their settings."""

from collections.abc import Mapping
from typing import Any

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority, live_scopes
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import REHEARSAL, at_or_below, chain, parse_name
from fleetcontrol.scopes.policy import SETTINGS, check_settings, own_settings
from fleetcontrol.validation.refusals import Conflict, Forbidden, Invalid

# Beyond this many below a join token's scope, only an admin adds another.
MOST_SCOPES_BELOW_A_TOKEN = 200


def add_scope(*, actor: Actor, name: str, settings: Mapping[str, Any] | None = None, rehearsal: bool = False) -> Scope:
    """Add it and its missing ancestors. A retired scope comes back with its history, and nothing else."""
    with write():
        authority = Authority(actor)
        authority.require_somewhere(Act.ADMINISTER)
        name = parse_name(name, field="name")
        authority.require(Act.ADMINISTER, name)
        if not rehearsal:
            _check_not_reserved(name, "name")
        check_settings(settings or {})
        present = set(live_scopes().filter(name__in=chain(name)).values_list("name", flat=True))
        if name in present:
            raise Conflict(f"The scope '{name}' already exists.", field="name")
        for ancestor in chain(name)[:-1]:
            if ancestor not in present:
                _add(actor, ancestor, {})
        return _add(actor, name, settings or {})


def add_scope_to_join(*, actor: Actor, name: str) -> Scope:
    """Inside a `write()`: add a missing scope and its missing ancestors, for a join token with `adds_scopes`."""
    assert actor.token
    assert actor.token.adds_scopes
    name, top = parse_name(name), str(actor.token.scope)
    Authority(actor).require(Act.ENROL, name)
    _check_not_reserved(name, "scope")
    known = dict(Scope.objects.filter(name__in=chain(name)).values_list("name", "retired_at"))
    if retired := next(filter(known.get, known), None):
        raise Forbidden(f"The scope '{retired}' was retired, and only an admin can bring it back.", field="scope")
    missing = [each for each in chain(name) if each not in known]
    if live_scopes().filter(at_or_below(top)).exclude(name=top).count() + len(missing) > MOST_SCOPES_BELOW_A_TOKEN:
        raise Forbidden(
            f"A join token adds no scope beyond {MOST_SCOPES_BELOW_A_TOKEN} below '{top}'. "
            f"An admin can add '{name}', or retire others.",
            field="scope",
        )
    return [_add(actor, each, {}) for each in missing][-1]


def _check_not_reserved(name: str, field: str) -> None:
    if REHEARSAL in name.split("/"):
        raise Invalid(f"The name '{REHEARSAL}' is kept for drills. Choose another.", field=field)


def change_settings(*, actor: Actor, scope: str, settings: Mapping[str, Any]) -> Scope:
    """Change the settings given; None goes back to inheriting."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        before = own_settings(found)
        after = before | dict(settings)
        check_settings(after)
        if after != before:
            Scope.objects.filter(pk=found.pk).update(**after)
            found.refresh_from_db()
            actor.audit(Action.SCOPE_CHANGED, found.name, f"scope:{found.name}", before=before, after=after)
        return found


def _add(actor: Actor, name: str, settings: Mapping[str, Any]) -> Scope:
    own = dict.fromkeys(SETTINGS) | dict(settings)
    scope, _ = Scope.objects.update_or_create(
        name=name, defaults={"created_at": clock.now(), "retired_at": None, **own}
    )
    actor.audit(Action.SCOPE_ADDED, name, f"scope:{name}", settings=own)
    return scope
