"""Drafting a record and putting it in force. One that may end a halt goes through `verdicts.endings`."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from django.db.models import F, Q, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.prepared import Parameter, prepared
from fleetcontrol.epochs.announcing import announce
from fleetcontrol.epochs.models import LOCAL, Ahead, Counter, InForce, Record, Schedule, State
from fleetcontrol.epochs.only import WHOLE, Only
from fleetcontrol.epochs.standing import Halt, Spell, Standing, standing_of
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import ROOT, at_or_below, chain, covers
from fleetcontrol.scopes.policy import Policy, policy_of
from fleetcontrol.validation.refusals import Conflict, Invalid
from fleetcontrol.validation.text import MAX_NAME, MAX_REASON, checked, clean, mask_secrets

MASKED_WARNING = "Text that looked like a key or token was masked. If it was one, replace it: it has been typed here."
_counters = prepared(lambda: Counter.objects.values_list("value", flat=True))


def draft(
    *, state: str, reason: str, decision_ref: str = "", source: str = LOCAL, only: Only = WHOLE, spare_percent: int = 0
) -> Record:
    """An unsaved record with its text cleaned and masked. A halt's is cut to its limit, since a halt must go out."""
    if state == State.STOP and not only.actions.are_all:
        raise Invalid(
            "Only a pause can name kinds, tools or side effects. A stop ends all of a worker's work.", field="only"
        )
    if spare_percent and (state != State.PAUSE or not 0 < spare_percent < 100):
        raise Invalid("Only a pause can spare workers, and from 1 to 99 percent of them.", field="spare_percent")
    record = Record(state=state, source=source, only=only.as_json(), only_key=only.key, spare_percent=spare_percent)
    cuts = []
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


def at_least_a_pause(standing: Standing) -> str:
    """The state that halts the whole scope, and loosens nothing."""
    own = standing.own_record(LOCAL)
    return own.state if own and own.halts else State.PAUSE.value


def tighten(
    record: Record,
    *,
    actor: Actor,
    scope: Scope,
    deadlines: Mapping[str, int | None] | None = None,
    issued_at: datetime | None = None,
) -> Record | None:
    """How whatever is not a person publishes a signed draft, inside a `write()`. None if that would loosen anything."""
    standing = standing_of(scope)
    if not record.halts or record.loosens(standing.own_record(record.source, record.named)):
        return None
    return put_in_force(record, actor=actor, standing=standing, deadlines=deadlines, issued_at=issued_at)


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
    record.supersedes = standing.own_record(record.source, record.named)
    if not record.halts or record.spare_percent > (record.supersedes.spare_percent if record.supersedes else 100):
        check_nobody_is_ahead(standing.scope.name)
    if record.halts:
        record.two_owners = _two_owners_in_this_halt(standing, record.supersedes) or None
    Counter.objects.update(value=F("value") + 1)
    now = clock.now()
    record.stop_epoch = _counters()[0]
    record.scope = standing.scope
    record.issued_at, record.effective_at = issued_at or now, now
    record.ack_required_by = now + timedelta(seconds=policy.ack_within_seconds)
    record.escalate_at = now + timedelta(seconds=policy.escalate_after_seconds)
    if halt := _halt_after(record, standing):
        record.halt_epoch, record.halt_started_at = halt.epoch, halt.started_at
    record.save(force_insert=True)
    if record.only and not record.halts:
        InForce.objects.filter(**record.line).delete()
    elif not InForce.objects.filter(**record.line).update(record=record):
        InForce.objects.create(**record.line, record=record)
    actor.audit(
        Action.EPOCH_PUBLISHED,
        record.scope.name,
        f"epoch:{record.stop_epoch}",
        record=record.as_published(),
        grant=record.grant_id,
        supersedes=record.supersedes_id,
        halt_epoch=record.halt_epoch,
        # Not the names themselves, since those with a role in any scope below can read this entry.
        **{name: digest(value) for name in ("scope_deadlines", "two_owners") if (value := getattr(record, name))},
    )
    announce(record)
    return record


def _halt_after(record: Record, standing: Standing) -> Halt | None:
    before = record.supersedes
    if not record.halts:
        return standing.halt if standing.halts_without(before) and not record.only else None
    halts = [standing.halt] if standing.halt else []
    # Without an `only`, what is noted must hold for the whole scope whenever that is halted.
    reaches_no_more = before and before.halts and record.is_narrow and record.spare_percent >= before.spare_percent
    if before and reaches_no_more and (record.only or not halts):
        halts.append(Spell(before).start)
    return min(halts, default=Halt(record.stop_epoch, record.effective_at))


def taking_two_owners(standing: Standing) -> set[str]:
    """The scope itself and those below it that are set to take two owners to resume."""
    below = [scope.name for scope in _with_own_terms(standing) if scope.owners_to_resume == 2]
    return {*below, *[standing.scope.name] * (standing.policy.owners_to_resume == 2)}


def _two_owners_in_this_halt(standing: Standing, superseded: Record | None) -> list[str]:
    """Taken over from the halts that it joins, or one owner could hand a halt on to a record that they can lift."""
    top, names = standing.scope.name, taking_two_owners(standing)
    for record in (*standing.whole_records, *filter(None, [superseded])):
        for name in record.two_owners or ():
            names |= {top} if covers(name, top) else {name} if covers(top, name) else set()
    return sorted(names)


def _deadlines_below(standing: Standing) -> dict[str, list[int]]:
    below = [scope for scope in _with_own_terms(standing) if scope != standing.scope]
    setting = {scope.name: scope for scope in below if scope.ack_within_seconds or scope.escalate_after_seconds}
    policies = {
        name: policy_of([*standing.chain, *(setting[above] for above in chain(name) if above in setting)])
        for name in setting
    }
    return {name: [each.ack_within_seconds, each.escalate_after_seconds] for name, each in policies.items()}


def _with_own_terms(standing: Standing) -> list[Scope]:
    """The scopes, at or below its own, that set deadlines or how many owners resume."""
    top = standing.scope.name
    return [scope for scope in _setting_terms(top.removeprefix(ROOT)) if covers(top, scope.name)]


@prepared
def _setting_terms(prefix: Parameter) -> QuerySet[Scope]:
    found = Scope.objects.filter(name__startswith=prefix, retired_at=None)
    return found.exclude(ack_within_seconds=None, escalate_after_seconds=None, owners_to_resume=None)


def check_nobody_is_ahead(name: str) -> None:
    concerned = at_or_below(name, "scope__name") | Q(reaches_below=True, scope__name__in=chain(name))
    if ahead := Ahead.objects.filter(concerned).order_by("-epoch").first():
        raise Conflict(
            f"Worker {ahead.worker_id!r} knows epoch {ahead.epoch}, which this database never published, so a halt "
            "may have been lost with a restored backup. Retire that worker, or have an admin of '*' move the counter."
        )
