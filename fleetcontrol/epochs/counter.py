"""The epoch counter, and workers that are ahead of it."""

from django.db.models import Max, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import MAX_EPOCH, Ahead, Counter, Record
from fleetcontrol.epochs.publishing import at_least_a_pause, draft, put_in_force, sign
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Invalid

# Leaves room for every record still to come, whatever number a worker claims to know.
MAX_MOVE = MAX_EPOCH // 2


def last_epoch() -> int:
    return Counter.objects.get().value


def workers_ahead(authority: Authority) -> QuerySet[Ahead]:
    return Ahead.objects.filter(authority.within(Act.READ, "scope__name")).select_related("scope").order_by("-epoch")


def note_ahead(
    *, actor: Actor, worker: int, worker_id: str, scope: Scope, epoch: int, reaches_below: bool = False
) -> None:
    """Keep the highest epoch beyond the counter that this worker has polled with."""
    if epoch <= last_epoch() or Ahead.objects.filter(worker=worker, epoch__gte=epoch).exists():
        return
    with write(bulk=True):
        _, new = Ahead.objects.update_or_create(
            worker=worker,
            defaults={
                "worker_id": worker_id,
                "scope": scope,
                "reaches_below": reaches_below,
                "epoch": epoch,
                "noticed_at": clock.now(),
            },
        )
        if new:
            actor.audit(Action.WORKER_AHEAD, scope.name, f"worker:{worker}", worker_id=worker_id, epoch=epoch)


def move_counter(*, actor: Actor, reason: str, past: int | None = None) -> Record:
    """Move it past `past`, or past every worker that is ahead, and halt everything: what was lost is not known."""
    with write():
        authority = Authority(actor)
        standing = standing_of(authority.find(ROOT, Act.ADMINISTER))
        if past is None and (past := Ahead.objects.aggregate(highest=Max("epoch"))["highest"]) is None:
            raise Invalid("No worker is ahead. Give the epoch to move past.", field="past")
        if past > MAX_MOVE:
            raise Invalid(f"No real epoch is as high as {past}. Retire the worker that claims it.", field="past")
        # A pause would loosen a stop on the root, which an admin may not do.
        record = draft(state=at_least_a_pause(standing), reason=reason)
        before = last_epoch()
        Counter.objects.update(value=max(before, past))
        Ahead.objects.filter(epoch__lte=max(before, past)).delete()
        actor.audit(Action.COUNTER_MOVED, ROOT, before=before, past=past)
        sign(record, authority, Act.ADMINISTER, ROOT)
        return put_in_force(record, actor=actor, standing=standing)
