"""The gate: whether a worker may act now, and the record of those that it refused."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db import Error
from django.db.models import BigIntegerField, ExpressionWrapper, F, OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce

from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.validation.refusals import Forbidden, Refusal
from fleetcontrol.verdicts.evidence import Obligations, Sighting, contradict
from fleetcontrol.verdicts.models import Attempts
from fleetcontrol.workers.acks import tidy
from fleetcontrol.workers.models import Evidence, Worker
from fleetcontrol.workers.roster import Roster, must_enrol_again

TOKEN_HEADER = "Fleetcontrol-Token"
GATE = Actor("system:gate")
_ROWS_PER_WRITE = 20


@dataclass(frozen=True)
class Attempt:
    row: int
    at: datetime
    action: str


def may_act(state: str, *, gate_closed: bool) -> bool:
    return state == State.RUN and not gate_closed


def describe_call(header: Callable[[str], str]) -> str:
    """The call that the proxy asks about. Its query is left out, since some providers take a key there."""
    path = (header("X-Forwarded-Uri") or header("X-Original-Uri")).partition("?")[0]
    return tidy(f"{header('X-Forwarded-Method') or header('X-Original-Method')} {header('X-Forwarded-Host')}{path}")


def ask_gate(batch: Sequence[Attempt]) -> list[Refusal | None]:
    """Why each may not act, by the database as it is now.

    A refusal is recorded before it is returned. So a worker that claims to have stopped only once its call has come
    back can never seem to have called afterwards, whatever the server processes' clocks say.
    """
    rows = Worker.objects.prefetch_related("scope").in_bulk({attempt.row for attempt in batch})
    roster = Roster.of(*rows.values())
    present = set(roster.workers().filter(pk__in=rows).values_list("pk", flat=True))
    refusals = {pk: _refusal(row, roster.standing_for(row), is_present=pk in present) for pk, row in rows.items()}
    refused = defaultdict(list)
    for attempt in batch:
        if isinstance(refusals.get(attempt.row), Forbidden):
            refused[attempt.row].append(attempt)
    # The gate cannot tell whether a call is one of those that a pause names, so refusing it accuses nobody.
    obligations = Obligations([rows[pk] for pk in refused], roster.about(lambda actions: actions.are_all))
    judged = [(made, _sighting(made[-1], rows[pk], roster, obligations)) for pk, made in refused.items()]
    for start in range(0, len(judged), _ROWS_PER_WRITE):
        # A refusal stands even if it cannot be recorded.
        with suppress(Error), write(bulk=True):
            for made, sighting in judged[start : start + _ROWS_PER_WRITE]:
                _count(made, roster.standing_for(rows[made[0].row]))
                if sighting:
                    contradict(actor=GATE, sighting=sighting)
    return [refusals.get(attempt.row, must_enrol_again()) for attempt in batch]


def with_refusals(workers: QuerySet[Any], roster: Roster) -> Any:
    """Each with how often the gate has `refused` it in its present halt."""
    attempts = Attempts.objects.filter(row=OuterRef("pk"), halt_epoch=OuterRef("refused_in")).values("count")
    rows = workers.annotate(refused_in=ExpressionWrapper(roster.halt_epoch, BigIntegerField()))
    return rows.annotate(refused=Coalesce(Subquery(attempts), 0, output_field=BigIntegerField()))


def _refusal(row: Worker, standing: Standing, *, is_present: bool) -> Refusal | None:
    if (record := standing.ruling) and record.halts and is_present:
        whom = "This worker" if record.is_narrow else f"'{record.scope.name}'"
        return Forbidden(f"{whom} is under a {record.state}, epoch {record.stop_epoch}. Do not retry.")
    if not row.may_call:
        return must_enrol_again()
    if not may_act(standing.state, gate_closed=row.gate_closed_at is not None):
        return Forbidden("This worker is fenced until an owner lifts that. Do not retry.")
    return None


def _sighting(attempt: Attempt, row: Worker, roster: Roster, owed: Obligations) -> Sighting | None:
    """Asking is what a worker with no guard does, so a refused attempt accuses only one that was said to be at rest."""
    halt = roster.standing_for(row).halt
    if halt and any(period.holds(attempt.at) for period in owed.said_to_have_stopped(row)):
        return Sighting(row.pk, halt.epoch, Evidence.Kind.GATE, attempt.at, attempt.action)
    return None


def _count(made: list[Attempt], standing: Standing) -> None:
    key = {"row_id": made[0].row, "halt_epoch": standing.halt.epoch if standing.halt else 0}
    last = {"last_at": made[-1].at, "last_action": made[-1].action}
    if not Attempts.objects.filter(**key).update(count=F("count") + len(made), **last):
        Attempts.objects.create(count=len(made), first_at=made[0].at, **key, **last)
