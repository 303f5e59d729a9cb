"""Recording fences, and what follows from them: credentials to disable, gates to close, and who is cut off."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from django.db.models import Case, Exists, F, OuterRef, Q, QuerySet, Subquery, Value, When
from django.db.models.functions import Coalesce

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.epochs.standing import standings_under
from fleetcontrol.fencing.coverage import (
    caught,
    fenceable,
    fences_needing,
    gated,
    holding,
    live_credentials,
    live_fences,
    needed_credentials,
    outlasting,
)
from fleetcontrol.fencing.models import Fence, Reach, Target
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.workers.feed import TRUSTED_SECONDS
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster


def request_fences(actor: Actor, fences: Sequence[Fence], *, ends_with_halt: bool = False) -> None:
    for fence in fences:
        fence.requested_by, fence.ends_with_halt = actor.name, ends_with_halt
    Fence.objects.bulk_create(fences)
    audit_fences(actor, Action.FENCE_REQUESTED, Fence.objects.filter(pk__in=[fence.pk for fence in fences]))


def release_fences(actor: Actor, fences: QuerySet[Fence], reason: str) -> None:
    """End these fences and those that follow them. A credential is lifted afterwards, once no fence needs it."""
    ending = with_followers(fences)
    ending.update(lifted_at=clock.now(), lifted_by=actor.name)
    audit_fences(actor, Action.FENCE_RELEASED, ending, reason=reason)
    kept = live_fences().filter(origin__in=ending)
    audit_fences(actor, Action.FENCE_KEPT, kept, reason="It was contradicted.")
    kept.update(origin=None, requested_by=SYSTEM.name)


def with_followers(fences: QuerySet[Fence]) -> QuerySet[Fence]:
    """These fences, if they stand, and those that would be lifted with them: on descendants not contradicted."""
    found: list[int] = []
    while ids := list(fences.filter(lifted_at=None).values_list("pk", flat=True)):
        found += ids
        fences = live_fences().filter(~caught(), origin__in=ids)
    return Fence.objects.filter(pk__in=found)


def audit_fences(actor: Actor, action: Action, fences: QuerySet[Fence], **details: Any) -> None:
    """Audit fences, in one entry for each scope and cause, so that a stop of thousands takes only a few."""
    groups = defaultdict(list)
    for fence in fences.order_by("pk").select_related("scope"):
        groups[fence.scope.name, fence.revocation_ref, fence.reason, fence.reach].append(fence.subject)
    for (scope, revocation_ref, reason, reach), subjects in groups.items():
        facts = {"revocation_ref": revocation_ref, "reason": reason, "reach": Reach(reach).name.lower()}
        audit_many(actor, action, scope, subjects, **facts | details)


def audit_many(actor: Actor, action: Action, scope: str, subjects: Iterable[str], **details: Any) -> None:
    listed = list(subjects)
    actor.audit(action, scope, listed[0] if len(listed) == 1 else "", subjects=listed, **details)


def sync_fences(actor: Actor) -> None:
    """Bring targets and gates in line with the fences. Call it in the `write()` that changes any of them."""
    while followers := [_follower(fence, row, why) for pairs, why in _uncovered() for fence, row in pairs]:
        request_fences(actor, followers)
    for rows, values, action in _corrections():
        if action:
            _audit_workers(actor, action, rows)
        rows.update(**values)


def is_out_of_sync() -> bool:
    """Whether `sync_fences` has work, as when a worker has enrolled under a fenced parent or token."""
    return any(rows.exists() for rows, _ in _uncovered()) or any(rows.exists() for rows, _, _ in _corrections())


def _corrections() -> Iterator[tuple[QuerySet[Any], dict[str, Any], Action | None]]:
    """Rows to change, their new values and the entry's action. Each is worked out after the one before is done."""
    now, needed = clock.now(), needed_credentials().values("target")
    restart = {"due_at": now, "failures": 0, "partial_reads": 0, "error": "", "applied_at": None, "read_back_at": None}
    restart |= {"disabled_since": None, "used_at": None}
    yield Target.objects.filter(wanted=True).exclude(pk__in=needed), {"wanted": False, **restart}, None
    under_fence = Q(Exists(live_fences().filter(worker=OuterRef("pk")))) | holding(target__wanted=True)
    read_back = under_fence & fenceable() & ~holding(target__read_back_at=None)
    read_back &= ~holding(target__used_at__isnull=False)
    if live_fences().exists():
        wanted = {"wanted": True, "revocation_ref": _first_revocation_ref(), **restart}
        yield Target.objects.filter(wanted=False, pk__in=needed), wanted, None
        present = Worker.objects.filter(Q(left_epoch=None) | Q(pk__in=live_fences().values("worker")))
        yield present.filter(under_fence, gate_closed_at=None), {"gate_closed_at": now}, Action.FENCE_GATE_CLOSED
    closed = Worker.objects.filter(gate_closed_at__isnull=False)
    if closed.exists():
        yield closed.filter(~read_back, fenced_at__isnull=False), {"fenced_at": None}, Action.FENCE_LAPSED
        yield closed.filter(~under_fence), {"gate_closed_at": None, "fenced_since": None}, Action.FENCE_GATE_OPENED
        # With one of its credentials open again, whatever it does is through no fence.
        yield closed.filter(holding(target__wanted=False), fenced_since__isnull=False), {"fenced_since": None}, None
        is_new = Q(fenced_since=None) | holding(created_at__gt=OuterRef("fenced_since"))
        complete = {
            "fenced_at": now,
            "fenced_since": Case(When(is_new, then=Value(now)), default=F("fenced_since")),
            "fence_kills": Case(When(holding(target__reach=Reach.KILLING), then=True), default=False),
        }
        yield (
            closed.filter(read_back, ~gated() | _every_process_refuses(), fenced_at=None),
            complete,
            Action.FENCE_COMPLETED,
        )


def is_anything_fenced() -> bool:
    """Whether any fence, disabled credential or closed gate exists. It is far quicker than `is_out_of_sync`."""
    closed = Worker.objects.filter(gate_closed_at__isnull=False)
    return live_fences().exists() or Target.objects.filter(wanted=True).exists() or closed.exists()


def _every_process_refuses() -> Q:
    """The gate's read-back: no server process trusts a view of the database that is older than this."""
    long_ago = clock.now() - timedelta(seconds=TRUSTED_SECONDS)
    everyone = Roster(standings_under(ROOT, rehearsals=True), clock.now())
    return Q(gate_closed_at__lte=long_ago) | everyone.where(lambda each: each.halt and each.halt.started_at <= long_ago)


def _first_revocation_ref() -> Subquery:
    fences = fences_needing(OuterRef("target__reach"), OuterRef("worker"), OuterRef("token"))
    first = Coalesce(*(Subquery(each.order_by("pk").values("revocation_ref")[:1]) for each in fences))
    credentials = live_credentials().filter(target=OuterRef("pk")).annotate(first=first).filter(first__isnull=False)
    return Subquery(credentials.values("first")[:1])


def _uncovered() -> Iterator[tuple[QuerySet[Fence, Any], str]]:
    yield _unfollowed(), "Its parent is fenced."
    yield _returned(), "It enrolled with a join token that a fenced worker holds."


def _returned() -> QuerySet[Fence, Any]:
    """Each fence that no resume lifts, with each row that its worker's join token has enrolled since.

    Whoever holds the token chooses the name, so nothing tells a new replica from the fenced worker coming back.
    """
    covered = Fence.objects.filter(origin=OuterRef("pk"), worker=OuterRef("child"))
    pairs = Fence.objects.filter(
        outlasting(),
        # As a list, or SQLite would start from every fence that ever had no origin.
        pk__in=live_fences().values("pk"),
        origin=None,
        token__workers__pk__gt=F("worker"),
        token__workers__enrolled_at__gt=F("requested_at"),
        token__workers__left_epoch=None,
        token__workers__parent=None,
    )
    return pairs.annotate(child=F("token__workers")).filter(~Exists(covered)).values_list("pk", "child")


def _unfollowed() -> QuerySet[Fence, Any]:
    """Each fence, with each child of its worker that it does not cover yet."""
    covered = Fence.objects.filter(origin=OuterRef("pk"), worker=OuterRef("child"))
    pairs = live_fences().annotate(child=F("worker__children"), left=F("worker__children__left_epoch"))
    # A child that has left is still the way to its own children.
    matters = Q(left=None) | Exists(Worker.objects.filter(parent=OuterRef("child")))
    return pairs.filter(matters, ~Exists(covered), child__isnull=False).values_list("pk", "child")


def _follower(fence_id: int, child_id: int, reason: str) -> Fence:
    fence, child = Fence.objects.get(pk=fence_id), Worker.objects.get(pk=child_id)
    return Fence(
        worker=child,
        token_id=child.join_token_id,
        scope_id=child.scope_id,
        reach=fence.reach,
        origin=fence,
        halt_epoch=fence.halt_epoch,
        revocation_ref=fence.revocation_ref,
        reason=reason,
    )


def _audit_workers(actor: Actor, action: Action, rows: QuerySet[Worker]) -> None:
    own = Fence.objects.filter(worker=OuterRef("pk")).order_by("-pk").values("revocation_ref")[:1]
    shared = live_credentials().filter(token=OuterRef("join_token")).values("target__revocation_ref")[:1]
    groups = defaultdict(list)
    for pk, scope, ref in rows.values_list("pk", "scope__name", Coalesce(Subquery(own), Subquery(shared))).order_by(
        "pk"
    ):
        groups[scope, ref].append(f"worker:{pk}")
    for (scope, ref), subjects in groups.items():
        audit_many(actor, action, scope, subjects, revocation_ref=ref)
