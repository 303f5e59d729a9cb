"""One worker: its verdict and the grounds for it."""

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.audit.writing import write
from fleetcontrol.board.agents import about_agent
from fleetcontrol.board.fencing.worker import fencing_of, history_of
from fleetcontrol.board.forms import Form, reason_field
from fleetcontrol.board.pages import counting_page, form_page, paged
from fleetcontrol.board.vouching import warn_if_masked
from fleetcontrol.board.worker_table import Row
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.verdicts import vouching
from fleetcontrol.verdicts.swarms import swarms_of
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import judged, unaccounted, worst_first
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster, earliest_deadlines, find_worker, standing_for


class RetireForm(Form):
    seen_halt = forms.IntegerField(required=False, widget=forms.HiddenInput)
    reason = reason_field()


class TakeBackForm(Form):
    reason = reason_field()


@counting_page
def worker(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found = find_worker(authority, id)
    roster = Roster.of(found)
    standing = roster.standing_for(found)
    on_roster = judged(roster).filter(pk=id).first()
    below = roster_under(found.scope.name)
    children = paged(request, worst_first(judged(below).filter(parent=id)), size=20, parameter="children")
    parent = found.parent
    context = {
        "worker": found,
        "standing": standing,
        "row": on_roster and Row(on_roster, standing, roster),
        "deadlines": earliest_deadlines(roster, unaccounted(roster).filter(pk=id)),
        "now": roster.now,
        "parent": parent if parent and authority.may(Act.READ, parent.scope.name) else None,
        "below": swarms_of(below).below(id),
        "children": children,
        "child_rows": [Row(child, below.standing_for(child), below) for child in children.rows],
        "acks": paged(request, found.acks.order_by("-pk"), size=10, parameter="acks"),
        "attestations": found.attestations.order_by("-pk")[:20],
        "history": paged(request, history_of(authority, found), size=20),
        "agent": about_agent(found, roster) if found.is_agent else None,
        "fencing": fencing_of(request, authority, found, standing),
    }
    return render(request, "board/worker/page.html", context)


@form_page
def retire(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found = find_worker(authority, id, Act.RETIRE)
    form = RetireForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            with write():
                if _halt_epoch(found) not in (None, form.cleaned_data["seen_halt"]):
                    raise Conflict(
                        "A halt has begun since you looked, so retiring this worker now also vouches for it."
                    )
                vouching.retire(actor=authority.actor, worker=id, reason=form.cleaned_data["reason"])
            messages.info(request, f"{'Revoked the key of' if found.is_agent else 'Retired'} {found.worker_id}.")
            warn_if_masked(request, form.cleaned_data["reason"])
            return redirect("board:worker", id)
    vouching.note_shown(authority.actor, [found])
    return form.page(request, "board/worker/retire.html", worker=found, halt_epoch=_halt_epoch(found))


@form_page
def withdraw(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    """An admin takes back a row that was declared."""
    found = find_worker(authority, id, Act.ADMINISTER)
    form = Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            vouching.withdraw(actor=authority.actor, worker=id)
            messages.info(request, f"Withdrew {found.worker_id}.")
            return redirect("board:worker", id)
    return form.page(request, "board/worker/withdraw.html", worker=found)


@form_page
def take_back(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found = find_worker(authority, id, Act.DECIDE)
    form = TakeBackForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            vouching.take_back(actor=authority.actor, worker=id, **form.cleaned_data)
            messages.info(request, f"Nobody vouches for {found.worker_id} any more.")
            warn_if_masked(request, form.cleaned_data["reason"])
            return redirect("board:worker", id)
    return form.page(request, "board/worker/take_back.html", worker=found)


def _halt_epoch(row: Worker) -> int | None:
    halt = standing_for(row).halt
    return halt.epoch if halt else None
