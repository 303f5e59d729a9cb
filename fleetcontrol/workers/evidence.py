"""Whether an action counts against a worker, and what follows if it does."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.utils import timezone

from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.workers.models import Ack, Attestation, Evidence, Worker
from fleetcontrol.workers.roster import Roster

OBSERVER_SKEW = timedelta(seconds=2)


@dataclass(frozen=True)
class Sighting:
    """An action, or an attempt at the gate, that counts against a row."""

    row: int
    halt_epoch: int
    kind: Evidence.Kind
    at: datetime
    action: str

    @property
    def surely_after(self) -> datetime:
        return self.at - OBSERVER_SKEW if self.kind == Evidence.Kind.OBSERVED else self.at


def should_have_stopped(rows: QuerySet[Worker], then: Roster) -> QuerySet[Worker]:
    """Those that were said to have stopped by `then.now`, or had had both their deadline and a lease to.

    It reads their acknowledgements as of that time, so a late event is judged by when it happened.
    """
    said = Ack.objects.filter(row=OuterRef("pk"), received_at__lt=then.now).order_by("-enforced_epoch", "-seq", "-pk")
    met = said.filter(believes_stopped=True, enforced_epoch__lt=OuterRef("covered"))
    vouched = Attestation.objects.filter(row=OuterRef("pk"), at__lt=then.now, halt_epoch=OuterRef("halt"))
    return rows.annotate(
        halt=then.halt_epoch,
        covered=Subquery(said.values("enforced_epoch")[:1]),
        stopped=Subquery(said.values("believes_stopped")[:1]),
        met=Coalesce(Subquery(met.values("enforced_epoch")[:1]), 0),
    ).filter(
        then.halted(),
        Q(stopped=True, covered__gte=then.halt_epoch)
        | Q(signed_off_at__lt=then.now, signed_off_epoch__gte=then.halt_epoch)
        | Q(Exists(vouched))
        | Q(then.missed("ack_required_by", met="met"), then.had_a_lease()),
    )


def contradict(*, actor: Actor, sighting: Sighting) -> None:
    """Inside a `write()`. Repeating it changes nothing."""
    row = Worker.objects.select_related("scope").get(pk=sighting.row)
    earlier = list(row.evidence.filter(halt_epoch=sighting.halt_epoch).values_list("recorded_at", flat=True))
    was_open = _is_open(row, sighting.halt_epoch)
    halt = standing_of(row.scope).halt
    if halt and halt.epoch == sighting.halt_epoch and not _is_vouched_for_since(row, sighting, earlier):
        at = sighting.surely_after
        # An attempt that is refused shows that a fence works, so it does not outdate one.
        if sighting.kind == Evidence.Kind.GATE and row.fenced_at:
            at = min(at, row.fenced_at)
        if row.contradicted_halt == halt.epoch and row.contradicted_at:
            at = max(at, row.contradicted_at)
        row.contradicted_halt, row.contradicted_at = halt.epoch, at
        row.save(update_fields=["contradicted_halt", "contradicted_at"])
    if not earlier or (_is_open(row, sighting.halt_epoch) and not was_open):
        facts = {"halt_epoch": sighting.halt_epoch, "kind": sighting.kind, "at": sighting.at, "action": sighting.action}
        Evidence.objects.create(row=row, recorded_at=timezone.now(), by=actor.name, **facts)
        actor.audit("worker.contradicted", row.scope.name, row.subject, worker_id=row.worker_id, **facts)


def _is_open(row: Worker, halt_epoch: int) -> bool:
    fenced_since = row.fenced_at and row.contradicted_at and row.fenced_at >= row.contradicted_at
    return row.contradicted_halt == halt_epoch and not fenced_since


def _is_vouched_for_since(row: Worker, sighting: Sighting, earlier: list[datetime]) -> bool:
    """Only an action that succeeded reopens a contradiction that an owner has settled."""
    since = min([sighting.surely_after, *earlier]) if sighting.kind == Evidence.Kind.GATE else sighting.surely_after
    return row.attested_halt == sighting.halt_epoch and row.attestations.filter(at__gte=since).exists()
