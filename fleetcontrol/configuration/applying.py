"""Exporting an installation's settings, and making it match a file: all or nothing."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Q

from fleetcontrol.audit.writing import snapshot, write
from fleetcontrol.configuration import shape
from fleetcontrol.configuration.kinds import KINDS, Caller, Grants, Kind, Pruned, Step, Stored
from fleetcontrol.configuration.shape import at, key_of
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope, User
from fleetcontrol.scopes.names import ROOT, chain, tree_order
from fleetcontrol.scopes.people import add_user
from fleetcontrol.scopes.policy import SETTINGS, own_settings
from fleetcontrol.scopes.tree import add_scope, change_settings
from fleetcontrol.validation.refusals import Conflict, Invalid

# They are made in one write, which a stop would have to wait for.
MAX_CHANGES = 500


class Change(NamedTuple):
    """`does` is "add", "change" or "remove". `key` is where in the file it comes from."""

    does: str
    what: str
    key: str
    step: Step


@dataclass(frozen=True)
class Outcome:
    changes: list[Change]
    # What only pruning would have removed.
    kept: list[str]
    notes: list[str]
    secrets: list[tuple[str, str]]


class Installation:
    """The scopes that an actor administers, and what each has of each kind."""

    def __init__(self, authority: Authority) -> None:
        authority.require_somewhere(Act.ADMINISTER)
        administered = authority.scopes(Act.ADMINISTER)
        self.has: defaultdict[tuple[str, Kind], list[Stored]] = defaultdict(list)
        with snapshot():
            self.scopes: dict[str, Scope] = {scope.name: scope for scope in administered}
            for kind in KINDS:
                for stored in kind.stored(Q(scope__in=administered)):
                    self.has[stored.scope, kind].append(stored)

    def state(self) -> object:
        """Equal for two readings between which nothing in it changed."""
        things = {key: {stored.row.pk: stored.entry for stored in found} for key, found in self.has.items() if found}
        return {name: own_settings(scope) for name, scope in self.scopes.items()}, things


def export(authority: Authority) -> shape.File:
    """It holds no secret, and is the same for two installations that have the same settings."""
    installation, scopes, users = Installation(authority), {}, set[str]()
    for name in sorted(installation.scopes, key=tree_order):
        lists: dict[str, Any] = {}
        for kind in KINDS:
            found = {kind.words(each.entry): each for each in installation.has[name, kind] if kind.exported(each)}
            lists[kind.key] = [found[words].entry for words in sorted(found)]
            users |= {each.entry for each in found.values() if isinstance(kind, Grants) and not each.row.user.sso_id}
        scopes[name] = shape.Scope(**own_settings(installation.scopes[name]), **lists)
    return shape.File(sorted(users) if authority.may(Act.ADMINISTER, ROOT) else [], scopes)


class _Checked(Exception):
    """Undoes the write in which a file was tried."""


def apply(*, actor: Actor, file: shape.File, variables: Mapping[str, str], prune: bool, check: bool) -> Outcome:
    """With `check`, every change is tried and undone, so that a file which passes can be applied."""
    authority, caller = Authority(actor), Caller(actor, variables, check)
    plan = _Plan(caller, before := Installation(authority))
    for name in file.scopes:
        with at(key_of(name)):
            authority.require(Act.ADMINISTER, name)
    plan.add_users(file.users)
    for name, entry in sorted(_with_those_between(file, before).items(), key=lambda each: tree_order(each[0])):
        plan.match_scope(name, entry)
    changes = plan.changes + (plan.removals if prune else [])
    _check_size(changes)
    with suppress(_Checked):
        if changes:
            _make(changes, actor, before, undo=check)
    kept = [] if prune else [each.what for each in plan.removals]
    return Outcome(changes, kept, list(dict.fromkeys(caller.notes)), [] if check else caller.secrets)


def _make(changes: Sequence[Change], actor: Actor, before: Installation, *, undo: bool) -> None:
    with write(bulk=True):
        if Installation(Authority(actor)).state() != before.state():
            raise Conflict("Someone changed the settings meanwhile, so nothing was changed. Try again.")
        for change in changes:
            with at(change.key):
                change.step()
        if undo:
            raise _Checked


def _check_size(changes: Sequence[Change]) -> None:
    if len(changes) > MAX_CHANGES:
        raise Invalid(f"That is over {MAX_CHANGES} changes, which would hold up a stop. Apply some scopes first.")


def _with_those_between(file: shape.File, installation: Installation) -> dict[str, shape.Scope | None]:
    """The scopes that a file answers for: its own and all below them. None for one that it has no place for."""
    needed = {above for name in file.scopes for above in chain(name)}
    under = (name for name in {*installation.scopes, *needed} if not file.scopes.keys().isdisjoint(chain(name)))
    return {name: file.scopes.get(name, shape.Scope() if name in needed else None) for name in under}


class _Plan:
    def __init__(self, caller: Caller, installation: Installation) -> None:
        self._caller, self._actor, self._installation = caller, caller.actor, installation
        self.changes: list[Change] = []
        self._removals: list[Change] = []

    @property
    def removals(self) -> list[Change]:
        """From the lowest scope up, so that the caller's own authority goes last."""
        return self._removals[::-1]

    def add_users(self, names: Sequence[str]) -> None:
        known = set(User.objects.filter(is_active=True).values_list("username", flat=True))
        for name in dict.fromkeys(name.lower() for name in names):
            if name not in known:
                self._note("add", f"user {name}", "users", partial(add_user, actor=self._actor, username=name))

    def match_scope(self, name: str, entry: shape.Scope | None) -> None:
        if entry is None:
            return self._note(
                "remove", f"scope {name}", key_of(name), partial(retire_scope, actor=self._actor, scope=name)
            )
        self._match_settings(name, entry)
        for kind in KINDS:
            self._match(name, kind, getattr(entry, kind.key))
        return None

    def _match_settings(self, name: str, entry: shape.Scope) -> None:
        wanted = {each: value for each in SETTINGS if (value := getattr(entry, each)) is not None}
        wanted |= {"fencing": entry.fencing.lower()} if entry.fencing else {}
        if (scope := self._installation.scopes.get(name)) is None:
            step = partial(add_scope, actor=self._actor, name=name, settings=wanted)
            return self._note("add", " ".join(["scope", name, *_spelled(wanted, {})]), key_of(name), step)
        now = own_settings(scope)
        changed = {each: value for each, value in wanted.items() if value != now[each]}
        dropped = {each: None for each, value in now.items() if value is not None and each not in wanted}
        for does, settings in (("change", changed), ("remove", dropped)):
            if settings:
                step = partial(change_settings, actor=self._actor, scope=name, settings=settings)
                self._note(does, f"settings of {name}: {', '.join(_spelled(settings, now))}", key_of(name), step)
        return None

    def _match(self, scope: str, kind: Kind, entries: Sequence[Any]) -> None:
        unclaimed, new = list(self._installation.has[scope, kind]), []
        for key, entry in _distinct(scope, kind, entries):
            same = [each for each in unclaimed if kind.is_unchanged(self._caller, entry, each)]
            unclaimed = [each for each in unclaimed if each not in same]
            new += [] if same else [(key, entry)]
        for key, entry in new:
            old = next((each for each in unclaimed if kind.identity(each.entry) == kind.identity(entry)), None)
            unclaimed = [each for each in unclaimed if each is not old]
            with at(key):
                step = kind.prepare(self._caller, scope, entry, old and old.row)
            self._note("change" if old else "add", f"{kind.noun} of {scope}: {kind.words(entry)}", key, step)
        if not isinstance(kind, Pruned):
            return
        for each in unclaimed:
            what, step = (
                f"{kind.noun} of {scope}: {kind.words(each.entry)}",
                partial(kind.remove, self._actor, each.row),
            )
            self._note("remove", what, f"{key_of(scope)}.{kind.key}", step)

    def _note(self, does: str, what: str, key: str, step: Step) -> None:
        (self._removals if does == "remove" else self.changes).append(Change(does, what, key, step))
        _check_size(self.changes)


def _distinct(scope: str, kind: Kind, entries: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each entry once, cleaned, with its key. Two that cannot both hold are refused."""
    seen: dict[Hashable, Any] = {}
    for number, typed in enumerate(entries, 1):
        with at(key := f"{key_of(scope)}.{kind.key}[{number}]"):
            entry = kind.cleaned(scope, typed)
            place = entry if kind.may_share_an_identity else kind.identity(entry)
            if place in seen and seen[place] != entry:
                raise Invalid(f"The {kind.noun} {kind.words(entry)!r} is in the list twice, with different terms.")
        if place not in seen:
            yield key, seen.setdefault(place, entry)


def _spelled(settings: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        was = "" if before.get(name) is None else f" (was {before[name]})"
        yield f"{name}={'inherited' if value is None else value}{was}"
