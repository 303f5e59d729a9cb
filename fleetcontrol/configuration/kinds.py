"""Each kind of thing that a scope has in a settings file: how it is written there, and added, changed and removed."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Q
from msgspec.structs import asdict, replace

from fleetcontrol.configuration import shape
from fleetcontrol.destinations.addresses import Place
from fleetcontrol.destinations.allowing import allow_destination, live_destinations, withdraw_destination
from fleetcontrol.drills.schedules import live_schedules, schedule_drill, unschedule_drill
from fleetcontrol.fencing import credentials
from fleetcontrol.fencing.backends import BackendError, get_backend
from fleetcontrol.fencing.coverage import live_credentials
from fleetcontrol.notifications.channels import draft_channel, remove_channel, save_channel
from fleetcontrol.notifications.recipients import live_channels
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Authority, live_grants
from fleetcontrol.scopes.grants import grant_role, revoke_grant
from fleetcontrol.scopes.models import Role, Scope, Token, TokenKind
from fleetcontrol.scopes.tokens import add_scope_token, live_tokens
from fleetcontrol.tripwires.models import Terms
from fleetcontrol.tripwires.wires import add_tripwire, draft_tripwire, live_tripwires, remove_tripwire
from fleetcontrol.validation.refusals import Conflict, Invalid
from fleetcontrol.validation.text import checked_labels, did_you_mean
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.models import Worker

Step = Callable[[], object]


class Stored(NamedTuple):
    """Something that the installation has, as a file would say it."""

    scope: str
    entry: Any
    row: Any


@dataclass
class Caller:
    """Who applies a file, with the values of the variables that it names, and what to tell them afterwards."""

    actor: Actor
    variables: Mapping[str, str]
    is_a_check: bool
    notes: list[str] = field(default_factory=list)
    # What each new secret is for, and the secret.
    secrets: list[tuple[str, str]] = field(default_factory=list)


class Kind(ABC):
    # Its key in a scope's table.
    key: str
    noun: str
    may_share_an_identity = False

    @abstractmethod
    def stored(self, within: Q) -> Iterable[Stored]:
        """All that there are in some scopes. The filter is on `scope`."""

    @abstractmethod
    def prepare(self, caller: Caller, scope: str, entry: Any, old: Any) -> Step:
        """Do whatever is slow now, outside the write. The step adds the entry, in place of the row `old` if given."""

    def exported(self, stored: Stored) -> bool:
        return True

    def cleaned(self, scope: str, entry: Any) -> Any:
        """As `stored` would give it back."""
        return entry

    def identity(self, entry: Any) -> Hashable:
        """An entry changes a stored one with the same identity, rather than standing beside it."""
        return self.words(entry)

    def is_unchanged(self, caller: Caller, entry: Any, stored: Stored) -> bool:
        return bool(entry == stored.entry)

    def words(self, entry: Any) -> str:
        return str(entry)


class Pruned(Kind):
    """A kind that `--prune` removes where the file lacks it."""

    @abstractmethod
    def remove(self, actor: Actor, row: Any) -> None: ...


class Grants(Pruned):
    """Those that follow a group of single sign-on are not the file's."""

    def __init__(self, role: Role) -> None:
        self.key, self.noun = f"{role}s", role.value

    def stored(self, within: Q) -> Iterator[Stored]:
        for grant in live_grants().filter(within, role=self.noun, group=None):
            yield Stored(grant.scope.name, grant.user.username, grant)

    def cleaned(self, scope: str, entry: str) -> str:
        return entry.lower()

    def prepare(self, caller: Caller, scope: str, entry: str, old: Any) -> Step:
        return partial(grant_role, actor=caller.actor, user=entry, role=self.noun, scope=scope)

    def remove(self, actor: Actor, row: Any) -> None:
        try:
            revoke_grant(actor=actor, grant_id=row.pk)
        except Conflict as refusal:
            if refusal.field == "confirm":
                raise Conflict(f"{row.user.username} is the last owner, and a file never removes that one.") from None
            raise


class Destinations(Pruned):
    key, noun = "destinations", "destination"

    def stored(self, within: Q) -> Iterator[Stored]:
        return (Stored(row.scope.name, row.address, row) for row in live_destinations().filter(within))

    def cleaned(self, scope: str, entry: str) -> str:
        return str(Place.parse(entry))

    def prepare(self, caller: Caller, scope: str, entry: str, old: Any) -> Step:
        return partial(allow_destination, actor=caller.actor, scope=scope, address=entry)

    def remove(self, actor: Actor, row: Any) -> None:
        withdraw_destination(actor=actor, destination_id=row.pk)


class Channels(Pruned):
    key, noun = "channels", "channel"

    def stored(self, within: Q) -> Iterator[Stored]:
        for row, name in _named(live_channels().filter(within), lambda row: row.label):
            made_up = re.sub("[^A-Z0-9]+", "_", f"{row.scope.name} {name}".upper())[:150].strip("_")
            variable = row.url_env or f"CHANNEL_{made_up}_{row.pk}_URL"
            yield Stored(row.scope.name, shape.Channel(name, variable, row.step), row)

    def is_unchanged(self, caller: Caller, entry: shape.Channel, stored: Stored) -> bool:
        if entry != stored.entry:
            return False
        if (url := caller.variables.get(entry.url_env, "").strip()) == "":
            caller.notes.append(
                f"{entry.url_env} is not set, so the URL of the channel {entry.name!r} was not compared."
            )
        return url in ("", stored.row.url)

    def prepare(self, caller: Caller, scope: str, entry: shape.Channel, old: Any) -> Step:
        if not entry.name:
            raise Invalid("Give it a name, by which the file knows it.", field="name")
        if not (url := caller.variables.get(entry.url_env, "").strip() or (old and old.url)):
            if not caller.is_a_check:
                raise Invalid(f"Set the environment variable {entry.url_env} to the channel's URL.", field="url_env")
            return partial(caller.notes.append, f"To apply it, set {entry.url_env} to the URL of {entry.name!r}.")
        draft = draft_channel(actor=caller.actor, scope=scope, url=url, step=entry.step, name=entry.name, over=old)
        if old and old.kind != draft.kind:
            raise Conflict("Its new URL is for another kind of channel. Give that one a name of its own.")
        draft.url_env = entry.url_env

        def save() -> None:
            save_channel(actor=caller.actor, scope=scope, channel=draft)
            if draft.secret and draft.secret != (old and old.secret):
                caller.secrets.append((f"the signing secret of the channel {entry.name!r} in {scope}", draft.secret))

        return save

    def remove(self, actor: Actor, row: Any) -> None:
        remove_channel(actor=actor, channel_id=row.pk)

    def words(self, entry: shape.Channel) -> str:
        return entry.name


class Backends(Pruned):
    key, noun = "backends", "back end"

    def stored(self, within: Q) -> Iterator[Stored]:
        return (Stored(row.scope.name, row.backend, row) for row in credentials.live_assignments().filter(within))

    def cleaned(self, scope: str, entry: str) -> str:
        return entry.lower()

    def prepare(self, caller: Caller, scope: str, entry: str, old: Any) -> Step:
        return partial(credentials.assign_backend, actor=caller.actor, backend=entry, scope=scope)

    def remove(self, actor: Actor, row: Any) -> None:
        credentials.unassign_backend(actor=actor, assignment_id=row.pk)


class JoinTokens(Kind):
    """In a file to hold credentials, or for what they allow. None is pruned, since others may be in use."""

    key, noun = "join_tokens", "join token"

    def stored(self, within: Q) -> Iterator[Stored]:
        for row, name in _join_tokens(within):
            entry = shape.JoinToken(name, row.gated, row.labels or {}, row.may_continue, row.adds_scopes)
            yield Stored(str(row.scope), entry, row)

    def exported(self, stored: Stored) -> bool:
        row = stored.row
        return row.may_continue or row.adds_scopes or live_credentials().filter(token=row).exists()

    def cleaned(self, scope: str, entry: shape.JoinToken) -> shape.JoinToken:
        return replace(entry, labels=checked_labels(entry.labels))

    def prepare(self, caller: Caller, scope: str, entry: shape.JoinToken, old: Any) -> Step:
        if old or not entry.name:
            raise Conflict("Give it a name that no join token of the scope has: a token's terms never change.")

        def add() -> None:
            _, secret = add_scope_token(actor=caller.actor, kind=TokenKind.JOIN, scope=scope, **asdict(entry))
            caller.secrets.append((f"the join token {entry.name!r} in {scope}", secret))

        return add

    def words(self, entry: shape.JoinToken) -> str:
        return entry.name


class Workers(Kind):
    """One that is not on the roster is declared. None is pruned: retiring is an owner's word."""

    key, noun = "workers", "worker"

    def stored(self, within: Q) -> Iterator[Stored]:
        rows = Worker.objects.filter(within, Q(declared=True) | Q(has_own_credentials=True), left_epoch=None)
        return (Stored(row.scope.name, row.worker_id, row) for row in rows.select_related("scope"))

    def exported(self, stored: Stored) -> bool:
        return bool(stored.row.has_own_credentials)

    def prepare(self, caller: Caller, scope: str, entry: str, old: Any) -> Step:
        if _on_the_roster(scope).filter(worker_id=entry).exists():
            raise Conflict(
                f"{entry!r} has enrolled by itself. Leave it out here: a credential can name it all the same."
            )

        def add() -> None:
            secret = declare(actor=caller.actor, worker_id=entry, scope=scope).secret
            caller.secrets.append((f"the token of the worker {entry!r} in {scope}", secret))

        return add


class Credentials(Pruned):
    key, noun = "credentials", "credential"

    def stored(self, within: Q) -> Iterator[Stored]:
        tokens = {row.pk: name for row, name in _join_tokens(within)}
        # One whose holder is gone stays for a stop to fence, and no file could attach it again.
        holds = Q(token__in=list(tokens)) | Q(worker__isnull=False, worker__left_epoch=None)
        for row in live_credentials().filter(within, holds).select_related("target", "scope", "worker"):
            holder = {"worker": row.worker.worker_id} if row.worker else {"join_token": tokens[row.token_id or 0]}
            yield Stored(row.scope.name, shape.Credential(row.target.backend, row.target.ref, **holder), row)

    def cleaned(self, scope: str, entry: shape.Credential) -> shape.Credential:
        if bool(entry.worker) == bool(entry.join_token):
            raise Invalid("Name its holder with join_token or with worker, and not both.")
        entry = replace(entry, backend=entry.backend.lower())
        with suppress(BackendError):  # Attaching it says why.
            entry = replace(entry, ref=get_backend(entry.backend).canonical(entry.ref))
        return entry

    def prepare(self, caller: Caller, scope: str, entry: shape.Credential, old: Any) -> Step:
        reference = credentials.check_reference(Authority(caller.actor), scope, entry.backend, entry.ref)

        def attach() -> None:
            typed = entry.worker or entry.join_token
            if entry.worker:
                held = list(_on_the_roster(scope).values_list("pk", "worker_id"))
            else:
                held = [(row.pk, name) for row, name in _join_tokens(Q(scope__name=scope))]
            if len(holders := [pk for pk, name in held if name == typed]) != 1:
                advice = did_you_mean(typed, {name for _, name in held} - {typed})
                raise Invalid(
                    f"It needs one holder called {typed!r}, and the scope has {len(holders)}. {advice}".strip()
                )
            worker, token = (holders[0], None) if entry.worker else (None, holders[0])
            credentials.attach_reference(reference, actor=caller.actor, worker=worker, token=token)

        return attach

    def remove(self, actor: Actor, row: Any) -> None:
        credentials.detach_credential(actor=actor, credential_id=row.pk)

    def words(self, entry: shape.Credential) -> str:
        return f"{entry.backend} {entry.ref}, of {f'worker {entry.worker}' if entry.worker else entry.join_token}"


class Tripwires(Pruned):
    key, noun = "tripwires", "tripwire"
    may_share_an_identity = True

    def stored(self, within: Q) -> Iterator[Stored]:
        return (Stored(row.scope.name, self._entry(row.terms), row) for row in live_tripwires().filter(within))

    def cleaned(self, scope: str, entry: shape.Tripwire) -> shape.Tripwire:
        return self._entry(draft_tripwire(Scope(name=scope), Terms(scope, **asdict(entry))).terms)

    def identity(self, entry: shape.Tripwire) -> Hashable:
        return replace(entry, limit=0)

    def prepare(self, caller: Caller, scope: str, entry: shape.Tripwire, old: Any) -> Step:
        def add() -> None:
            if old:
                self.remove(caller.actor, old)
            add_tripwire(actor=caller.actor, terms=Terms(scope, **asdict(entry)))

        return add

    def remove(self, actor: Actor, row: Any) -> None:
        remove_tripwire(actor=actor, tripwire_id=row.pk)

    def words(self, entry: shape.Tripwire) -> str:
        return f"{draft_tripwire(Scope(), Terms('', **asdict(entry))).rule}, then {entry.then}"

    @staticmethod
    def _entry(terms: Terms) -> shape.Tripwire:
        limit = terms.limit if terms.limit % 1 else int(terms.limit)
        return shape.Tripwire(terms.measure, limit, terms.per_seconds, terms.each, terms.kind, terms.then)


class Drills(Pruned):
    key, noun = "drills", "drill"

    def stored(self, within: Q) -> Iterator[Stored]:
        return (Stored(r.scope.name, shape.Drill(r.kind, r.every_days), r) for r in live_schedules().filter(within))

    def cleaned(self, scope: str, entry: shape.Drill) -> shape.Drill:
        return replace(entry, kind=entry.kind.lower())

    def identity(self, entry: shape.Drill) -> Hashable:
        return entry.kind

    def prepare(self, caller: Caller, scope: str, entry: shape.Drill, old: Any) -> Step:
        return partial(schedule_drill, actor=caller.actor, scope=scope, **asdict(entry))

    def remove(self, actor: Actor, row: Any) -> None:
        unschedule_drill(actor=actor, schedule_id=row.pk)

    def words(self, entry: shape.Drill) -> str:
        return f"{entry.kind} every {entry.every_days} days"


def _join_tokens(within: Q) -> Iterator[tuple[Token, str]]:
    return _named(live_tokens().filter(within, kind=TokenKind.JOIN), lambda row: row.name or f"token {row.pk}")


def _named(rows: Any, name_of: Callable[[Any], str]) -> Iterator[tuple[Any, str]]:
    """Each row with a name that no other in its scope has. The oldest of several keeps its own."""
    seen = Counter[tuple[int, str]]()
    for row in rows.order_by("pk"):
        seen[row.scope_id, (name := name_of(row))] += 1
        yield row, name if seen[row.scope_id, name] == 1 else f"{name[:180]} ({row.pk})"


def _on_the_roster(scope: str) -> Any:
    return Worker.objects.filter(scope__name=scope, left_epoch=None)


# In the order in which they are added. They are removed in the opposite one, which leaves admins to the last.
KINDS = (
    *map(Grants, (Role.ADMIN, Role.OWNER, Role.RESPONDER, Role.AUDITOR)),
    *(Destinations(), Channels(), Backends(), JoinTokens(), Workers(), Credentials(), Tripwires(), Drills()),
)
