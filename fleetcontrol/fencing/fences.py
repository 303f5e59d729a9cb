"""An owner's decisions to fence and to lift."""

from collections.abc import Collection

from django.db.models import QuerySet

from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.fencing.coverage import credentials_of, live_fences, needed_credentials
from fleetcontrol.fencing.models import Fence, Reach
from fleetcontrol.fencing.sync import release_fences, request_fences, sync_fences
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Token
from fleetcontrol.validation.refusals import Conflict, NotFound
from fleetcontrol.validation.text import checked_reason
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster, find_worker


def visible_fences(authority: Authority) -> QuerySet[Fence]:
    return live_fences().filter(authority.within(Act.READ, "scope__name")).select_related("scope", "worker")


def find_fence(authority: Authority, pk: int) -> Fence:
    """A standing fence that the caller may lift."""
    fence = live_fences().filter(pk=pk).first()
    authority.require_on_row(Act.DECIDE, fence.scope.name if fence else None, f"fence {pk}")
    assert fence
    return fence


def fence_workers(*, actor: Actor, workers: Collection[int], reason: str) -> None:
    """Close the gate to them and their descendants, and disable all their credentials, until an owner lifts that."""
    with write():
        authority = Authority(actor)
        authority.require_somewhere(Act.DECIDE)
        rows = Worker.objects.select_related("scope").in_bulk(workers)
        if missing := set(workers) - set(rows):
            raise NotFound(f"No worker {min(missing)}.")
        for name, pk in {row.scope.name: row.pk for row in rows.values()}.items():
            authority.require_on_row(Act.DECIDE, name, f"worker {pk}")
        reason = checked_reason(reason)
        roster = Roster.of(*rows.values())
        by_hand = live_fences().filter(worker__in=rows, reach=Reach.KILLING, ends_with_halt=False, origin=None)
        already = set(by_hand.values_list("worker", flat=True))
        fences = [
            draft_fence(row, roster.standing_for(row), Reach.KILLING, reason)
            for row in rows.values()
            if row.pk not in already
        ]
        request_fences(actor, fences)
        sync_fences(actor)


def lift_worker(*, actor: Actor, worker: int, reason: str) -> Worker:
    """Lift every fence on a worker. The sweep places no new one until a new stop or new evidence."""
    with write():
        row = find_worker(Authority(actor), worker, Act.DECIDE)
        reason = checked_reason(reason)
        fences = live_fences().filter(worker=row)
        if not fences.exists() and (
            held := needed_credentials().filter(target__credentials__in=credentials_of(row)).first()
        ):
            raise Conflict(
                f"It has no fence of its own. It shares {held.target}, which another fence needs: lift that."
            )
        release_fences(actor, fences, reason)
        sync_fences(actor)
        row.refresh_from_db()
        return row


def lift_fence(*, actor: Actor, fence_id: int, reason: str) -> None:
    """Lift one fence, such as a stop's on a join token, which has no worker to lift it by."""
    with write():
        find_fence(Authority(actor), fence_id)
        release_fences(actor, live_fences().filter(pk=fence_id), checked_reason(reason))
        sync_fences(actor)


def draft_fence(holder: Worker | Token, standing: Standing, reach: Reach, reason: str) -> Fence:
    record = standing.ruling if standing.halt else None
    return Fence(
        worker=holder if isinstance(holder, Worker) else None,
        token_id=holder.join_token_id if isinstance(holder, Worker) else holder.pk,
        scope_id=holder.scope_id or standing.scope.pk,
        reach=reach,
        halt_epoch=standing.halt.epoch if standing.halt else None,
        revocation_ref=record.revocation_ref if record else "by-hand",
        reason=reason,
    )
