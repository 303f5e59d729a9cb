"""An owner's word on a worker: vouching for it, taking that back, and retiring it."""

from collections.abc import Iterable
from contextlib import suppress

from django.db import Error
from django.db.models import F

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.models import Ahead
from fleetcontrol.epochs.standing import Halt
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.tokens import revoke_token
from fleetcontrol.validation.refusals import Conflict, Forbidden
from fleetcontrol.validation.text import checked_reason
from fleetcontrol.verdicts.evidence import open_contradiction
from fleetcontrol.verdicts.observers import judge_again
from fleetcontrol.workers.agents import acknowledge_for, agents_of
from fleetcontrol.workers.leaving import mark_if_late
from fleetcontrol.workers.models import Attestation, Evidence, Worker
from fleetcontrol.workers.roster import Roster, find_worker, is_on_roster, standing_for

_NOT_AT_REST = "This worker is halted, is ahead of the counter, or is a gateway that has not signed off"


def note_shown(actor: Actor, workers: Iterable[Worker]) -> None:
    """Call it with the rows whose verdicts a person is being given. It writes only for evidence that is new to them."""
    if not (actor.user and (caught := [row.pk for row in workers if row.contradicted_halt])):
        return
    standing = Evidence.objects.filter(row__in=caught, halt_epoch=F("row__contradicted_halt"))
    if unseen := list(standing.exclude(shown_to=actor.user)):
        # Reading goes on when nothing can be stored.
        with suppress(Error), write(bulk=True):
            for evidence in unseen:
                evidence.shown_to.add(actor.user)


def attest(*, actor: Actor, worker: int, reason: str, seen_halt: int | None = None) -> Worker:
    """Vouch that it has stopped, for this halt. With `seen_halt`, only if that is still the halt."""
    with write():
        row = find_worker(Authority(actor), worker, Act.DECIDE)
        reason = checked_reason(reason)
        standing = standing_for(row)
        if standing.halt is None:
            raise Conflict(f"No halt reaches {row.worker_id!r}, so there is nothing to vouch for.")
        if seen_halt not in (None, standing.halt.epoch):
            raise Conflict(f"'{row.scope.name}' was resumed and halted again since you looked. Check the worker again.")
        if not is_on_roster(row):
            raise Conflict(f"Worker {row.worker_id!r} left the roster before this halt.")
        _vouch(actor, row, standing.halt, reason, retired=False)
        actor.audit(
            Action.WORKER_ATTESTED,
            row.scope.name,
            row.subject,
            worker_id=row.worker_id,
            reason=reason,
            halt_epoch=standing.halt.epoch,
        )
        _answer_for_its_agents(row)
        return row


def take_back(*, actor: Actor, worker: int, reason: str = "") -> Worker:
    """Take back whoever's word vouches for it, if anyone's does. Evidence which that had settled counts again."""
    with write():
        row = find_worker(Authority(actor), worker, Act.DECIDE)
        halt = standing_for(row).halt
        if halt is None or row.attested_halt != halt.epoch:
            return row
        row.attested_halt = 0
        row.save(update_fields=["attested_halt"])
        facts = {"worker_id": row.worker_id, "reason": reason and checked_reason(reason), "halt_epoch": halt.epoch}
        actor.audit(Action.WORKER_UNATTESTED, row.scope.name, row.subject, **facts)
        _answer_for_its_agents(row)
        return row


def retire(*, actor: Actor, worker: int, reason: str) -> Worker:
    """Take it off the roster for good. During a halt this vouches for it, and it leaves when the halt ends."""
    with write():
        authority = Authority(actor)
        row = find_worker(authority, worker, Act.RETIRE)
        standing = standing_for(row)
        halt = standing.halt if is_on_roster(row) else None
        if row.is_agent:
            authority.require(Act.DECIDE, row.scope.name)
        if (halt or _needs_an_owner(row)) and not authority.may(Act.DECIDE, row.scope.name):
            raise Forbidden(f"{_NOT_AT_REST}, so only an owner can retire it.")
        _retire(actor, row, halt, checked_reason(reason))
        return row


def withdraw(*, actor: Actor, worker: int) -> None:
    """Retire it outside a halt, where that vouches for nothing. So an admin may too, for a row that was declared."""
    with write():
        authority = Authority(actor)
        row = find_worker(authority, worker)
        if not (row.declared and authority.may(Act.ADMINISTER, row.scope.name)):
            authority.require(Act.DECIDE, row.scope.name)
        if standing_for(row).halt or _needs_an_owner(row):
            raise Conflict(f"{_NOT_AT_REST}, so an owner must retire it with a reason.")
        _retire(actor, row, None, "")


def _retire(actor: Actor, row: Worker, halt: Halt | None, reason: str) -> None:
    if row.retired_at and (halt is None or _is_vouched_for(row, halt)):
        return
    if row.is_agent and row.join_token and not row.join_token.revoked_at:
        revoke_token(actor=Actor(actor.name, trusted=True), token_id=row.join_token.pk, reason=reason)
    if row.is_agent and halt is None:
        # Nobody has vouched for it, so it stays until its gateways have closed all that it had open.
        acknowledge_for(Worker.objects.filter(pk=row.pk))
        row.refresh_from_db()
        return
    row.retired_at = clock.now()
    if row.left_at is None:
        row.left_at, row.left_epoch = row.retired_at, last_epoch()
    row.save()
    if halt:
        _vouch(actor, row, halt, reason, retired=True)
    Ahead.objects.filter(worker=row.pk).delete()
    actor.audit(
        Action.WORKER_RETIRED,
        row.scope.name,
        row.subject,
        worker_id=row.worker_id,
        reason=reason,
        halt_epoch=halt and halt.epoch,
    )
    _answer_for_its_agents(row)


def _answer_for_its_agents(row: Worker) -> None:
    if row.is_gateway:
        acknowledge_for(agents_of(row))


def _vouch(actor: Actor, row: Worker, halt: Halt, reason: str, *, retired: bool) -> None:
    unseen = row.evidence.filter(halt_epoch=halt.epoch).exclude(shown_to=actor.user)
    if actor.user and unseen.exists() and Worker.objects.filter(open_contradiction(halt.epoch), pk=row.pk).exists():
        raise Conflict(
            f"There is evidence that {row.worker_id!r} acted after the halt. Nobody is vouched for yet: read its "
            "verdict first."
        )
    now = clock.now()
    mark_if_late([row], Roster.of(row, now=now))
    Attestation.objects.create(row=row, halt_epoch=halt.epoch, at=now, by=actor.name, reason=reason, retired=retired)
    row.attested_halt, row.attested_epoch, row.attested_at = halt.epoch, last_epoch(), now
    row.save(update_fields=["attested_halt", "attested_epoch", "attested_at", "late_halt"])
    judge_again(actor=SYSTEM, fitting=row)


def _is_vouched_for(row: Worker, halt: Halt) -> bool:
    return Worker.objects.filter(~open_contradiction(halt.epoch), pk=row.pk, attested_halt=halt.epoch).exists()


def _needs_an_owner(row: Worker) -> bool:
    """Whether retiring it would settle something, even where its own scope runs."""
    return (row.is_gateway and not row.signed_off_at) or Ahead.objects.filter(worker=row.pk).exists()
