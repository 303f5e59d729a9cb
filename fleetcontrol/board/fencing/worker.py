"""What a worker's page says about evidence, credentials and fences."""

from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpRequest

from fleetcontrol.audit.actions import FENCING
from fleetcontrol.audit.models import Entry
from fleetcontrol.board.fencing.credentials import toll_of
from fleetcontrol.board.pages import paged
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.fencing.coverage import (
    GATE_DOES_NOT_STOP,
    NO_FENCE_STOPS,
    caught,
    credentials_of,
    live_fences,
    needed_credentials,
    outlasting,
)
from fleetcontrol.fencing.models import Fence
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import chain
from fleetcontrol.verdicts.evidence import OBSERVER_SKEW
from fleetcontrol.workers.models import Activity, Worker
from fleetcontrol.workers.roster import is_on_roster


def fencing_of(request: HttpRequest, authority: Authority, worker: Worker, standing: Standing) -> dict[str, Any]:
    fences = list(live_fences().filter(worker=worker).annotate(stays=outlasting(), caught=caught()).order_by("pk"))
    return {
        "evidence": worker.evidence.order_by("-pk")[:10],
        "attempts": worker.attempts.order_by("-last_at")[:10],
        "activity": paged(request, _activity(authority, worker, standing), size=10, parameter="activity"),
        "credentials": toll_of(authority, credentials_of(worker), Worker.objects.filter(pk=worker.pk)).held,
        "gated": worker.join_token is not None and worker.join_token.gated,
        "gate_does_not_stop": GATE_DOES_NOT_STOP,
        "no_fence_stops": NO_FENCE_STOPS,
        "fences": fences,
        "elsewhere": [] if fences else _fences_elsewhere(authority, worker),
        "by_hand": any(fence.is_by_hand for fence in fences),
    }


def _fences_elsewhere(authority: Authority, worker: Worker) -> list[tuple[Fence, bool]]:
    """The fences of others that keep a credential of this worker disabled, and whether the reader can see each."""
    sharing = needed_credentials().filter(target__in=credentials_of(worker).values("target"))
    holders = Q(worker__in=sharing.values("worker")) | Q(token__in=sharing.values("token"))
    found = live_fences().filter(holders).select_related("scope", "worker", "token").order_by("pk")[:5]
    return [(fence, authority.may(Act.READ, fence.scope.name)) for fence in found]


def history_of(authority: Authority, worker: Worker) -> QuerySet[Entry]:
    """Its own entries, those of batches that name it, and the fences of its join token's credentials."""
    fence, token = Q(action__in=FENCING), f"token:{worker.join_token_id}"
    batches = Q(fence, subject="", scope__in=chain(worker.scope.name))
    shared = Q(fence, subject=token) | Q(batches, details__subjects__icontains=f'"{token}"')
    return Entry.objects.filter(
        Q(subject=worker.subject)
        | Q(batches, details__subjects__icontains=f'"{worker.subject}"')
        | Q(shared, authority.within(Act.READ, "scope"), at__gte=worker.enrolled_at)
    ).order_by("-pk")


def _activity(authority: Authority, worker: Worker, standing: Standing) -> QuerySet[Activity]:
    """Events that name its id or one of its credentials, from its time on the roster."""
    refs = [worker.worker_id] if worker.unknown else credentials_of(worker).values("target__ref")
    events = Activity.objects.filter(
        Q(worker_id=worker.worker_id) | Q(worker_id="", ref__in=refs),
        Q(scope=worker.scope) | Q(scope__in=standing.chain, fits__gt=1),
        authority.within(Act.READ, "scope__name"),
    )
    if not worker.unknown:
        events = events.filter(at__gte=worker.enrolled_at - OBSERVER_SKEW)
    if worker.left_at and not is_on_roster(worker):
        events = events.filter(at__lte=worker.left_at + OBSERVER_SKEW)
    return events.order_by("-at", "-pk")
