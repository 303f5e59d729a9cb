"""A person's decision to pause, stop or resume."""

import logging

from django.db import Error

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import LOCAL, Record, Resume, State
from fleetcontrol.epochs.only import WHOLE, Only
from fleetcontrol.epochs.publishing import draft, sign
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.policy import check_settings
from fleetcontrol.validation.refusals import Conflict, Invalid, KeyReused, Refusal
from fleetcontrol.verdicts.endings import enact
from fleetcontrol.verdicts.resumes import MAX_OVER_SECONDS, add_resume, takes_two_owners
from fleetcontrol.workers.misfits import warnings_about

logger = logging.getLogger(__name__)


def publish(
    *,
    actor: Actor,
    scope: str,
    state: str,
    reason: str,
    only: Only = WHOLE,
    spare_percent: int | None = None,
    over_seconds: int | None = None,
    seen_epoch: int | None = None,
    decision_ref: str = "",
    ack_within_seconds: int | None = None,
    escalate_after_seconds: int | None = None,
    idempotency_key: str = "",
    unless_it_halts: Refusal | None = None,
) -> Record | Resume:
    """Publish a local record, or store a loosening that takes time or a second owner. Show the owner its `warnings`.

    `unless_it_halts` is a fault in the request that must keep no halt from going out, and is raised for anything else.
    """
    if state not in State.values:
        raise Invalid("Use 'run', 'pause' or 'stop'.", field="state")
    act = Act.PAUSE if state == State.PAUSE else Act.DECIDE
    deadlines = {"ack_within_seconds": ack_within_seconds, "escalate_after_seconds": escalate_after_seconds}
    with write():
        authority = Authority(actor)
        standing = standing_of(authority.find(scope, act))
        check_settings(deadlines)
        record = draft(
            state=state, reason=reason, decision_ref=decision_ref, only=only, spare_percent=spare_percent or 0
        )
        if idempotency_key:
            terms = [standing.scope.name, state, record.reason, record.decision_ref, seen_epoch, deadlines]
            terms += [only.key, spare_percent, over_seconds] if record.is_narrow or over_seconds else []
            record.idempotency_key, record.request_digest = digest([actor.name, idempotency_key]), digest(terms)
        if not (decided := _decided_before(record)):
            lifted = current if record.loosens(current := standing.own_record(LOCAL, only)) else None
            if over_seconds and (record.halts or over_seconds > MAX_OVER_SECONDS):
                fault = f"Only a resume can be spread out, over {MAX_OVER_SECONDS:,} seconds at most."
                record.warnings += (f"{fault} So over_seconds was ignored.",)
                unless_it_halts = unless_it_halts or Invalid(fault, field="over_seconds")
            if unless_it_halts and (lifted or not record.halts):
                raise unless_it_halts
            if lifted:
                _check_loosening(authority, lifted, seen_epoch)
            if lifted and actor.user and (over_seconds or takes_two_owners(lifted)):
                decided = add_resume(
                    record, actor=actor, lifts=lifted, over_seconds=over_seconds or 0, deadlines=deadlines
                )
            else:
                sign(record, authority, act, standing.scope.name)
                decided = enact(record, actor=actor, standing=standing, deadlines=deadlines)
    decided.warnings = (*record.warnings, *_what_it_misses(decided))
    return decided


def _decided_before(record: Record) -> Record | Resume | None:
    if not (key := record.idempotency_key):
        return None
    earlier = Record.objects.filter(idempotency_key=key).first() or Resume.objects.filter(idempotency_key=key).first()
    if earlier and earlier.request_digest != record.request_digest:
        made = f"published epoch {earlier.pk}" if isinstance(earlier, Record) else f"made resume {earlier.pk}"
        raise KeyReused(
            f"That key {made}, with another body. Use a new key for a new decision.", field="Idempotency-Key"
        )
    return earlier


def _check_loosening(authority: Authority, current: Record, seen_epoch: int | None) -> None:
    extent = f" ({current.extent})" if current.is_narrow else ""
    in_force = (
        f"'{current.scope.name}' is under a {current.state}{extent}, epoch {current.stop_epoch}, "
        f"by {current.stop_owner}."
    )
    if not authority.may(Act.DECIDE, current.scope.name):
        raise Conflict(f"{in_force} Only an owner can loosen that.", field="state")
    if seen_epoch != current.stop_epoch:
        raise Conflict(f"{in_force} Read that record first; loosening it needs its epoch as seen.", field="seen_epoch")


def _what_it_misses(decided: Record | Resume) -> list[str]:
    """Worked out after the commit, so that it neither delays a halt nor keeps one from going out."""
    if not (isinstance(decided, Record) and decided.only):
        return []
    if not decided.halts:
        return [] if decided.supersedes_id else ["No halt with that `only` was in force here, so nothing was resumed."]
    try:
        return warnings_about(decided.named, decided.scope.name)
    except Error as error:
        logger.warning("Cannot tell whom epoch %s reaches: %s", decided.stop_epoch, error)
        return ["It is published, but the server could not check whom it fits. See the board."]
