"""Which credentials workers hold and which fences need them, as filters."""

from typing import Any

from django.db.models import BooleanField, Exists, ExpressionWrapper, OuterRef, Q, QuerySet

from fleetcontrol.fencing.backends import BackendError, get_backend
from fleetcontrol.fencing.models import Credential, Fence, Reach, Target
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Token
from fleetcontrol.workers.ancestry import with_ancestors
from fleetcontrol.workers.models import Evidence, Worker

NO_FENCE_STOPS = "Work that is already in flight, and whatever needs none of the credentials that were attached."
GATE_DOES_NOT_STOP = "Calls that go around the proxy, and a response that is already streaming."


def live_credentials() -> QuerySet[Credential]:
    return Credential.objects.filter(removed_at=None)


def live_fences() -> QuerySet[Fence]:
    return Fence.objects.filter(lifted_at=None)


def credentials_of(worker: Worker) -> QuerySet[Credential]:
    shared = Q(token=worker.join_token_id) if worker.join_token_id else Q()
    return live_credentials().filter(Q(worker=worker) | shared).select_related("target").order_by("pk")


def holding(**credential: Any) -> Q:
    """Workers that hold such a credential, of their own or through their join token."""
    credentials = live_credentials().filter(**credential)
    own, shared = credentials.filter(worker=OuterRef("pk")), credentials.filter(token=OuterRef("join_token"))
    return Q(Exists(own)) | Q(Exists(shared))


def gated() -> Q:
    """Workers for which the gate counts as a credential."""
    return Q(Exists(Token.objects.filter(pk=OuterRef("join_token"), gated=True)))


def fenceable(reach: Reach = Reach.KILLING) -> Q:
    """Workers from which a fence of this reach would take something."""
    return gated() | holding(target__reach__lte=reach)


def unfenceable() -> Q:
    """Workers that only their own obedience stops. An agent is not one, since gateways refuse its key."""
    return ~fenceable() & Q(is_agent=False)


def above_fenceable(reach: Reach) -> Q:
    """Workers with a descendant from which a fence of this reach would take something, since it follows them down."""
    children = Worker.objects.filter(fenceable(reach), left_epoch=None).exclude(parent=None)
    return Q(pk__in=[each.pk for each in with_ancestors(set(children.values_list("parent", flat=True)))])


def fences_needing(
    reach: Any, worker: Any, token: Any, among: QuerySet[Fence] | None = None
) -> tuple[QuerySet[Fence], QuerySet[Fence]]:
    """The fences that need a credential of a worker, and of a token. Kept apart so that each uses its index."""
    far_enough = (live_fences() if among is None else among).filter(reach__gte=reach)
    return far_enough.filter(worker=worker), far_enough.filter(token=token)


def needed_credentials(among: QuerySet[Fence] | None = None) -> QuerySet[Credential]:
    own, shared = fences_needing(OuterRef("target__reach"), OuterRef("worker"), OuterRef("token"), among)
    return live_credentials().filter(Exists(own) | Exists(shared))


def caught() -> Exists:
    """Whether a fence's worker was contradicted in the fence's halt."""
    return Exists(Evidence.objects.filter(row=OuterRef("worker"), halt_epoch=OuterRef("halt_epoch")))


def outlasting() -> "ExpressionWrapper[Any]":
    """Whether a fence stays when its halt ends: it was placed by hand, or its worker was contradicted."""
    return ExpressionWrapper(Q(ends_with_halt=False) | Q(caught()), BooleanField())


def held_by(workers: QuerySet[Worker]) -> Q:
    """A filter for the credentials that these workers hold."""
    return Q(worker__in=workers.values("pk")) | Q(token__in=workers.values("join_token"))


def not_stopped_by_fences(workers: QuerySet[Worker]) -> list[str]:
    """What goes on despite these workers' fences, to be said wherever one is shown as `fenced`."""
    lines = [NO_FENCE_STOPS, *([GATE_DOES_NOT_STOP] if workers.filter(gated()).exists() else [])]
    backends = live_credentials().filter(held_by(workers)).order_by("target__backend").values_list("target__backend")
    return list(dict.fromkeys([*lines, *(does_not_stop(name) for (name,) in backends.distinct())]))


def does_not_stop(backend: str) -> str:
    try:
        return get_backend(backend).does_not_stop
    except BackendError as error:
        return f"Anything, while its back end cannot be used. {error}"


def failing(credentials: QuerySet[Credential]) -> QuerySet[Target]:
    """Fences that failed, are partial or came undone, and lifts that failed."""
    return Target.objects.filter(pk__in=credentials.values("target")).exclude(error="").order_by("pk")


def failing_for(authority: Authority) -> QuerySet[Target]:
    """The targets whose fence or lift is failing. One that was detached meanwhile is still disabled, so it counts."""
    readable = authority.within(Act.READ, "scope__name")
    current = Credential.objects.filter(Q(removed_at=None) | Q(target__wanted=False))
    return failing(current.filter(readable | held_by(Worker.objects.filter(readable, gate_closed_at__isnull=False))))
