"""Checking rows that change after they are made: each must be as its entries, taken in order, leave it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db.models import QuerySet

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.bulk import batches, each_of
from fleetcontrol.audit.hashing import rfc3339
from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.writing import snapshot
from fleetcontrol.destinations.models import Destination
from fleetcontrol.drills.models import Drill
from fleetcontrol.fencing.models import Credential, Fence, Reach, Target
from fleetcontrol.notifications.messages import delivery_digest
from fleetcontrol.notifications.models import Delivery
from fleetcontrol.reports.verify_chain import Finding
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Grant, Token
from fleetcontrol.scopes.names import ROOT, chain
from fleetcontrol.scopes.tokens import fingerprint
from fleetcontrol.tripwires.models import Tripwire
from fleetcontrol.tripwires.wires import audited_terms
from fleetcontrol.workers.models import Worker

_SAME_WRITE = timedelta(seconds=60)
_DAMAGE = (AttributeError, KeyError, TypeError, ValueError, ObjectDoesNotExist)

# A row's entries by their action, oldest first.
Story = defaultdict[str, list[Entry]]


def check_changing_rows() -> list[Finding | None]:
    with snapshot():
        return [*(table.check() for table in _TABLES), _check_fences(), _check_read_backs()]


@dataclass(frozen=True)
class Replayed:
    """The first of `actions` makes a row. Each entry's subject is `noun:id`, unless its details hold the id."""

    noun: str
    rows: QuerySet[Any]
    actions: tuple[str, ...]
    matches: Callable[[Any, Story], bool]
    id_in_details: bool = False
    # Whether rows from before the first of these entries may have none, as release 0.1.0 left them.
    began_late: bool = False

    def check(self) -> Finding | None:
        entries = Entry.objects.filter(action__in=self.actions)
        made = entries.filter(action=self.actions[0])
        first = made.order_by("pk").first()
        for rows in batches(self.rows):
            stories = self._stories(entries, [row.pk for row in rows])
            for row in rows:
                if finding := self._check_row(row, stories[row.pk], first):
                    return finding
        for batch in batches(made):
            present = set(self.rows.filter(pk__in=list(map(self._id, batch))).values_list("pk", flat=True))
            if lost := next((entry for entry in batch if self._id(entry) not in present), None):
                return Finding(f"The {self.noun} that it records was deleted.", lost.pk, lost.scope)
        return None

    def _check_row(self, row: Any, story: Story, first: Entry | None) -> Finding | None:
        if not story[self.actions[0]]:
            if self.began_late and (first is None or row.pk < self._id(first)):
                return None
            return Finding(f"The {self.noun} numbered {row.pk} has no entry.")
        with suppress(*_DAMAGE):
            if self.matches(row, story):
                return None
        entry = story[self.actions[0]][0]
        return Finding(f"The {self.noun} that it records was altered.", entry.pk, entry.scope)

    def _stories(self, entries: QuerySet[Entry], ids: list[int]) -> defaultdict[int, Story]:
        subjects = {"subject__in": [f"{self.noun}:{pk}" for pk in ids]}
        stories: defaultdict[int, Story] = defaultdict(lambda: defaultdict(list))
        for entry in each_of(entries if self.id_in_details else entries.filter(**subjects)):
            stories[self._id(entry)][entry.action].append(entry)
        return stories

    def _id(self, entry: Entry) -> int:
        with suppress(*_DAMAGE):
            return int(entry.details[self.noun] if self.id_in_details else entry.subject.partition(":")[2])
        return 0


def _says(entry: Entry, **facts: Any) -> bool:
    return all(entry.details.get(name) == value for name, value in facts.items())


def _happened(at: datetime | None, entries: list[Entry]) -> bool:
    """Whether a time is set just if there is an entry for it. It may be earlier, by a clock that was set back."""
    return at <= entries[-1].at + _SAME_WRITE if at and entries else not (at or entries)


def _made(made: list[Entry], by: str, at: datetime, scope: str) -> bool:
    return [(entry.actor, entry.scope) for entry in made] == [(by, scope)] and _happened(at, made)


def _grant(row: Grant, story: Story) -> bool:
    return (
        _made(story[Action.GRANT_ADDED], row.created_by, row.created_at, row.scope.name)
        and _says(story[Action.GRANT_ADDED][0], user=row.user.username, role=row.role, group=row.group or None)
        and _happened(row.revoked_at, story[Action.GRANT_REVOKED])
    )


def _token(row: Token, story: Story) -> bool:
    *earlier, latest = story[Action.TOKEN_ADDED] + story[Action.TOKEN_ROTATED]
    facts = {"kind": row.kind, "name": row.name, "gated": row.gated, "user": row.user and row.user.username}
    return (
        _made(story[Action.TOKEN_ADDED], row.created_by, row.created_at, row.scope.name if row.scope else ROOT)
        and _says(latest, routes=row.routes, labels=row.labels)
        and _says(latest, may_continue=row.may_continue or None, adds_scopes=row.adds_scopes or None)
        and _says(latest, **facts, expires_at=row.expires_at and rfc3339(row.expires_at))
        and _is_secret_of(latest, row.secret_hash)
        and _happened(row.revoked_at, story[Action.TOKEN_REVOKED])
        and all(
            any(_is_secret_of(entry, old.secret_hash) for entry in earlier)
            and rfc3339(old.expires_at) <= latest.details["overlap_until"]
            for old in row.old_secrets.all()
        )
    )


def _is_secret_of(entry: Entry, secret_hash: str) -> bool:
    """Release 0.1.0 recorded no fingerprint."""
    return entry.details.get("fingerprint") in (None, fingerprint(secret_hash))


def _credential(row: Credential, story: Story) -> bool:
    attached, detached = story[Action.CREDENTIAL_ATTACHED], story[Action.CREDENTIAL_DETACHED]
    # Those of scopes that release 0.1.0 retired were removed by a migration, which writes no entry.
    retired = Entry.objects.filter(action=Action.SCOPE_RETIRED, scope__in=chain(row.scope.name), pk__gt=attached[0].pk)
    return (
        _made(attached, row.created_by, row.created_at, row.scope.name)
        and attached[0].subject == row.subject
        and _says(attached[0], backend=row.target.backend, ref=row.target.ref)
        and (_happened(row.removed_at, detached) or (not detached and retired.exists()))
    )


def _delivery(row: Delivery, story: Story) -> bool:
    recorded = story[Action.DELIVERY_RECORDED][0]
    return (
        _says(recorded, digest=delivery_digest(row))
        and recorded.scope == row.scope.name
        and _happened(row.delivered_at, story[Action.DELIVERY_SENT])
        and all(
            _says(sent, at=rfc3339(row.delivered_at)) for sent in story[Action.DELIVERY_SENT][-1:] if row.delivered_at
        )
    )


def _drill(row: Drill, story: Story) -> bool:
    ended = story[Action.DRILL_ENDED]
    result = {"passed": row.passed, "checks": row.checks, "answers": row.answers, "epoch": row.record_id}
    return (
        _made(story[Action.DRILL_STARTED], row.started_by, row.started_at, row.scope.name)
        and _says(story[Action.DRILL_STARTED][0], kind=row.kind, authority_ref=row.authority_ref)
        and _happened(row.ended_at, ended)
        and (_says(ended[-1], **result) if ended else row.passed is None)
    )


def _tripwire(row: Tripwire, story: Story) -> bool:
    return (
        _made(story[Action.TRIPWIRE_ADDED], row.created_by, row.created_at, row.scope.name)
        and _says(story[Action.TRIPWIRE_ADDED][0], **audited_terms(row))
        and _happened(row.removed_at, story[Action.TRIPWIRE_REMOVED])
    )


def _destination(row: Destination, story: Story) -> bool:
    return (
        _made(story[Action.DESTINATION_ALLOWED], row.created_by, row.created_at, row.scope.name)
        and _says(story[Action.DESTINATION_ALLOWED][0], address=row.address)
        and _happened(row.removed_at, story[Action.DESTINATION_WITHDRAWN])
    )


_TABLES = (
    Replayed(
        "destination",
        Destination.objects.select_related("scope"),
        (Action.DESTINATION_ALLOWED, Action.DESTINATION_WITHDRAWN),
        _destination,
    ),
    Replayed(
        "tripwire",
        Tripwire.objects.select_related("scope"),
        (Action.TRIPWIRE_ADDED, Action.TRIPWIRE_REMOVED),
        _tripwire,
    ),
    Replayed(
        "grant", Grant.objects.select_related("user", "scope"), (Action.GRANT_ADDED, Action.GRANT_REVOKED), _grant
    ),
    Replayed(
        "token",
        Token.objects.select_related("user", "scope").prefetch_related("old_secrets"),
        (Action.TOKEN_ADDED, Action.TOKEN_ROTATED, Action.TOKEN_REVOKED),
        _token,
    ),
    Replayed(
        "credential",
        Credential.objects.select_related("target", "scope"),
        (Action.CREDENTIAL_ATTACHED, Action.CREDENTIAL_DETACHED),
        _credential,
        id_in_details=True,
    ),
    Replayed(
        "delivery",
        Delivery.objects.select_related("scope"),
        (Action.DELIVERY_RECORDED, Action.DELIVERY_SENT),
        _delivery,
        began_late=True,
    ),
    Replayed("drill", Drill.objects.select_related("scope"), (Action.DRILL_STARTED, Action.DRILL_ENDED), _drill),
)


def _check_fences() -> Finding | None:
    """An entry lists whom it concerns and not its fences, so those of one holder and cause are compared together."""
    by_cause = defaultdict(list)
    for entry in each_of(
        Entry.objects.filter(action__in=(Action.FENCE_REQUESTED, Action.FENCE_KEPT, Action.FENCE_RELEASED))
    ):
        by_cause[str(_detail(entry, "revocation_ref"))].append(entry.pk)
    for cause in sorted({*by_cause, *Fence.objects.values_list("revocation_ref", flat=True).distinct()}):
        fences, stories = defaultdict(list), defaultdict[tuple[str, str], Story](lambda: defaultdict(list))
        for fence in each_of(Fence.objects.filter(revocation_ref=cause).select_related("scope")):
            fences[fence.subject, fence.scope.name].append(fence)
        for _, entry in sorted(Entry.objects.in_bulk(by_cause[cause]).items()):
            for subject in _detail(entry, "subjects") or ():
                stories[subject, entry.scope][entry.action].append(entry)
        for holder in [*stories, *fences]:
            with suppress(*_DAMAGE):
                if _fences(fences[holder], stories[holder]):
                    continue
            if not (requested := stories[holder][Action.FENCE_REQUESTED]):
                return Finding(f"A fence on {holder[0]} has no entry.")
            return Finding("A fence that it records was altered, deleted or added to.", requested[0].pk, holder[1])
    return None


def _fences(fences: list[Fence], story: Story) -> bool:
    requests = list(story[Action.FENCE_REQUESTED])
    for fence in fences:
        request = _take(requests, reason=fence.reason)
        reach = Reach[request.details["reach"].upper()]
        if reach < fence.reach:  # The sweep asks again when the grace is over.
            reach = Reach[_take(requests, reason=fence.reason, reach="killing").details["reach"].upper()]
        by_whom = (request.actor, SYSTEM.name) if story[Action.FENCE_KEPT] else (request.actor,)
        if reach != fence.reach or fence.requested_by not in by_whom or not _happened(fence.requested_at, [request]):
            return False
        if fence.ends_with_halt and fence.is_by_hand:
            return False
    lifts = Counter((fence.lifted_by, Reach(fence.reach).name.lower()) for fence in fences if fence.lifted_at)
    return not requests and lifts == Counter(
        (entry.actor, entry.details["reach"]) for entry in story[Action.FENCE_RELEASED]
    )


def _take(entries: list[Entry], **facts: Any) -> Entry:
    """Remove the first that says this. Raises `ValueError` if none does."""
    return entries.pop([_says(entry, **facts) for entry in entries].index(True))


def _check_read_backs() -> Finding | None:
    """Whatever is shown as disabled, or as fenced, was recorded so and has not been undone since."""
    disabled, fenced = set[str](), set[str]()
    steps = (Action.FENCE_READ_BACK, Action.FENCE_LIFTED, Action.FENCE_COMPLETED, Action.FENCE_LAPSED)
    for entry in each_of(Entry.objects.filter(action__in=steps)):
        if entry.action in (Action.FENCE_COMPLETED, Action.FENCE_LAPSED):
            shown, names = fenced, _detail(entry, "subjects") or []
        else:
            shown, names = disabled, [f"{_detail(entry, 'backend')} {_detail(entry, 'ref')}"]
        (shown.update if entry.action in (Action.FENCE_READ_BACK, Action.FENCE_COMPLETED) else shown.difference_update)(
            names
        )
    for target in each_of(Target.objects.exclude(read_back_at=None)):
        if str(target) not in disabled:
            return Finding(f"The credential {target} is shown as disabled, but was not read back.")
    for row in each_of(Worker.objects.exclude(fenced_at=None).only("pk")):
        if row.subject not in fenced:
            return Finding(f"The roster shows, for worker {row.pk}, a fence that was not completed.")
    return None


def _detail(entry: Entry, name: str) -> Any:
    return entry.details.get(name) if isinstance(entry.details, dict) else None
