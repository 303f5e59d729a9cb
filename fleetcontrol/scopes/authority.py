"""Who may do what, and see what, where."""

from enum import Enum

from django.db.models import Q, QuerySet

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import Grant, Role, Scope, Token, TokenKind
from fleetcontrol.scopes.names import ROOT, at_or_below, chain, covers, is_rehearsal, parse_name, rehearsals
from fleetcontrol.validation.refusals import Forbidden, NotFound
from fleetcontrol.validation.text import did_you_mean


class Act(Enum):
    READ = "read"
    PAUSE = "pause"
    DECIDE = "stop, resume or answer for workers"
    RETIRE = "retire workers"
    DRILL = "run drills"
    CHECK = "check readiness"
    ADMINISTER = "administer"
    ENROL = "enrol workers"
    OBSERVE = "report activity"
    WITNESS = "report that workers have ended"


# Each act's roles, strongest first, and then its kinds of token.
_ALLOWED: dict[Act, tuple[str, ...]] = {
    Act.READ: (Role.OWNER, Role.ADMIN, Role.RESPONDER, Role.AUDITOR),
    Act.PAUSE: (Role.OWNER, Role.RESPONDER),
    Act.DECIDE: (Role.OWNER,),
    Act.RETIRE: (Role.OWNER, TokenKind.OBSERVER),
    Act.DRILL: (Role.OWNER,),
    Act.CHECK: (Role.OWNER, Role.ADMIN),
    Act.ADMINISTER: (Role.ADMIN,),
    Act.ENROL: (Role.ADMIN, TokenKind.JOIN, TokenKind.GATEWAY),
    Act.OBSERVE: (TokenKind.OBSERVER,),
    Act.WITNESS: (TokenKind.OBSERVER,),
}


def live_grants() -> QuerySet[Grant]:
    return Grant.objects.filter(revoked_at=None, user__is_active=True).select_related("scope", "user")


def live_scopes() -> QuerySet[Scope]:
    return Scope.objects.filter(retired_at=None)


_grants_of = prepared(lambda user: live_grants().filter(user=user))
_named = prepared(lambda name, retired_too: (Scope.objects if retired_too else live_scopes()).filter(name=name))


def no_such_scope(name: str, among: QuerySet[Scope], field: str = "scope") -> NotFound:
    advice = did_you_mean(name, among.values_list("name", flat=True)) or "An admin can add it."
    return NotFound(f"No scope '{name}'. {advice}", field=field)


class Authority:
    """An actor's powers, read from the database now. A write makes its own, inside its transaction."""

    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self.grants = _grants_of(actor.user.pk) if actor.user else []
        self._held = [(grant.role, grant.scope.name) for grant in self.grants]
        if actor.token and not actor.user:
            self._held += Token.objects.filter(pk=actor.token.pk, revoked_at=None).values_list("kind", "scope__name")

    def tops(self, act: Act = Act.READ) -> list[str]:
        """The highest scopes on which it may do this."""
        if self.actor.trusted:
            return [ROOT]
        names = {name for holding, name in self._held if holding in _ALLOWED[act]}
        return sorted(name for name in names if names.isdisjoint(chain(name)[:-1]))

    def may(self, act: Act, name: str) -> bool:
        return any(covers(top, name) for top in self.tops(act))

    def require(self, act: Act, name: str) -> None:
        if not self.may(act, name):
            raise self._forbidden(act, f"on '{name}'")

    def require_somewhere(self, act: Act) -> None:
        if not self.tops(act):
            raise self._forbidden(act, "anywhere")

    def grant_for(self, act: Act, name: str) -> Grant | None:
        """The strongest, then nearest, grant that allows this."""
        fitting = [grant for grant in self.grants if grant.role in _ALLOWED[act] and covers(grant.scope.name, name)]
        return min(fitting, key=lambda g: (_ALLOWED[act].index(g.role), -len(chain(g.scope.name))), default=None)

    def within(self, act: Act = Act.READ, column: str = "name") -> Q:
        """A filter on a column of scope names, for the scopes where it may do this."""
        return Q(Q(pk__in=[]), *(at_or_below(top, column) for top in self.tops(act)), _connector=Q.OR)

    def narrowed(self, typed: str, column: str = "scope__name") -> Q:
        """A filter for a scope that it can read and all below, or no filter if none was typed."""
        return at_or_below(self.find(typed, retired_too=True).name, column) if typed.strip() else Q()

    def scopes(self, act: Act = Act.READ) -> QuerySet[Scope]:
        return live_scopes().filter(self.within(act)).exclude(rehearsals())

    def above(self) -> set[str]:
        """The scopes on the chains of its own. It sees their records, and nothing else of them."""
        return {name for _, top in self._held for name in chain(top)}

    def find(self, typed: str, act: Act = Act.READ, *, field: str = "scope", retired_too: bool = False) -> Scope:
        """The scope of this name, if it may do this there. One that it cannot see looks like one that is not there."""
        self.require_somewhere(act)
        name = parse_name(typed, field=field)
        if self.actor.user and not self.may(Act.READ, name) and name not in self.above():
            raise no_such_scope(name, self.scopes(act), field)
        self.require(act, name)
        if is_rehearsal(name) and act != Act.READ and self.actor.user:
            raise Forbidden(f"'{name}' holds only a drill's test workers. Name the scope above it.", field=field)
        if found := _named(name, retired_too):
            return found[0]
        raise no_such_scope(name, self.scopes(act), field)

    def require_on_row(self, act: Act, name: str | None, what: str) -> None:
        """For a row looked up by id: `name` is its scope's, or None if there is no such row."""
        self.require_somewhere(act)
        if name is None or not (self.may(Act.READ, name) or self.may(act, name)):
            raise NotFound(f"No {what}.")
        self.require(act, name)

    def _forbidden(self, act: Act, where: str) -> Forbidden:
        needs = " or ".join(
            f"the {each} role" if each in Role.values else f"a token of kind {each}" for each in _ALLOWED[act]
        )
        return Forbidden(f"{self.actor.name} may not {act.value} {where}. That takes {needs}.")


def visible_entries(authority: Authority) -> QuerySet[Entry]:
    """Those of its scopes, and the records published above them."""
    return Entry.objects.filter(
        authority.within(Act.READ, "scope") | Q(action=Action.EPOCH_PUBLISHED, scope__in=authority.above())
    )
