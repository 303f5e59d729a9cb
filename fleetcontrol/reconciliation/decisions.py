"""Pausing, stopping and resuming."""

from collections.abc import Mapping

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import LOCAL, Record, State
from fleetcontrol.epochs.publishing import draft, loosens, put_in_force
from fleetcontrol.epochs.standing import Standing, standing_of
from fleetcontrol.reconciliation.endings import end_halts
from fleetcontrol.refusals import Conflict, Invalid, KeyReused, Refusal
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.policy import Policy, check_settings


def publish(
    *,
    actor: Actor,
    scope: str,
    state: str,
    reason: str,
    seen_epoch: int | None = None,
    decision_ref: str = "",
    ack_within_seconds: int | None = None,
    escalate_after_seconds: int | None = None,
    idempotency_key: str = "",
    unless_it_halts: Refusal | None = None,
) -> Record:
    """Publish a local record, and show the owner its `warnings`.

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
        record = draft(state=state, reason=reason, decision_ref=decision_ref)
        if idempotency_key:
            record.idempotency_key = digest([actor.name, idempotency_key])
            record.request_digest = digest(
                [standing.scope.name, state, record.reason, record.decision_ref, seen_epoch, deadlines]
            )
            if earlier := _published_before(record):
                earlier.warnings = record.warnings
                return earlier
        if unless_it_halts and (not record.halts or loosens(standing, state)):
            raise unless_it_halts
        _check_loosening(authority, standing, state, seen_epoch)
        record.grant = authority.grant_for(act, standing.scope.name)
        record.stop_owner = actor.name
        record.authority_ref = record.grant.authority_ref if record.grant else actor.name
        return enact(record, actor=actor, standing=standing, deadlines=deadlines)


def enact(
    record: Record,
    *,
    actor: Actor,
    standing: Standing,
    policy: Policy | None = None,
    deadlines: Mapping[str, int | None] | None = None,
) -> Record:
    """`put_in_force`, for a record that may be a resume: the halts that it ends are settled in the same write."""
    put_in_force(record, actor=actor, standing=standing, policy=policy, deadlines=deadlines)
    if standing.halt and not record.halts:
        end_halts(record)
    return record


def _published_before(record: Record) -> Record | None:
    earlier = Record.objects.filter(idempotency_key=record.idempotency_key).select_related("scope").first()
    if earlier and earlier.request_digest != record.request_digest:
        raise KeyReused(
            f"That key published epoch {earlier.stop_epoch}, with another body. Use a new key for a new decision.",
            field="Idempotency-Key",
        )
    return earlier


def _check_loosening(authority: Authority, standing: Standing, state: str, seen_epoch: int | None) -> None:
    current = standing.own_record(LOCAL)
    if current is None or not loosens(standing, state):
        return
    in_force = (
        f"'{current.scope.name}' is under a {current.state}, epoch {current.stop_epoch}, by {current.stop_owner}."
    )
    if not authority.may(Act.DECIDE, current.scope.name):
        raise Conflict(f"{in_force} Only an owner can loosen that.", field="state")
    if seen_epoch != current.stop_epoch:
        raise Conflict(f"{in_force} Read that record first; loosening it needs its epoch as seen.", field="seen_epoch")
