"""Recording fences and their ends, inside a `write()` that has checked the authority and then calls `align`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.fencing.coverage import caught, live_fences
from fleetcontrol.fencing.models import Fence, Reach
from fleetcontrol.scopes.actors import SYSTEM, Actor


def request_fences(actor: Actor, fences: Sequence[Fence], *, ends_with_halt: bool = False) -> None:
    for fence in fences:
        fence.requested_by, fence.ends_with_halt = actor.name, ends_with_halt
    Fence.objects.bulk_create(fences)
    audit_fences(actor, "fence.requested", Fence.objects.filter(pk__in=[fence.pk for fence in fences]))


def release_fences(actor: Actor, fences: QuerySet[Fence], reason: str) -> None:
    """And those that follow them. A credential is lifted afterwards, once no other fence needs it."""
    ending = with_followers(fences)
    ending.update(lifted_at=clock.now(), lifted_by=actor.name)
    audit_fences(actor, "fence.released", ending, reason=reason)
    kept = live_fences().filter(origin__in=ending)
    audit_fences(actor, "fence.kept", kept, reason="It was contradicted.")
    kept.update(origin=None, requested_by=SYSTEM.name)


def with_followers(fences: QuerySet[Fence]) -> QuerySet[Fence]:
    """Those of them that stand now, and those that would be lifted with them: on descendants not contradicted."""
    found: list[int] = []
    while ids := list(fences.filter(lifted_at=None).values_list("pk", flat=True)):
        found += ids
        fences = live_fences().filter(~caught(), origin__in=ids)
    return Fence.objects.filter(pk__in=found)


def audit_fences(actor: Actor, action: str, fences: QuerySet[Fence], **details: Any) -> None:
    """One entry for all that share a scope and a cause, so that a stop of thousands is not thousands of entries."""
    groups = defaultdict(list)
    for fence in fences.order_by("pk").select_related("scope"):
        groups[fence.scope.name, fence.revocation_ref, fence.reason, fence.reach].append(fence.subject)
    for (scope, revocation_ref, reason, reach), subjects in groups.items():
        facts = {"revocation_ref": revocation_ref, "reason": reason, "reach": Reach(reach).name.lower()}
        audit_many(actor, action, scope, subjects, **facts | details)


def audit_many(actor: Actor, action: str, scope: str, subjects: Iterable[str], **details: Any) -> None:
    listed = list(subjects)
    actor.audit(action, scope, listed[0] if len(listed) == 1 else "", subjects=listed, **details)
