"""A drill's progress and result, and the record that it publishes."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db.models import QuerySet
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.drills.findings import Finding, Result, all_passed
from fleetcontrol.drills.models import Drill
from fleetcontrol.epochs.models import InForce, Record, State
from fleetcontrol.epochs.publishing import draft
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import covers, is_rehearsal

AFTER_THE_HALT = "Drill again once it has been resumed."


class Ended(Exception):
    """Another process has ended the drill, so nothing more may be done in its name."""


def under_way() -> QuerySet[Drill]:
    return Drill.objects.filter(ended_at=None).select_related("scope", "record", "spare")


@contextmanager
def acting_for(drill: Drill) -> Iterator[None]:
    with write(bulk=True):
        if not under_way().filter(pk=drill.pk).exists():
            raise Ended
        yield


def real_halt(scope: Scope) -> str:
    """Names a pause or stop that is in force on the scope's chain or below it, from any source, if there is one."""
    halting = InForce.objects.exclude(record__state=State.RUN).order_by("record")
    for name, state, epoch in halting.values_list("scope__name", "record__state", "record"):
        if (covers(name, scope.name) or covers(scope.name, name)) and not is_rehearsal(name):
            return f"'{name}' is under a real {state}, epoch {epoch}."
    return ""


def drill_record(drill: Drill, state: State, reason: str) -> Record:
    """A draft for `put_in_force`."""
    record = draft(state=state.value, reason=f"Drill: {reason}", decision_ref=drill.subject)
    record.drill, record.stop_owner, record.authority_ref = True, drill.started_by, drill.authority_ref
    return record


def note(drill: Drill, finding: Finding) -> None:
    if finding not in drill.checks:
        with acting_for(drill):
            drill.checks = [finding if each["name"] == finding["name"] else each for each in drill.checks]
            drill.save(update_fields=["checks"])


def end(drill: Drill) -> None:
    """A step that was not reached is no pass."""
    with acting_for(drill):
        unreached = {"result": Result.UNKNOWN.value, "detail": "The drill ended before this."}
        drill.checks = [each | unreached if each["result"] == Result.WAITING else each for each in drill.checks]
        drill.ended_at, drill.passed = timezone.now(), all_passed(drill.checks)
        drill.save(update_fields=["checks", "answers", "ended_at", "passed"])
        facts = {"kind": drill.kind, "passed": drill.passed, "checks": drill.checks, "answers": drill.answers}
        SYSTEM.audit("drill.ended", drill.scope.name, drill.subject, epoch=drill.record_id, **facts)
