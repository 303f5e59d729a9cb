"""Starting a drill, and finding it again."""

from django.db.models import QuerySet

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.drills.models import Drill, Kind
from fleetcontrol.drills.rehearsal import STEPS
from fleetcontrol.drills.results import AFTER_THE_HALT, drill_record, real_halt, under_way
from fleetcontrol.drills.roll_call import ANSWERED
from fleetcontrol.drills.spares import spare_for
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.publishing import put_in_force
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Grant
from fleetcontrol.scopes.names import parse_name, rehearsal_of
from fleetcontrol.validation.refusals import Conflict, Invalid

MAX_REHEARSALS = 4
MAX_ROLL_CALL_SECONDS = 3600


class Busy(Conflict):
    """Another drill is in the way, which will soon end."""


def visible_drills(authority: Authority) -> QuerySet[Drill]:
    return Drill.objects.filter(authority.within(Act.READ, "scope__name")).select_related("scope", "record")


def find_drill(authority: Authority, pk: int) -> Drill:
    drill = visible_drills(authority).filter(pk=pk).first()
    authority.require_on_row(Act.READ, drill.scope.name if drill else None, f"drill {pk}")
    assert drill
    return drill


def start_drill(
    *, actor: Actor, scope: str, kind: str, ack_within_seconds: int | None = None, is_scheduled: bool = False
) -> Drill:
    """A server process carries it on. `ack_within_seconds` is how long a roll call waits, if not as a halt would."""
    with write():
        authority = Authority(actor)
        found = authority.find(scope, Act.DRILL)
        check_kind(kind, found.name)
        if ack_within_seconds is not None and kind != Kind.ROLL_CALL:
            raise Invalid("Only a roll call takes a deadline.", field="ack_within_seconds")
        if ack_within_seconds is not None and not 1 <= ack_within_seconds <= MAX_ROLL_CALL_SECONDS:
            raise Invalid(f"Use between 1 and {MAX_ROLL_CALL_SECONDS:,} seconds.", field="ack_within_seconds")
        if halt := real_halt(found):
            raise Conflict(f"{halt} {AFTER_THE_HALT}")
        if other := under_way().filter(scope=found, kind=kind).first():
            raise Busy(f"A {other.get_kind_display()} of '{found.name}' is under way, as drill {other.pk}.")
        grant = authority.grant_for(Act.DRILL, found.name)
        authority_ref = grant.authority_ref if grant else actor.name
        drill = Drill(
            scope=found, kind=kind, started_by=actor.name, is_scheduled=is_scheduled, authority_ref=authority_ref
        )
        if kind == Kind.ROLL_CALL:
            _call_the_roll(actor, drill, grant, ack_within_seconds)
        else:
            _book_rehearsal(drill)
        actor.audit(Action.DRILL_STARTED, found.name, drill.subject, kind=kind, authority_ref=authority_ref)
        return drill


def check_kind(kind: str, scope: str) -> None:
    if kind not in Kind.values:
        raise Invalid("Use 'rehearsal' or 'roll_call'.", field="kind")
    if kind == Kind.REHEARSAL:
        try:
            parse_name(rehearsal_of(scope))
        except Invalid:
            raise Invalid("A rehearsal needs a scope below this one, and its name leaves no room for one.") from None


def _call_the_roll(actor: Actor, drill: Drill, grant: Grant | None, ack_within_seconds: int | None) -> None:
    """In the write that found no halt, so the record that this supersedes is a `run` too."""
    drill.checks = [ANSWERED.waiting()]
    drill.save()
    standing = standing_of(drill.scope)
    seconds = ack_within_seconds or min(standing.policy.ack_within_seconds, MAX_ROLL_CALL_SECONDS)
    record = drill_record(drill, State.RUN, "a roll call. Nothing was halted, and nothing is resumed.")
    record.grant = grant
    policy = standing.policy.overridden({"ack_within_seconds": seconds})
    drill.record = put_in_force(record, actor=actor, standing=standing, policy=policy)
    drill.save(update_fields=["record"])


def _book_rehearsal(drill: Drill) -> None:
    others, spare = under_way().filter(kind=Kind.REHEARSAL), spare_for(drill.scope)
    if others.count() >= MAX_REHEARSALS:
        raise Busy(f"{MAX_REHEARSALS} rehearsals are under way. Try again in a minute.")
    if spare and others.filter(spare__backend=spare.backend, spare__ref=spare.ref).exists():
        raise Busy("Another rehearsal is using the spare credential. Try again in a minute.")
    drill.spare, drill.checks = spare, [step.waiting() for step in STEPS]
    drill.save()
