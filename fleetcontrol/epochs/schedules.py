"""Standing orders to halt at a later time."""

from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.history import bearing_on
from fleetcontrol.epochs.models import Schedule, State
from fleetcontrol.epochs.only import WHOLE, Only
from fleetcontrol.epochs.publishing import draft, sign, tighten
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.policy import check_settings
from fleetcontrol.validation.refusals import Conflict, Invalid, KeyReused


def visible_schedules(authority: Authority, scope: str = "") -> QuerySet[Schedule]:
    return Schedule.objects.filter(bearing_on(authority, scope)).select_related("scope")


def find_schedule(authority: Authority, schedule_id: int) -> Schedule:
    """A schedule that the caller may call off."""
    order = Schedule.objects.filter(pk=schedule_id).first()
    authority.require_on_row(Act.DECIDE, order.scope.name if order else None, f"schedule {schedule_id}")
    assert order
    return order


def add_schedule(
    *,
    actor: Actor,
    scope: str,
    state: str,
    reason: str,
    effective_at: datetime,
    only: Only = WHOLE,
    decision_ref: str = "",
    ack_within_seconds: int | None = None,
    escalate_after_seconds: int | None = None,
    idempotency_key: str = "",
) -> Schedule:
    """Store an order to halt later. Show the owner its `warnings`."""
    with write():
        authority = Authority(actor)
        found = authority.find(scope, Act.DECIDE)
        if state not in (State.PAUSE, State.STOP):
            raise Invalid("Only a pause or a stop can be scheduled. A resume needs an owner present.", field="state")
        text = draft(state=state, reason=reason, decision_ref=decision_ref, only=only)
        order = Schedule(scope=found, state=state, only=text.only, effective_at=effective_at, issued_at=timezone.now())
        order.reason, order.decision_ref, order.masked = text.reason, text.decision_ref, text.masked
        order.warnings = text.warnings
        order.ack_within_seconds, order.escalate_after_seconds = ack_within_seconds, escalate_after_seconds
        check_settings(order.deadlines)
        if idempotency_key and (earlier := _ordered_before(order, digest([actor.name, idempotency_key]))):
            earlier.warnings = order.warnings
            return earlier
        if effective_at <= order.issued_at:
            raise Invalid("That time has passed. Choose a later one, or halt the scope now.", field="effective_at")
        sign(order, authority, Act.DECIDE, found.name)
        order.save()
        actor.audit(Action.SCHEDULE_ADDED, found.name, f"schedule:{order.pk}", **_terms(order))
        return order


def cancel_schedule(*, actor: Actor, schedule_id: int) -> None:
    with write():
        order = find_schedule(Authority(actor), schedule_id)
        if order.status != Schedule.Status.PENDING:
            raise Conflict(f"Schedule {order.pk} has already been {order.status}.")
        _end(actor, order, Schedule.Status.CANCELLED, f"Called off by {actor.name}.")


def publish_schedules() -> None:
    """Publish each schedule that is due, once and in order, even if its owner has since lost the role."""
    due = Schedule.objects.filter(status=Schedule.Status.PENDING, effective_at__lte=timezone.now())
    for pk in list(due.order_by("effective_at", "pk").values_list("pk", flat=True)):
        with write():
            if order := due.filter(pk=pk).first():
                _publish(order)


def _publish(order: Schedule) -> None:
    if order.scope.retired_at:
        return _end(SYSTEM, order, Schedule.Status.SKIPPED, "The scope had been retired.")
    record = draft(state=order.state, reason=order.reason, decision_ref=order.decision_ref, only=order.named)
    record.stop_owner, record.authority_ref, record.grant = order.stop_owner, order.authority_ref, order.grant
    record.masked = order.masked
    order.record = tighten(
        record, actor=SYSTEM, scope=order.scope, deadlines=order.deadlines, issued_at=order.issued_at
    )
    if order.record is None:
        return _end(SYSTEM, order, Schedule.Status.SKIPPED, "The scope was stopped, and a pause would loosen that.")
    return _end(SYSTEM, order, Schedule.Status.PUBLISHED)


def _end(actor: Actor, order: Schedule, status: Schedule.Status, note: str = "") -> None:
    order.status, order.note = status, note
    order.save()
    actor.audit(
        Action(f"schedule.{status}"), order.scope.name, f"schedule:{order.pk}", epoch=order.record_id, note=note
    )


def _terms(order: Schedule) -> dict[str, Any]:
    text = {"state": order.state, "reason": order.reason, "decision_ref": order.decision_ref}
    return {
        **text,
        "effective_at": order.effective_at,
        **order.deadlines,
        **({"only": order.only} if order.only else {}),
    }


def _ordered_before(order: Schedule, key: str) -> Schedule | None:
    order.idempotency_key, order.request_digest = key, digest([order.scope.name, _terms(order)])
    earlier = Schedule.objects.filter(idempotency_key=key).first()
    if earlier and earlier.request_digest != order.request_digest:
        raise KeyReused(
            f"That key made schedule {earlier.pk}, with another body. Use a new key for a new order.",
            field="Idempotency-Key",
        )
    return earlier
