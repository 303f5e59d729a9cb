"""Publishing a record: the one way to pause, stop or resume."""

from datetime import datetime, timedelta

from django.db.models import F
from django.utils import timezone

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.announcing import announce
from fleetcontrol.epochs.models import LOCAL, Ahead, Counter, InForce, Record, State, strictness
from fleetcontrol.epochs.standing import Halt, Standing, standing_of
from fleetcontrol.refusals import Conflict, Invalid, KeyReused
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.scopes.policy import Policy, check_settings
from fleetcontrol.text import MAX_NAME, MAX_REASON, checked, mask_secrets

MASKED_WARNING = "Text that looked like a key or token was masked. If it was one, replace it: it has been typed here."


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
) -> Record:
    """Publish a local record. If its `masked` is set, show the owner `MASKED_WARNING`."""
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
                return earlier
        _check_loosening(authority, standing, state, seen_epoch)
        record.grant = authority.grant_for(act, standing.scope.name)
        record.stop_owner = actor.name
        record.authority_ref = record.grant.authority_ref if record.grant else actor.name
        return put_in_force(record, actor=actor, standing=standing, policy=standing.policy.overridden(deadlines))


def draft(*, state: str, reason: str, decision_ref: str = "", source: str = LOCAL) -> Record:
    """An unsaved record with its text checked and masked."""
    typed = (
        checked(reason, field="reason", limit=MAX_REASON),
        checked(decision_ref, field="decision_ref", limit=MAX_NAME, required=False),
    )
    reason, decision_ref = map(mask_secrets, typed)
    masked = (reason, decision_ref) != typed
    return Record(state=state, reason=reason, decision_ref=decision_ref, source=source, masked=masked)


def put_in_force(
    record: Record, *, actor: Actor, standing: Standing, policy: Policy, issued_at: datetime | None = None
) -> Record:
    """Number, time, store and audit a draft, inside a `write()` that has read `standing` and checked the authority."""
    if not record.halts:
        _check_nobody_is_ahead(standing.scope.name)
    Counter.objects.update(value=F("value") + 1)
    now = timezone.now()
    record.stop_epoch = Counter.objects.get().value
    record.scope = standing.scope
    record.issued_at, record.effective_at = issued_at or now, now
    record.ack_required_by = now + timedelta(seconds=policy.ack_within_seconds)
    record.escalate_at = now + timedelta(seconds=policy.escalate_after_seconds)
    record.supersedes = standing.own_record(record.source)
    if record.halts or any(other.halts for other in standing.records if other != record.supersedes):
        halt = standing.halt or Halt(record.stop_epoch, now)
        record.halt_epoch, record.halt_started_at = halt.epoch, halt.started_at
    record.save(force_insert=True)
    InForce.objects.update_or_create(scope=record.scope, source=record.source, defaults={"record": record})
    actor.audit(
        "epoch.published",
        record.scope.name,
        f"epoch:{record.stop_epoch}",
        record=record.as_published(),
        grant=record.grant_id,
        supersedes=record.supersedes_id,
        halt_epoch=record.halt_epoch,
    )
    announce(record)
    return record


def loosens(standing: Standing, state: str, source: str = LOCAL) -> bool:
    current = standing.own_record(source)
    return current is not None and strictness(state) < strictness(current.state)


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


def _check_nobody_is_ahead(name: str) -> None:
    if ahead := Ahead.objects.filter(at_or_below(name, "scope__name")).order_by("-epoch").first():
        raise Conflict(
            f"Worker {ahead.worker_id!r} knows epoch {ahead.epoch}, which this database never published, so a halt "
            "may have been lost with a restored backup. Retire that worker, or have an admin of '*' move the counter."
        )
