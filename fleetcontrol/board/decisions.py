"""Pausing, stopping and resuming.

Each is confirmed on a page of its own that no refresh touches. So it needs no script, and the epoch that it sends as
seen is that of the record on the screen.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.board.fencing.scope import fenced_after_resume, fenced_by_stop
from fleetcontrol.board.forms import VERBATIM, Form, ProseField, number_field, reason_field
from fleetcontrol.board.pages import form_page
from fleetcontrol.epochs import publishing
from fleetcontrol.epochs.counter import last_epoch, move_counter, workers_ahead
from fleetcontrol.epochs.models import LOCAL, MAX_EPOCH, InForce, Record, Resume, State
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Conflict, Invalid
from fleetcontrol.verdicts import decisions
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import unaccounted
from fleetcontrol.workers.roster import Roster

READY_REASONS = ("Agents are misbehaving", "Provider incident", "Runaway cost", "Security concern")
_VERBS = {"run": "resume", "pause": "pause", "stop": "stop"}


class DecisionForm(Form):
    """`key` names one showing of the form, and `seen_epoch` the record that was shown with it."""

    key = forms.CharField(required=False, widget=forms.HiddenInput)
    seen_epoch = forms.IntegerField(required=False, min_value=0, max_value=MAX_EPOCH, widget=forms.HiddenInput)
    ready = forms.CharField(required=False, widget=forms.HiddenInput)
    reason = reason_field(help_text="Workers can read it, and it is kept for good.")
    decision_ref = ProseField(
        label="Ticket or incident", help_text="Such as INC-1207.", required=False, widget=forms.TextInput(VERBATIM)
    )
    ack_within_seconds = number_field("Acknowledge within, in seconds")
    escalate_after_seconds = number_field("Escalate after, in seconds")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["reason"].required = not self.data.get("ready")
        self.next_key = secrets.token_urlsafe(16)

    @property
    def has_options(self) -> bool:
        """Whether the folded part holds typing or an error, so must be open."""
        return any(self.data.get(name) for name in ("decision_ref", "ack_within_seconds", "escalate_after_seconds"))

    def decision(self) -> dict[str, Any]:
        """The arguments of `publish`, but for who, where and what."""
        given = dict(self.cleaned_data)
        del given["key"]
        given["reason"] = ": ".join(filter(None, (given.pop("ready"), given["reason"])))
        return given


@dataclass(frozen=True)
class Reach:
    """`freed` and `remaining` say what lifting `lifted` would do: the workers let go, and the records that stay."""

    workers: int
    scopes: int
    unaccounted: int
    freed: int
    remaining: Sequence[Record]

    @property
    def still_halted(self) -> int:
        return self.workers - self.freed


def reach_of(roster: Roster, lifted: Record | None = None) -> Reach:
    counts = list(roster.count(roster.workers()))
    return Reach(
        workers=sum(count for _, count in counts),
        scopes=len({standing.scope for standing, _ in counts}),
        unaccounted=unaccounted(roster).count() if lifted else 0,
        freed=sum(count for standing, count in counts if not standing.halts_without(lifted)),
        remaining=[record for record in roster.in_force() if record != lifted],
    )


class CounterForm(Form):
    reason = reason_field()
    past = number_field("Move past epoch", "Leave it empty to move past every worker above.")


@form_page
def counter(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    form = CounterForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            announce(request, move_counter(actor=authority.actor, **form.cleaned_data))
            return redirect("board:overview")
    return form.page(request, "board/counter.html", value=last_epoch(), ahead=workers_ahead(authority)[:100])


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
    lifted = own if Record(state=state).loosens(own := standing.own_record(LOCAL)) else None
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
                stopped = [
                    s.scope.name for s in standings_of(tops).values() if publishing.at_least_a_pause(s) == State.STOP
                ]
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
            if isinstance(record, Resume):
                raise Conflict("This takes a second owner.")
            if InForce.objects.filter(record=record).exists():
                return record
