"""How a worker leaves the roster by itself: it signs off, or is forgotten after a long silence."""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime

from django.db.models import Min, Q, QuerySet
from django.db.models.functions import Coalesce

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import append_all
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.models import Ahead
from fleetcontrol.epochs.standing import Standing, standings_of, standings_under
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.workers.agents import acknowledge_for, agents_of
from fleetcontrol.workers.models import MAY_CALL, Worker
from fleetcontrol.workers.roster import Roster

# The moment since which the server has been up for so many seconds, or None if it has not been up for so long.
Ago = Callable[[int], datetime | None]

_PER_WRITE = 25
_PER_CALL = 250
_HEARD = Coalesce("last_seen", "enrolled_at")


def sign_off_all(pks: Sequence[int]) -> list[None]:
    """These rows' processes are ending with nothing in flight. A repeat changes nothing."""
    with write(bulk=True):
        now, epoch = clock.now(), last_epoch()
        rows = list(Worker.objects.filter(MAY_CALL, pk__in=bulk.among(pks)).select_related("scope").order_by("pk"))
        mark_if_late(rows, Roster.of(*rows, now=now))
        leave_if_they_may(rows, now)
        changed = ("late_halt", "left_at", "left_epoch")
        bulk.update(Worker, rows, changed, signed_off_at=now, signed_off_epoch=epoch, last_seen=now)
        append_all(
            [r.actor.entry(Action.WORKER_SIGNED_OFF, r.scope.name, r.subject, worker_id=r.worker_id) for r in rows]
        )
        for gateway in (row for row in rows if row.is_gateway):
            acknowledge_for(agents_of(gateway))
    return [None] * len(pks)


def sign_off(*, actor: Worker) -> None:
    sign_off_all([actor.pk])


def leave_if_they_may(rows: Collection[Worker], now: datetime) -> None:
    """For rows whose processes are over. Some leave only by being retired."""
    ahead, epoch = set(Ahead.objects.values_list("worker", flat=True)), last_epoch()
    for row in rows:
        if not (row.declared or row.has_own_credentials or row.pk in ahead):
            row.left_at, row.left_epoch = now, epoch


def mark_if_late(rows: Collection[Worker], roster: Roster) -> None:
    """Before they are accounted for, so that a deadline that was missed is reported even if no sweep saw that."""
    late = roster.late_among(rows)
    for row in rows:
        if row.pk in late and (halt := roster.standing_for(row).halt):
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
