"""Drafting a record and putting it in force. One that may end a halt goes through `verdicts.decisions`."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from django.db.models import F, Q

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest
from fleetcontrol.epochs.announcing import announce
from fleetcontrol.epochs.models import LOCAL, Ahead, Counter, InForce, Record, Schedule, strictness
from fleetcontrol.epochs.standing import Halt, Standing
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import at_or_below, chain
from fleetcontrol.scopes.policy import Policy, policy_of
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.validation.text import MAX_NAME, MAX_REASON, checked, clean, mask_secrets

MASKED_WARNING = "Text that looked like a key or token was masked. If it was one, replace it: it has been typed here."


def draft(*, state: str, reason: str, decision_ref: str = "", source: str = LOCAL) -> Record:
    """An unsaved record with its text cleaned and masked. A halt's is cut to its limit, since a halt must go out."""
    record, cuts = Record(state=state, source=source), []
    for field, typed, limit in (("reason", reason, MAX_REASON), ("decision_ref", decision_ref, MAX_NAME)):
        text = clean(typed)
        checked(text[:limit] if record.halts else text, field=field, limit=limit, required=field == "reason")
        # Masking looks past the cut, so that it still knows a key that straddles it.
        kept = mask_secrets(text[: limit * 2])[:limit]
        setattr(record, field, kept)
        record.masked |= kept != text[:limit]
        cuts += [f"The {field} was cut to {limit:,} characters."] if len(text) > limit else []
    record.warnings = (*cuts, MASKED_WARNING) if record.masked else (*cuts,)
    return record


def sign(decision: Record | Schedule, authority: Authority, act: Act, scope: str) -> None:
    """Fill in who decided, and by which grant."""
    decision.grant, decision.stop_owner = authority.grant_for(act, scope), authority.actor.name
    decision.authority_ref = decision.grant.authority_ref if decision.grant else authority.actor.name


def put_in_force(
    record: Record,
    *,
    actor: Actor,
    standing: Standing,
    policy: Policy | None = None,
    deadlines: Mapping[str, int | None] | None = None,
    issued_at: datetime | None = None,
) -> Record:
    """Number, time, store and audit a draft, inside a `write()` that has read `standing` and checked the authority.

    Its deadlines come from `policy`, by default its scope's, unless it is given `deadlines` of its own.
    """
    policy = (policy or standing.policy).overridden(deadlines or {})
    if record.halts and not any((deadlines or {}).values()):
        record.scope_deadlines = _deadlines_below(standing)
    if not record.halts:
        _check_nobody_is_ahead(standing.scope.name)
    Counter.objects.update(value=F("value") + 1)
    now = clock.now()
    record.stop_epoch = Counter.objects.get().value
    record.scope = standing.scope
    record.issued_at, record.effective_at = issued_at or now, now
    record.ack_required_by = now + timedelta(seconds=policy.ack_within_seconds)
    record.escalate_at = now + timedelta(seconds=policy.escalate_after_seconds)
    record.supersedes = standing.own_record(record.source)
    if record.halts or standing.halts_without(record.supersedes):
        halt = standing.halt or Halt(record.stop_epoch, now)
        record.halt_epoch, record.halt_started_at = halt.epoch, halt.started_at
    record.save(force_insert=True)
    InForce.objects.update_or_create(scope=record.scope, source=record.source, defaults={"record": record})
    actor.audit(
        Action.EPOCH_PUBLISHED,
        record.scope.name,
        f"epoch:{record.stop_epoch}",
        record=record.as_published(),
        grant=record.grant_id,
        supersedes=record.supersedes_id,
        halt_epoch=record.halt_epoch,
        # Not the names themselves, since those with a role in any scope below can read this entry.
        **({"scope_deadlines": digest(record.scope_deadlines)} if record.scope_deadlines else {}),
    )
    announce(record)
    return record


def loosens(standing: Standing, state: str, source: str = LOCAL) -> bool:
    current = standing.own_record(source)
    return current is not None and strictness(state) < strictness(current.state)


def _deadlines_below(standing: Standing) -> dict[str, list[int]]:
    below = Scope.objects.filter(at_or_below(standing.scope.name), retired_at=None).exclude(pk=standing.scope.pk)
    setting = {scope.name: scope for scope in below.exclude(ack_within_seconds=None, escalate_after_seconds=None)}
    policies = {
        name: policy_of([*standing.chain, *(setting[above] for above in chain(name) if above in setting)])
        for name in setting
    }
    return {name: [each.ack_within_seconds, each.escalate_after_seconds] for name, each in policies.items()}


def _check_nobody_is_ahead(name: str) -> None:
    concerned = at_or_below(name, "scope__name") | Q(reaches_below=True, scope__name__in=chain(name))
    if ahead := Ahead.objects.filter(concerned).order_by("-epoch").first():
        raise Conflict(
            f"Worker {ahead.worker_id!r} knows epoch {ahead.epoch}, which this database never published, so a halt "
            "may have been lost with a restored backup. Retire that worker, or have an admin of '*' move the counter."
        )
