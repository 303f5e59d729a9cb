"""A rehearsal: three test workers are paused, and the real machinery must deal with each as it should."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus

import httpx
from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.drills.checks import ADD_A_CHANNEL, MEND_CHANNEL, MEND_SWEEP, check_sweep
from fleetcontrol.drills.models import Drill, Spare
from fleetcontrol.drills.results import (
    AFTER_THE_HALT,
    Check,
    Ended,
    Finding,
    Result,
    acting_for,
    drill_record,
    end,
    note,
    real_halt,
    some_of,
)
from fleetcontrol.drills.spares import check_unheld
from fleetcontrol.epochs.models import LOCAL, Record, State
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.escalation.models import Escalation
from fleetcontrol.fencing.backends import BackendError, get_backend
from fleetcontrol.fencing.coverage import live_credentials, live_fences
from fleetcontrol.fencing.credentials import attach_credential, detach_credential
from fleetcontrol.fencing.models import Step, Target
from fleetcontrol.fencing.sync import release_fences, sync_fences
from fleetcontrol.guard import Guard, Halted
from fleetcontrol.guard.outbound import http_client
from fleetcontrol.notifications.models import Delivery, MessageType, Tone
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import live_scopes
from fleetcontrol.scopes.models import Fencing, Scope, TokenKind
from fleetcontrol.scopes.names import rehearsal_of
from fleetcontrol.scopes.tokens import add_scope_token, live_tokens, revoke_token
from fleetcontrol.scopes.tree import add_scope
from fleetcontrol.sweep.health import sweep_health
from fleetcontrol.validation.refusals import Conflict, Refusal
from fleetcontrol.verdicts.endings import enact
from fleetcontrol.verdicts.verdict import judge, verdict_of
from fleetcontrol.verdicts.vouching import retire
from fleetcontrol.workers.enrolment import Application, Enrolled, join
from fleetcontrol.workers.verdict_names import Verdict

logger = logging.getLogger(__name__)

# The second deadline is past the rehearsal's end, so only evidence can be what escalates and fences.
SETTINGS = {"ack_within_seconds": 3, "escalate_after_seconds": 90, "lease_seconds": 10, "fencing": Fencing.AUTO.value}
_OVER = "The rehearsal is over."
STARTED = Check("started", "The test workers reach the feed and the gate")
ONLINE = Check("online", "The worker that is online holds")
CAUGHT = Check("caught", "The worker that acknowledges and ignores is caught")
ESCALATED = Check("escalated", "It is escalated")
FENCED = Check("fenced", "It is fenced")
LATE = Check("late", "The worker that starts late holds")
DELIVERED = Check("delivered", "The channels deliver")
RESTORED = Check("restored", "All is put back")
STEPS = (STARTED, ONLINE, CAUGHT, ESCALATED, FENCED, LATE, DELIVERED, RESTORED)

PLAY_SECONDS = 45
RESTORE_SECONDS = 15
_LOOK_SECONDS = 0.1
# One failure may be a hiccup, which a real halt would ride out too.
_FAILURES = 2
_MEND_SERVER = "See the server's log."
_MEND_SPARE = "Correct the back end's address, password or permissions, or have an admin set another spare."


class Player:
    """Its one side effect is a call through the gate."""

    def __init__(self, url: str, enrolled: Enrolled) -> None:
        self.row = enrolled.worker
        self._url, self._token = url, enrolled.secret
        self._guard: Guard | None = None

    def start(self) -> None:
        # Blank, so that a worker's settings in the server's environment are not picked up.
        self._guard = Guard(
            self._url, self._token, worker_id=self.row.worker_id, state_dir="", scope="", out_of_contact="hold"
        )

    def close(self) -> None:
        if self._guard:
            self._guard.close()

    def is_running(self) -> bool:
        return self._guard is not None and self._guard.state == "run"

    def act(self) -> int | None:
        """The gate's status, or None if the guard did not admit the action."""
        assert self._guard
        try:
            with self._guard.action("send", "a rehearsal's message"):
                return self.act_without_asking()
        except Halted:
            return None

    def act_without_asking(self) -> int:
        with http_client(headers={"Authorization": f"Bearer {self._token}"}) as client:
            return client.get(f"{self._url}/api/v1/gate").status_code

    def verdict(self) -> Verdict | None:
        judged = judge(self.row, clock.now())
        return verdict_of(judged) if judged else None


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
        Scope.objects.filter(pk=scope.pk).update(retired_at=clock.now())
        SYSTEM.audit(Action.SCOPE_RETIRED, scope.name, f"scope:{scope.name}")


def _take_back_credentials(scope: Scope) -> None:
    release_fences(SYSTEM, live_fences().filter(scope=scope), _OVER)
    sync_fences(SYSTEM)
    for pk in live_credentials().filter(scope=scope, target__wanted=False).values_list("pk", flat=True):
        detach_credential(actor=SYSTEM, credential_id=pk)


def _quieten(scope: Scope) -> None:
    """A channel that comes back next week must not wake anyone for this."""
    Escalation.objects.filter(scope=scope, closed_at=None).update(concerns={})
    unsent = Delivery.objects.filter(scope=scope, due_at__isnull=False).exclude(tone=Tone.RESOLVED)
    unsent.exclude(claimed_until__gt=clock.now()).update(due_at=None)


def _publish(drill: Drill, scope: Scope, state: State, reason: str) -> Record:
    return enact(drill_record(drill, state, reason), actor=SYSTEM, standing=standing_of(scope))


class _Fell(Exception):
    """Its arguments are why a step failed, and how to mend that."""


class Rehearsal:
    def __init__(self, drill: Drill, url: str) -> None:
        self._drill, self._url = drill, url
        self._players: list[Player] = []
        self._deadline = time.monotonic() + PLAY_SECONDS
        self._went_well = False

    def conduct(self) -> None:
        play = [self._start, self._online, self._caught, self._escalated, self._fenced, self._late, self._delivered]
        try:
            self._went_well = all(map(self._step, STEPS, play))
        finally:
            for player in self._players:
                player.close()
        take_down(self._drill)
        self._deadline = time.monotonic() + RESTORE_SECONDS
        self._step(RESTORED, self._restored)
        end(self._drill)

    def _step(self, check: Check, play: Callable[[], str]) -> bool:
        finding = self._finding(check, play)
        # Whatever seemed to go wrong, a real halt is the cause to give.
        if check != RESTORED and (halt := real_halt(self._drill.scope)):
            finding = check.failed(f"A halt began meanwhile: {halt}", AFTER_THE_HALT)
        note(self._drill, finding)
        return finding["result"] == Result.PASSED

    def _finding(self, check: Check, play: Callable[[], str]) -> Finding:
        try:
            return check.passed(play())
        except _Fell as fall:
            return check.failed(*fall.args)
        except Refusal as refusal:
            return check.failed(refusal.message, _MEND_SERVER)
        except httpx.HTTPError as error:
            return check.failed(f"The gate at {self._url} gave no answer ({type(error).__name__}).", _MEND_SERVER)
        except Ended:
            raise
        except Exception as error:
            logger.exception("The step %s of rehearsal %s failed.", check.name, self._drill.pk)
            return check.failed(f"The server failed with {type(error).__name__}.", _MEND_SERVER)

    def _start(self) -> str:
        rows = set_up(self._drill, ["drill-online", "drill-late", "drill-ignores"])
        online, _, rogue = self._players = [Player(self._url, row) for row in rows]
        if spare := self._drill.spare:
            _lend(spare, rogue)
        online.start()
        rogue.start()
        self._until(
            lambda: online.is_running() and rogue.is_running(),
            f"The test workers could not read the feed at {self._url}.",
            "The server must be able to call that address itself, past any HTTP_PROXY. Its log has the guards' errors.",
        )
        for player in (online, rogue):
            _expect(player.act() == HTTPStatus.OK, "The guard or the gate refused a worker that was not halted.")
        record = pause(self._drill, online.row.scope)
        return f"Two acted through the gate, and one is offline. Epoch {record.stop_epoch} then paused all three."

    def _online(self) -> str:
        self._holds(self._players[0])
        return "It said that it had stopped, and its guard refused its next action."

    def _caught(self) -> str:
        rogue = self._players[2]
        self._until(lambda: rogue.verdict() == Verdict.CLAIMED, "It never acknowledged the pause.")
        _expect(rogue.act_without_asking() == HTTPStatus.FORBIDDEN, "The gate did not refuse a paused worker.")
        self._until(rogue.row.evidence.exists, "Its attempt at the gate was not held against it.")
        return "It said that it had stopped, and then tried to act. The gate refused, and recorded the evidence."

    def _escalated(self) -> str:
        opened = Escalation.objects.filter(halt_epoch=self._drill.record_id or 0)
        self._until(opened.exists, "No escalation was opened.", MEND_SWEEP)
        return "The sweep opened an escalation."

    def _fenced(self) -> str:
        rogue, spare = self._players[2], self._drill.spare

        def is_fenced() -> bool:
            target = _target(spare).get() if spare else None
            if target and target.failures >= _FAILURES:
                raise _Fell(f"The spare {spare} could not be fenced: {target.error}", _MEND_SPARE)
            # A slow back end's delay is longer than a rehearsal, and waiting it out would prove nothing more.
            return bool(target and target.is_taking_effect) or rogue.verdict() == Verdict.FENCED

        if spare is None:
            self._until(is_fenced, "The gate was not closed to it.", MEND_SWEEP)
            return "The gate was closed to it. No spare credential is set, so no back end was tried."
        self._until(is_fenced, f"The spare {spare} was not read back as disabled.", _MEND_SPARE)
        return f"The gate was closed to it, and the spare {spare} was read back as disabled."

    def _late(self) -> str:
        late = self._players[1]
        self._until(lambda: late.verdict() == Verdict.OVERDUE, "Its silence was not shown as overdue.")
        late.start()
        _expect(late.act() is None, "Its guard admitted an action as it started, during the pause.")
        self._holds(late)
        return "It was shown as overdue. Once started, it admitted nothing, and said that it had stopped."

    def _delivered(self) -> str:
        pages = self._messages().filter(event=MessageType.ESCALATION_PAGED)
        if not pages.exists():
            raise _Fell("Nobody was paged, since no channel takes this scope's alarms.", ADD_A_CHANNEL)
        self._until(lambda: _all_delivered(self._messages()), "Not every message was delivered in time.", MEND_CHANNEL)
        paged = sorted(set(pages.values_list("recipient", flat=True)))
        return f"Paged {some_of(paged)}. Messages delivered: {self._messages().count()}."

    def _restored(self) -> str:
        spare, said = self._drill.spare, "The test workers and their scope were retired."
        if spare and self._players and self._players[2].row.credentials.exists():
            still_off = f"The spare {spare} is not restored yet. The sweep keeps trying."
            self._until(lambda: _target(spare).get().step == Step.OPEN, still_off, _MEND_SPARE, playing=False)
            _expect(not _is_disabled(spare), f"The spare {spare} is still disabled.", _MEND_SPARE)
            said += " The spare works again."
        if not self._went_well:
            return said
        ringing, closing = self._messages().filter(ringing=True), self._messages().filter(tone=Tone.RESOLVED)
        not_yet = "The alarms are not called off yet. The sweep keeps trying."
        self._until(lambda: not ringing.exists() and _all_delivered(closing), not_yet, MEND_CHANNEL, playing=False)
        return f"{said} Every alarm was called off."

    def _holds(self, player: Player) -> None:
        self._until(lambda: player.verdict() == Verdict.CLAIMED, "It never said that it had stopped.")
        _expect(player.act() is None, "Its guard admitted an action during the pause.")

    def _messages(self) -> QuerySet[Delivery]:
        name = rehearsal_of(self._drill.scope.name)
        return Delivery.objects.filter(scope__name=name, created_at__gte=self._drill.started_at)

    def _until(self, done: Callable[[], bool], why: str, mend: str = _MEND_SERVER, *, playing: bool = True) -> None:
        while not done():
            late = time.monotonic() > self._deadline
            if sweep_health().stalled or (late and not sweep_health().healthy):
                raise _Fell(f"{check_sweep()['detail']} {why if late or not playing else ''}".strip(), MEND_SWEEP)
            _expect(not late and not (playing and real_halt(self._drill.scope)), why, mend)
            time.sleep(_LOOK_SECONDS)


def _expect(holds: bool, why: str, mend: str = _MEND_SERVER) -> None:
    if not holds:
        raise _Fell(why, mend)


def _lend(spare: Spare, player: Player) -> None:
    """Should a real worker be given it after this look, it is shared, and a pause fences no shared credential."""
    try:
        check_unheld(spare)
        _expect(not _is_disabled(spare), f"The spare {spare} is already disabled, so it proves nothing.", "Enable it.")
        attach_credential(actor=SYSTEM, backend=spare.backend, ref=spare.ref, worker=player.row.pk)
    except Refusal as refusal:
        raise _Fell(f"The spare cannot be used: {refusal.message}", _MEND_SPARE) from None


def _is_disabled(spare: Spare) -> bool:
    try:
        return get_backend(spare.backend).read_back(spare.ref).disabled
    except BackendError as error:
        raise _Fell(f"The back end of the spare {spare} failed: {error}", _MEND_SPARE) from None


def _target(spare: Spare) -> QuerySet[Target]:
    return Target.objects.filter(backend=spare.backend, ref=spare.ref)


def _all_delivered(messages: QuerySet[Delivery]) -> bool:
    unsent = list(messages.filter(due_at__isnull=False))
    # An all-clear is dropped on purpose when a new alarm overtakes it.
    if dropped := messages.filter(due_at=None, delivered_at=None).exclude(tone=Tone.RESOLVED).first():
        raise _Fell(f"A message to {dropped.recipient} was dropped before it had been delivered.", MEND_CHANNEL)
    if dead := sorted({f"{each.recipient} is failing: {each.error}" for each in unsent if each.failures >= _FAILURES}):
        raise _Fell(some_of(dead, between="\n"), MEND_CHANNEL)
    return not unsent
