"""A rehearsal's own scope: setting it up, pausing it, and taking it down again."""

from django.utils import timezone

from fleetcontrol.drills.models import Drill
from fleetcontrol.drills.recording import acting_for, drill_record, real_halt
from fleetcontrol.epochs.models import LOCAL, Record, State
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.escalation.models import Escalation
from fleetcontrol.fencing.aligning import align
from fleetcontrol.fencing.coverage import live_credentials, live_fences
from fleetcontrol.fencing.credentials import detach_credential
from fleetcontrol.fencing.recording import release_fences
from fleetcontrol.outbox.models import Delivery, Tone
from fleetcontrol.reconciliation.decisions import enact
from fleetcontrol.reconciliation.vouching import retire
from fleetcontrol.refusals import Conflict
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import live_scopes
from fleetcontrol.scopes.models import Fencing, Scope, TokenKind
from fleetcontrol.scopes.names import rehearsal_of
from fleetcontrol.scopes.tokens import add_scope_token, live_tokens, revoke_token
from fleetcontrol.scopes.tree import add_scope
from fleetcontrol.workers.enrolment import Application, Enrolled, join

# The second deadline is past the rehearsal's end, so only evidence can be what escalates and fences.
SETTINGS = {"ack_within_seconds": 3, "escalate_after_seconds": 90, "lease_seconds": 10, "fencing": Fencing.AUTO.value}
_OVER = "The rehearsal is over."


def set_up(drill: Drill, names: list[str]) -> list[Enrolled]:
    """Put these workers on the roster, behind the gate. Their guards take the rows up."""
    with acting_for(drill):
        scope = add_scope(actor=SYSTEM, name=rehearsal_of(drill.scope.name), settings=SETTINGS, rehearsal=True)
        token, secret = add_scope_token(actor=SYSTEM, kind=TokenKind.JOIN, scope=scope.name, gated=True, name="Drill")
        return [join(actor=Actor.of_token(token), application=Application(secret, name)) for name in names]


def pause(drill: Drill, scope: Scope) -> Record:
    with acting_for(drill):
        if halt := real_halt(drill.scope):
            raise Conflict(halt)
        drill.record = _publish(drill, scope, State.PAUSE, "a rehearsal with test workers. No real worker is halted.")
        drill.save(update_fields=["record"])
        return drill.record


def take_down(drill: Drill) -> None:
    """In one write, from the database alone, so that any process can do it after a crash. A repeat is harmless.

    The sweep then restores the spare and calls the alarms off, as it does after any halt.
    """
    with acting_for(drill):
        if (scope := live_scopes().filter(name=rehearsal_of(drill.scope.name)).first()) is None:
            return
        _quieten(scope)
        if (own := standing_of(scope).own_record(LOCAL)) and own.halts:
            _publish(drill, scope, State.RUN, "the rehearsal is over.")
        # After the resume, which fences a contradicted worker that has no fence.
        _take_back_credentials(scope)
        for pk in scope.workers.filter(retired_at=None).values_list("pk", flat=True):
            retire(actor=SYSTEM, worker=pk, reason=_OVER)
        for token in live_tokens().filter(scope=scope):
            revoke_token(actor=SYSTEM, token_id=token.pk)
        # Not by `retire_scope`, which would refuse if a real halt has begun above.
        Scope.objects.filter(pk=scope.pk).update(retired_at=timezone.now())
        SYSTEM.audit("scope.retired", scope.name, f"scope:{scope.name}")


def _take_back_credentials(scope: Scope) -> None:
    release_fences(SYSTEM, live_fences().filter(scope=scope), _OVER)
    align(SYSTEM)
    for pk in live_credentials().filter(scope=scope, target__wanted=False).values_list("pk", flat=True):
        detach_credential(actor=SYSTEM, credential_id=pk)


def _quieten(scope: Scope) -> None:
    """A channel that comes back next week must not wake anyone for this."""
    Escalation.objects.filter(scope=scope, closed_at=None).update(concerns={})
    unsent = Delivery.objects.filter(scope=scope, due_at__isnull=False).exclude(tone=Tone.RESOLVED)
    unsent.exclude(claimed_until__gt=timezone.now()).update(due_at=None)


def _publish(drill: Drill, scope: Scope, state: State, reason: str) -> Record:
    return enact(drill_record(drill, state, reason), actor=SYSTEM, standing=standing_of(scope))
