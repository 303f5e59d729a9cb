"""What a check or a drill has found, a drill's progress, and the record that it publishes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypedDict

from django.db import models
from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.drills.models import Drill
from fleetcontrol.epochs.models import InForce, Record, State
from fleetcontrol.epochs.publishing import draft
from fleetcontrol.notifications.messages import Message, board_link, inert, notify, post
from fleetcontrol.notifications.models import Delivery, MessageType, Tone
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import covers, is_rehearsal

NAMED = 5
AFTER_THE_HALT = "Drill again once it has been resumed."


class Result(models.TextChoices):
    PASSED = "passed"
    FAILED = "failed"
    UNKNOWN = "unknown"
    WAITING = "waiting"


class Finding(TypedDict):
    name: str
    title: str
    result: str
    detail: str
    mend: str


@dataclass(frozen=True)
class Check:
    name: str
    title: str

    def passed(self, detail: str) -> Finding:
        return self._found(Result.PASSED, detail)

    def warned(self, detail: str, mend: str) -> Finding:
        """A pass with something to mend."""
        return self._found(Result.PASSED, f"Warning: {detail}", mend)

    def failed(self, detail: str, mend: str) -> Finding:
        return self._found(Result.FAILED, detail, mend)

    def unknown(self, detail: str, mend: str) -> Finding:
        return self._found(Result.UNKNOWN, detail, mend)

    def waiting(self, detail: str = "") -> Finding:
        return self._found(Result.WAITING, detail)

    def _found(self, result: Result, detail: str, mend: str = "") -> Finding:
        return Finding(name=self.name, title=self.title, result=result.value, detail=detail, mend=mend)


def all_passed(findings: Iterable[Finding]) -> bool:
    return {each["result"] for each in findings} == {Result.PASSED}


def some_of(names: Sequence[str], total: int | None = None, *, between: str = ", ") -> str:
    """The first few, and how many more there are."""
    more = (len(names) if total is None else total) - len(names[:NAMED])
    return between.join([*names[:NAMED], *([f"and {more:,} more"] if more else [])])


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
        drill.ended_at, drill.passed = clock.now(), all_passed(drill.checks)
        drill.save(update_fields=["checks", "answers", "ended_at", "passed"])
        facts = {"kind": drill.kind, "passed": drill.passed, "checks": drill.checks, "answers": drill.answers}
        SYSTEM.audit(Action.DRILL_ENDED, drill.scope.name, drill.subject, epoch=drill.record_id, **facts)
        _announce(drill)


def _announce(drill: Drill) -> None:
    """Nobody watches a scheduled drill, so its failure is an alarm. The next of its kind to pass calls that off."""
    scope, kind, thread = drill.scope, drill.get_kind_display(), f"drills:{drill.scope_id}:{drill.kind}"
    link, data = board_link("board:drill", drill.pk), {"id": drill.pk, "kind": drill.kind}
    if drill.passed:
        title = f"A {kind} of {scope.name} has passed again"
        message = Message(MessageType.DRILL_PASSED, title, [], link, Tone.RESOLVED, data, thread)
        alarmed = Delivery.objects.filter(thread=thread, ringing=True).values_list("lane", flat=True)
        for recipient in filter(None, map(Directory().find, set(alarmed))):
            post(recipient, scope=scope, cause=drill.subject, message=message)
    elif drill.is_scheduled:
        title = f"The scheduled {kind} of {scope.name} failed"
        lines = [inert(drill.failure, 500), "It halted no real worker. A real halt may fail in the same way."]
        # One that a real halt cut short must not add to that halt's alarms.
        tone = Tone.NEWS if real_halt(scope) else Tone.ALARM
        message = Message(MessageType.DRILL_FAILED, title, lines, link, tone, data, thread)
        notify(scope=scope, cause=drill.subject, message=message)
