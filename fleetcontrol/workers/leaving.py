"""How a worker leaves the roster by itself: it signs off, or is forgotten after a long silence."""

from collections.abc import Callable, Iterator
from datetime import datetime

from django.db.models import Min, Q, QuerySet
from django.db.models.functions import Coalesce

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.models import Ahead
from fleetcontrol.epochs.standing import Standing, standings_of, standings_under
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.workers.agents import acknowledge_for, agents_of
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

# The moment since which the server has been up for so many seconds, or None if it has not been up for so long.
Ago = Callable[[int], datetime | None]

_PER_WRITE = 25
_PER_CALL = 250
_HEARD = Coalesce("last_seen", "enrolled_at")


def sign_off(*, actor: Worker) -> None:
    """The process is ending with nothing in flight. A repeat changes nothing."""
    with write(bulk=True):
        actor.refresh_from_db()
        if not actor.may_call:
            return
        now, epoch = clock.now(), last_epoch()
        mark_if_late(actor, Roster.of(actor, now=now))
        actor.signed_off_at, actor.signed_off_epoch, actor.last_seen = now, epoch, now
        leave_if_it_may(actor, now)
        actor.save()
        actor.actor.audit(Action.WORKER_SIGNED_OFF, actor.scope.name, actor.subject, worker_id=actor.worker_id)
        if actor.is_gateway:
            acknowledge_for(agents_of(actor))


def leave_if_it_may(row: Worker, now: datetime) -> None:
    """For a row whose process is over. Some leave only by being retired."""
    if not (row.declared or row.has_own_credentials or Ahead.objects.filter(worker=row.pk).exists()):
        row.left_at, row.left_epoch = now, last_epoch()


def mark_if_late(row: Worker, roster: Roster) -> None:
    """Before it is accounted for, so that a deadline which it has missed is reported even if no sweep saw that."""
    halt = roster.standing_for(row).halt
    if halt and Worker.objects.filter(roster.missed("ack_required_by"), pk=row.pk).exists():
        row.late_halt = halt.epoch


def forget_silent(*, actor: Actor, ago: Ago) -> None:
    """A few hundred at most; the next call goes on."""
    silent = list(_silent(standings_under(ROOT), ago).values_list("pk", "scope__name")[:_PER_CALL])
    for start in range(0, len(silent), _PER_WRITE):
        batch = dict(silent[start : start + _PER_WRITE])
        with write(bulk=True):
            # Asked again, since a halt may have begun or the worker have called.
            rows = list(_silent(standings_of(batch.values()), ago).filter(pk__in=batch))
            Worker.objects.filter(pk__in=[r.pk for r in rows]).update(left_at=clock.now(), left_epoch=last_epoch())
            for row in rows:
                actor.audit(
                    Action.WORKER_FORGOTTEN, batch[row.pk], row.subject, worker_id=row.worker_id, seen=row.last_seen
                )


def longest_silences() -> Iterator[tuple[int, datetime]]:
    """Each length of silence that gets some worker forgotten, with the earliest that one of those was last heard."""
    for seconds, part in _by_silence(standings_under(ROOT)).items():
        rows = _forgettable().filter(part.everyone())
        if heard := rows.aggregate(first=Min(_HEARD))["first"]:
            yield seconds, heard


def _silent(standings: dict[int, Standing], ago: Ago) -> QuerySet[Worker]:
    running = _by_silence(standings)
    long_enough = [Q(part.everyone(), heard__lte=then) for seconds, part in running.items() if (then := ago(seconds))]
    rows = _forgettable().alias(heard=_HEARD).filter(Q(Q(pk__in=[]), *long_enough, _connector=Q.OR))
    return rows.exclude(lease_ends_at__gt=clock.now())


def _by_silence(standings: dict[int, Standing]) -> dict[int, Roster]:
    """The workers that are not halted, by the seconds of silence after which they are forgotten."""
    return Roster(standings, clock.now()).parts(lambda each: None if each.halt else each.policy.forgotten_after_seconds)


def _forgettable() -> QuerySet[Worker]:
    """Never a gateway: work that it left at a provider outlives it, and it may not have lived to report that."""
    rows = Worker.objects.filter(left_epoch=None, declared=False, has_own_credentials=False, is_gateway=False)
    return rows.filter(continues=False).exclude(pk__in=Ahead.objects.values("worker"))
