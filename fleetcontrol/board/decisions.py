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
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.board.fencing.scope import fenced_after_resume, fenced_by_stop
from fleetcontrol.board.forms import VERBATIM, Form, ProseField, number_field, reason_field
from fleetcontrol.board.narrowing import decision_url, only_asked
from fleetcontrol.board.pages import form_page
from fleetcontrol.epochs import publishing
from fleetcontrol.epochs.counter import last_epoch, move_counter, workers_ahead
from fleetcontrol.epochs.models import LOCAL, MAX_EPOCH, Record, Resume, State
from fleetcontrol.epochs.only import WHOLE, Only
from fleetcontrol.epochs.standing import Standing, standings_of
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Conflict, Invalid
from fleetcontrol.verdicts import decisions
from fleetcontrol.verdicts.resumes import call_off, gist, open_resumes, takes_two_owners
from fleetcontrol.verdicts.tally import Tally, roster_under, tallies
from fleetcontrol.workers.misfits import warnings_about
from fleetcontrol.workers.models import TELLS_ACTIONS_APART, Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import Verdict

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


class ResumeForm(DecisionForm):
    spare_percent = number_field("Let only a share run, in percent", "From 1 to 99. The rest stay paused.")
    over_seconds = number_field("Or let them go in steps, over so many seconds", "Any new pause calls off the rest.")

    @property
    def has_care(self) -> bool:
        return bool(self.data.get("spare_percent") or self.data.get("over_seconds"))

    def decision(self) -> dict[str, Any]:
        given = super().decision()
        if (share := given["spare_percent"]) is not None and given["over_seconds"] is not None:
            raise Invalid("Give a share or a period, and not both.", field="over_seconds")
        for name in ("spare_percent", "over_seconds"):
            if given[name] is not None and given[name] < 1:
                raise Invalid("Use 1 or more, or leave this empty.", field=name)
        return given | ({"state": State.PAUSE.value} if share else {})


@dataclass(frozen=True)
class Reach:
    """Whom a decision is about. The rest says what lifting `lifted` would do, and what is still open in its halt."""

    roster: Roster
    workers: int
    scopes: int
    tally: Tally
    freed: int
    remaining: Sequence[Record]

    @property
    def still_halted(self) -> int:
        return self.workers - self.freed

    @property
    def contradicted(self) -> int:
        return self.tally.counts[Verdict.CONTRADICTED]

    @property
    def named(self) -> QuerySet[Worker]:
        return self.roster.workers().order_by("worker_id", "pk")[:10]

    @property
    def plain(self) -> int:
        """How many have not said that they can tell their actions apart."""
        return self.roster.workers().exclude(TELLS_ACTIONS_APART).count()


def reach_of(whole: Roster, record: Record | None = None, *, lifted: Record | None = None) -> Reach:
    """Of a `record` that is still to be published, or of lifting one that is in force."""
    roster = whole.part(lambda each: lifted in each.records) if lifted else whole.reached_by(record or Record())
    counts = list(roster.count(roster.workers()))
    return Reach(
        roster=roster,
        workers=sum(count for _, count in counts),
        scopes=len({standing.scope for standing, _ in counts}),
        tally=tallies(roster)[lifted.scope_id] if lifted else Tally(),
        freed=sum(count for standing, count in counts if not standing.halts_without(lifted)),
        remaining=[each for each in whole.in_force() if each != lifted],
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
    """The query names the `scope`, the `state`, and any `only`."""
    state = request.GET.get("state", "").strip().lower()
    if state not in State.values:
        raise Invalid("Choose Pause, Stop or Resume on a scope's page.")
    scope = authority.find(request.GET.get("scope", ""), Act.PAUSE if state == State.PAUSE else Act.DECIDE)
    only = only_asked(request, authority)
    form = (ResumeForm if state == State.RUN else DecisionForm).of(request)
    if form.is_valid():
        with form.catching_refusals():
            announce(request, _publish_once(authority.actor, form, scope=scope.name, state=state, only=only))
            return redirect("board:scope", scope.name)
    roster, record = roster_under(scope.name), publishing.draft(state=state, reason="A preview.", only=only)
    standing = roster.standings[scope.pk]
    lifted = own if record.loosens(own := standing.own_record(LOCAL, only)) else None
    if (
        lifted
        and form.is_bound
        and not form.data.get("seen_epoch")
        and (lifted.state, state) == (State.STOP, State.PAUSE)
    ):
        stopped = f"{lifted.stop_owner} stopped '{scope.name}' while your form was open."
        messages.warning(request, f"{stopped} That is stricter than your pause, so it stays stopped.")
        return redirect("board:scope", scope.name)
    if lifted and not authority.may(Act.DECIDE, scope.name):
        raise Conflict(f"'{scope.name}' is already stopped, which is stricter than a pause. Only an owner can ease it.")
    reach = reach_of(roster, record, lifted=lifted)
    fencing = fencing_after(authority, scope, reach.roster, record, lifted)
    return form.page(
        request,
        f"board/decisions/{'ease' if lifted and state == State.PAUSE else _VERBS[state]}.html",
        scope=scope,
        only=only,
        policy=standing.policy,
        lifted=lifted,
        stops_above=[each for each in standing.records if each.state == State.STOP and each != lifted],
        two_owners=lifted and takes_two_owners(lifted),
        reach=reach,
        misses=warnings_about(only, scope.name) if record.halts else [],
        stop_url=decision_url(scope.name, State.STOP, only),
        fencing=fencing,
        freed=reach.freed - fencing.get("not_freed", 0),
        ready_reasons=READY_REASONS,
    )


@form_page
def pause_everything(request: HttpRequest, authority: Authority) -> HttpResponse:
    """Pause each of the highest scopes that the visitor may pause, except those that need no new record."""
    authority.require_somewhere(Act.PAUSE)
    tops = authority.tops(Act.PAUSE)
    form = DecisionForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            with write():
                halted = [own for each in standings_of(tops).values() if (own := _settled_halt(each, authority.actor))]
                for resume in open_resumes().filter(lifts__in=halted):
                    call_off(actor=authority.actor, resume_id=resume.pk)
                pausing = [top for top in tops if top not in {own.scope.name for own in halted}]
                records = [_publish_once(authority.actor, form, scope=top, state="pause") for top in pausing]
            announce(request, *records)
            for own in halted:
                state = "stopped" if own.state == State.STOP else "paused"
                messages.info(request, f"'{own.scope.name}' was already {state}, and stays {state}.")
            return redirect("board:overview")
    reach = reach_of(roster_under(*tops))
    return form.page(request, "board/decisions/everything.html", tops=tops, reach=reach, ready_reasons=READY_REASONS)


def _settled_halt(standing: Standing, actor: Actor) -> Record | None:
    """The scope's stop, or this person's own pause. Anyone else's could be resumed unawares, so it gets a new one."""
    own = standing.own_record(LOCAL)
    if own is None or not own.halts:
        return None
    if own.state == State.STOP:
        return own
    return own if own.stop_owner == actor.name and not own.is_narrow else None


def announce(request: HttpRequest, *decided: Record | Resume) -> None:
    for each in decided:
        if isinstance(each, Resume):
            messages.info(request, f"Your decision to {gist(each)} is {each.get_status_display()}.")
        else:
            what = f"'{each.scope.name}', {each.extent}" if each.is_narrow else f"'{each.scope.name}'"
            messages.info(request, f"Published epoch {each.stop_epoch}: {_VERBS[each.state]} {what}.")
    for warning in dict.fromkeys(warning for each in decided for warning in each.warnings):
        messages.warning(request, warning)


def fencing_after(
    authority: Authority, scope: Scope, reached: Roster, record: Record, lifted: Record | None
) -> dict[str, Any]:
    if record.state == State.STOP:
        return fenced_by_stop(authority, reached, record.named, scope.name)
    return fenced_after_resume(authority, reached, lifted) if lifted and record.state == State.RUN else {}


def _publish_once(actor: Actor, form: DecisionForm, *, only: Only = WHOLE, **what: Any) -> Record | Resume:
    """A repeat gets the first click's answer while that stands. After that, the same form is a new decision."""
    decision = what | form.decision()
    key = form.cleaned_data["key"] or form.next_key
    before = last_epoch()
    while True:
        key = digest([key, decision, only.key])
        decided = decisions.publish(actor=actor, only=only, idempotency_key=key, **decision)
        if _stands(decided, before):
            return decided


def _stands(decided: Record | Resume, before: int) -> bool:
    if isinstance(decided, Resume):
        return decided.status != Resume.Status.CALLED_OFF
    return not Record.objects.filter(**decided.line, pk__gt=decided.pk, pk__lte=before).exists()
