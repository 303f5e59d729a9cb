"""Pausing, stopping and resuming.

Each is confirmed on a page of its own that no refresh touches. So it needs no script, and the epoch that it sends as
seen is that of the record on the screen.
"""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.board.decision_forms import READY_REASONS, DecisionForm
from fleetcontrol.board.fencing.records import fenced_after_resume, fenced_by_stop
from fleetcontrol.board.pages import form_page
from fleetcontrol.board.reach import reach_of
from fleetcontrol.epochs import publishing
from fleetcontrol.epochs.models import LOCAL, InForce, Record, State
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.reconciliation import decisions
from fleetcontrol.reconciliation.tally import roster_under
from fleetcontrol.refusals import Conflict, Invalid
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.workers.roster import Roster

_VERBS = {"run": "resume", "pause": "pause", "stop": "stop"}


@form_page
def publish(request: HttpRequest, authority: Authority) -> HttpResponse:
    """The query names the `scope` and the `state`."""
    state = request.GET.get("state", "").strip().lower()
    if state not in State.values:
        raise Invalid("Choose Pause, Stop or Resume on a scope's page.")
    scope = authority.find(request.GET.get("scope", ""), Act.PAUSE if state == State.PAUSE else Act.DECIDE)
    form = DecisionForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            announce(request, _publish_once(authority.actor, form, scope=scope.name, state=state))
            return redirect("board:scope", scope.name)
    roster = roster_under(scope.name)
    standing = roster.standings[scope.pk]
    lifted = standing.own_record(LOCAL) if publishing.loosens(standing, state) else None
    if lifted and not authority.may(Act.DECIDE, scope.name):
        raise Conflict(f"'{scope.name}' is already stopped, which is stricter than a pause. Only an owner can ease it.")
    return form.page(
        request,
        f"board/decisions/{'ease' if lifted and state == State.PAUSE else _VERBS[state]}.html",
        scope=scope,
        policy=standing.policy,
        lifted=lifted,
        reach=reach_of(roster, lifted),
        fencing=_fencing(authority, roster, state, lifted),
        ready_reasons=READY_REASONS,
    )


@form_page
def pause_everything(request: HttpRequest, authority: Authority) -> HttpResponse:
    """Pause each of the highest scopes that the visitor may pause. One that is stopped stays stopped."""
    authority.require_somewhere(Act.PAUSE)
    tops = authority.tops(Act.PAUSE)
    form = DecisionForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            with write():
                stopped = [s.scope.name for s in standings_of(tops).values() if publishing.loosens(s, State.PAUSE)]
                pausing = [top for top in tops if top not in stopped]
                records = [_publish_once(authority.actor, form, scope=top, state="pause") for top in pausing]
            announce(request, *records)
            for name in stopped:
                messages.info(request, f"'{name}' was already stopped, and stays stopped.")
            return redirect("board:overview")
    reach = reach_of(roster_under(*tops))
    return form.page(request, "board/decisions/everything.html", tops=tops, reach=reach, ready_reasons=READY_REASONS)


def announce(request: HttpRequest, *records: Record) -> None:
    for record in records:
        messages.info(request, f"Published epoch {record.stop_epoch}: {_VERBS[record.state]} '{record.scope.name}'.")
    for warning in dict.fromkeys(warning for record in records for warning in record.warnings):
        messages.warning(request, warning)


def _fencing(authority: Authority, roster: Roster, state: str, lifted: Record | None) -> dict[str, Any]:
    if state == State.STOP:
        return fenced_by_stop(authority, roster)
    return fenced_after_resume(authority, roster, lifted) if lifted and state == State.RUN else {}


def _publish_once(actor: Actor, form: DecisionForm, **what: Any) -> Record:
    """A repeat gets the first click's record while that is in force. After that, the same form is a new decision."""
    decision = form.decision() | what
    key = form.cleaned_data["key"] or form.next_key
    with write():
        while True:
            key = digest([key, decision])
            record = decisions.publish(actor=actor, idempotency_key=key, **decision)
            if InForce.objects.filter(record=record).exists():
                return record
