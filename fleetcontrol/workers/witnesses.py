"""A witness's word that a worker's process has ended, and what follows if the worker is heard from after all."""

from datetime import timedelta

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Conflict, Forbidden
from fleetcontrol.validation.text import checked_reason
from fleetcontrol.workers.enrolment import come_back, is_predecessor
from fleetcontrol.workers.interruptions import note_unfinished
from fleetcontrol.workers.leaving import leave_if_they_may, mark_if_late
from fleetcontrol.workers.models import MAY_CALL, Worker
from fleetcontrol.workers.roster import Roster, find_worker, must_enrol_again

# What a process sent just before it died may arrive after its witness's word.
LAST_CALLS = timedelta(seconds=2)


def report_end(*, actor: Actor | Worker, worker: int, reason: str, process: str = "") -> Worker:
    """As an observer or another worker. With `process`, only if that still holds the row. A repeat changes nothing."""
    with write(bulk=True):
        row = _in_reach_of(actor, worker)
        reason = checked_reason(reason)
        if row.is_installation or row.is_agent:
            kind = "an agent, whose key many processes may share" if row.is_agent else "another installation"
            raise Conflict(f"{row.worker_id!r} is {kind}, so no one process's end accounts for it.")
        if process and process != row.process:
            raise Conflict(f"Another process has taken up the row of {row.worker_id!r}.", field="process")
        if row.ended_at or row.signed_off_at or row.retired_at:
            return row
        witness, roster = actor.actor if isinstance(actor, Worker) else actor, Roster.of(row)
        mark_if_late([row], roster)
        note_unfinished(row, roster.standing_for(row), reason)
        row.ended_at, row.ended_by, row.ended_reason, row.witness_wrong_at = roster.now, witness.name, reason, None
        # Work that a gateway left at a provider outlives it, so its agents go on waiting for it.
        if not (row.left_at or row.is_gateway):
            leave_if_they_may([row], roster.now)
        row.save()
        witness.audit(Action.WORKER_ENDED, row.scope.name, row.subject, worker_id=row.worker_id, reason=reason)
        return row


def _in_reach_of(witness: Actor | Worker, pk: int) -> Worker:
    if isinstance(witness, Actor):
        return find_worker(Authority(witness), pk, Act.WITNESS)
    witness.refresh_from_db()
    row = Worker.objects.select_related("scope").filter(pk=pk).first()
    if row != witness and not witness.may_call:
        raise must_enrol_again()
    if row is None or not (witness.pk in (row.pk, row.parent_id) or is_predecessor(row, witness)):
        raise Forbidden("A worker's token is witness only for its own row, its children, and its own predecessor.")
    return row


def awaiting_a_witness(witness: Actor | Worker) -> QuerySet[Worker]:
    """The rows that have named their process and are not known to have ended: an observer's, or a worker's children."""
    rows = Worker.objects.filter(ended_at=None, signed_off_at=None, retired_at=None).exclude(process="")
    if isinstance(witness, Worker):
        return rows.filter(MAY_CALL, parent=witness)
    authority = Authority(witness)
    authority.require_somewhere(Act.WITNESS)
    return rows.filter(authority.within(Act.WITNESS, "scope__name"), pod_uid__gt="")


def note_call(row: Worker) -> None:
    """A call came with the token of a row that is said to have ended."""
    if row.ended_at and clock.now() > row.ended_at + LAST_CALLS:
        with write(bulk=True):
            row.refresh_from_db()
            if row.ended_at and clock.now() > row.ended_at + LAST_CALLS:
                come_back(row)
