"""Signing off."""

from fleetcontrol.audit import clock
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.models import Ahead
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster


def sign_off(*, actor: Worker) -> None:
    """The process is ending with nothing in flight. A repeat changes nothing."""
    with write(bulk=True):
        actor.refresh_from_db()
        if not actor.may_call:
            return
        now, epoch = clock.now(), last_epoch()
        mark_if_late(actor, Roster(standings_of([actor.scope.name]), now))
        actor.signed_off_at, actor.signed_off_epoch, actor.last_seen = now, epoch, now
        if not (actor.declared or actor.has_own_credentials or Ahead.objects.filter(worker=actor.pk).exists()):
            actor.left_at, actor.left_epoch = now, epoch
        actor.save()
        actor.actor.audit("worker.signed_off", actor.scope.name, actor.subject, worker_id=actor.worker_id)


def mark_if_late(row: Worker, roster: Roster) -> None:
    """Before it is accounted for, so that a deadline which it has missed is reported even if no sweep saw that."""
    halt = roster.standings[row.scope_id].halt
    if halt and Worker.objects.filter(roster.missed("ack_required_by"), pk=row.pk).exists():
        row.late_halt = halt.epoch
