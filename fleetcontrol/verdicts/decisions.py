"""Pausing, stopping and resuming. A resume also stores how each halt ended, since the workers' rows then move on."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import QuerySet

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import LOCAL, Record, State
from fleetcontrol.epochs.publishing import draft, loosens, put_in_force, sign
from fleetcontrol.epochs.standing import Standing, standing_of, standings_under
from fleetcontrol.fencing.models import Reach
from fleetcontrol.fencing.sync import sync_fences
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.policy import Policy, check_settings
from fleetcontrol.validation.refusals import Conflict, Invalid, KeyReused, Refusal
from fleetcontrol.verdicts.fence_plan import dues, place_fences
from fleetcontrol.verdicts.log import last_logged, log_changes
from fleetcontrol.verdicts.models import HaltEnd
from fleetcontrol.verdicts.verdict import judged
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster, present_during


@dataclass(frozen=True)
class Ending:
    """The scopes that one resume freed from one halt, as they stood just before."""

    halt_epoch: int
    resume: Record
    standings: dict[int, Standing]
    late: list[int]

    @property
    def roster(self) -> Roster:
        return Roster(self.standings, self.resume.effective_at)

    def workers(self) -> QuerySet[Any]:
        """Those that were on its roster, each with the `verdict` that the resume stored."""
        present = present_during(self.halt_epoch, self.resume.stop_epoch)
        rows = Worker.objects.filter(present, self.roster.everyone())
        return rows.annotate(verdict=last_logged(self.halt_epoch)).exclude(verdict=None)


def endings(resume: Record) -> list[Ending]:
    """The halts that this record ended, in some scopes or in all of theirs. A rehearsal's are only its own record's."""
    ends = list(resume.halt_ends.order_by("pk"))
    before = standings_under(resume.scope.name, as_of=resume.stop_epoch - 1) if ends else {}
    found: dict[int, Ending] = {}
    for end in (each for each in ends if each.scope_id in before):
        ending = found.setdefault(end.halt_epoch, Ending(end.halt_epoch, resume, {}, []))
        ending.standings[end.scope_id] = before[end.scope_id]
        ending.late.extend(end.late)
    return list(found.values())


def _end_halts(resume: Record, before: dict[int, Standing]) -> None:
    """Store the halts' ends and each worker's last verdict, and fence any that was caught too lately for the sweep."""
    after = standings_under(resume.scope.name, rehearsals=True)
    if freed := {pk: standing for pk, standing in before.items() if standing.halt and not after[pk].halt}:
        roster, late = Roster(freed, resume.effective_at), defaultdict(list)
        for scope_id, pk in judged(roster).filter(late=True).values_list("scope_id", "pk"):
            late[scope_id].append(pk)
        halts = ((pk, each.halt.epoch) for pk, each in freed.items() if each.halt)
        HaltEnd.objects.bulk_create(
            HaltEnd(scope_id=pk, halt_epoch=halt, resume=resume, late=late[pk]) for pk, halt in halts
        )
        log_changes(roster)
        for due in (each for each in dues(roster, up_since=None) if each.is_automatic and each.outlasts_the_halt):
            # A stop's own fence, had the sweep placed it, would have stayed too.
            due = replace(due, reach=Reach.SHARED) if due.standing.state == State.STOP else due
            if unfenced := list(due.unfenced()):
                place_fences(due, unfenced)
                sync_fences(SYSTEM)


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
        sign(record, authority, act, standing.scope.name)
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
    may_end_a_halt = standing.halt and not record.halts
    before = standings_under(standing.scope.name, rehearsals=True) if may_end_a_halt else {}
    put_in_force(record, actor=actor, standing=standing, policy=policy, deadlines=deadlines)
    if may_end_a_halt:
        _end_halts(record, before)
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
