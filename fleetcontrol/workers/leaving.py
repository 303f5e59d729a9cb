"""Signing off, being vouched for, and being retired."""

from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.models import Ahead
from fleetcontrol.epochs.standing import Halt, standing_of, standings_of
from fleetcontrol.refusals import Conflict
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.text import checked_reason
from fleetcontrol.workers.lookup import find_worker, is_on_roster
from fleetcontrol.workers.models import Attestation, Worker
from fleetcontrol.workers.roster import Roster


def sign_off(*, actor: Worker) -> None:
    """The process is ending with nothing in flight. A repeat changes nothing."""
    with write(bulk=True):
        actor.refresh_from_db()
        if not actor.may_call:
            return
        now, epoch = timezone.now(), last_epoch()
        roster = Roster(standings_of([actor.scope.name]), now)
        standing = roster.standings[actor.scope_id]
        if standing.halt and Worker.objects.filter(roster.missed("ack_required_by"), pk=actor.pk).exists():
            actor.late_halt = standing.halt.epoch
        actor.signed_off_at, actor.signed_off_epoch, actor.last_seen = now, epoch, now
        if not (actor.declared or actor.has_own_credentials or Ahead.objects.filter(worker=actor.pk).exists()):
            actor.left_at, actor.left_epoch = now, epoch
        actor.save()
        actor.actor.audit("worker.signed_off", actor.scope.name, actor.subject, worker_id=actor.worker_id)


def attest(*, actor: Actor, worker: int, reason: str, seen_halt: int | None = None) -> Worker:
    """Vouch that it has stopped, for this halt. With `seen_halt`, only if that is still the halt."""
    with write():
        row = find_worker(Authority(actor), worker, Act.DECIDE)
        reason = checked_reason(reason)
        standing = standing_of(row.scope)
        if standing.halt is None:
            raise Conflict(f"'{row.scope.name}' is running, so there is nothing to vouch for.")
        if seen_halt not in (None, standing.halt.epoch):
            raise Conflict(f"'{row.scope.name}' was resumed and halted again since you looked. Check the worker again.")
        if not is_on_roster(row, standing):
            raise Conflict(f"Worker {row.worker_id!r} left the roster before this halt.")
        _vouch(actor, row, standing.halt, reason, retired=False)
        actor.audit(
            "worker.attested",
            row.scope.name,
            row.subject,
            worker_id=row.worker_id,
            reason=reason,
            halt_epoch=standing.halt.epoch,
        )
        return row


def retire(*, actor: Actor, worker: int, reason: str) -> Worker:
    """Take it off the roster for good. During a halt this vouches for it, and it leaves when the halt ends."""
    with write():
        row = find_worker(Authority(actor), worker, Act.RETIRE)
        standing = standing_of(row.scope)
        _retire(actor, row, standing.halt if is_on_roster(row, standing) else None, checked_reason(reason))
        return row


def withdraw(*, actor: Actor, worker: int) -> None:
    """Retire it outside a halt, where that vouches for nothing. So an admin may too, for a row that was declared."""
    with write():
        authority = Authority(actor)
        row = find_worker(authority, worker)
        if not (row.declared and authority.may(Act.ADMINISTER, row.scope.name)):
            authority.require(Act.DECIDE, row.scope.name)
        if standing_of(row.scope).halt or Ahead.objects.filter(worker=row.pk).exists():
            raise Conflict("This worker is halted or ahead of the counter, so an owner must retire it with a reason.")
        _retire(actor, row, None, "")


def _retire(actor: Actor, row: Worker, halt: Halt | None, reason: str) -> None:
    if row.retired_at and not (halt and row.contradicted_halt == halt.epoch):
        return
    row.retired_at = timezone.now()
    if row.left_at is None:
        row.left_at, row.left_epoch = row.retired_at, last_epoch()
    row.save()
    if halt:
        _vouch(actor, row, halt, reason, retired=True)
    Ahead.objects.filter(worker=row.pk).delete()
    actor.audit(
        "worker.retired",
        row.scope.name,
        row.subject,
        worker_id=row.worker_id,
        reason=reason,
        halt_epoch=halt and halt.epoch,
    )


def _vouch(actor: Actor, row: Worker, halt: Halt, reason: str, *, retired: bool) -> None:
    Attestation.objects.create(
        row=row, halt_epoch=halt.epoch, at=timezone.now(), by=actor.name, reason=reason, retired=retired
    )
    row.attested_halt, row.contradicted_halt = halt.epoch, 0
    row.save(update_fields=["attested_halt", "contradicted_halt"])
