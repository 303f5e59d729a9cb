"""Halts that are to come."""

from typing import Any

from django import forms, template
from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template import RequestContext

from fleetcontrol.audit.chain import digest
from fleetcontrol.board.decision_forms import DecisionForm
from fleetcontrol.board.forms import Form, scope_field
from fleetcontrol.board.local_time import moment_in, zone_names
from fleetcontrol.board.pages import authority_of, form_page, page
from fleetcontrol.board.paging import paged
from fleetcontrol.epochs.models import Schedule, State
from fleetcontrol.epochs.schedules import add_schedule, cancel_schedule, find_schedule, visible_schedules
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority

register = template.Library()


class ScheduleForm(DecisionForm):
    scope = scope_field()
    state = forms.ChoiceField(
        label="What",
        initial=State.PAUSE,
        widget=forms.RadioSelect,
        choices=[
            (State.PAUSE, "Pause: workers start nothing new"),
            (State.STOP, "Stop: work in flight is cancelled too, and credentials are fenced"),
        ],
    )
    effective_at = forms.CharField(label="When", widget=forms.TextInput({"type": "datetime-local"}))
    zone = forms.CharField(
        label="Time zone",
        initial="UTC",
        help_text="The time above is read on this zone's clocks.",
        widget=forms.Select,
    )


@register.simple_tag(takes_context=True)
def coming_schedules(context: RequestContext, scope: str = "") -> list[Schedule]:
    authority = authority_of(context.request)
    return list(_coming(visible_schedules(authority, scope))[:3]) if authority else []


@page
def schedules(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    rows = visible_schedules(authority)
    context = {
        "coming": paged(request, _coming(rows)),
        "past": paged(request, rows.exclude(status=Schedule.Status.PENDING).order_by("-pk"), size=20, parameter="past"),
        "may_add": bool(authority.tops(Act.DECIDE)),
    }
    return render(request, "board/schedules/page.html", context)


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.DECIDE)
    form = ScheduleForm.of(request, initial={"scope": request.GET.get("scope")})
    form.offer_scopes(authority, Act.DECIDE)
    form.fields["zone"].widget.choices = [(name, name) for name in zone_names()]
    form.fields["zone"].widget.attrs["data-own-zone"] = not form.is_bound
    if form.is_valid():
        with form.catching_refusals():
            terms = form.decision()
            del terms["seen_epoch"]
            terms["effective_at"] = moment_in(terms.pop("zone"), terms["effective_at"])
            order = _order_once(authority.actor, form.cleaned_data["key"], terms)
            messages.info(request, f"Scheduled a {order.state} of {order.scope.name}.")
            for warning in order.warnings:
                messages.warning(request, warning)
            return redirect("board:schedules")
    return form.page(request, "board/schedules/add.html")


@form_page
def cancel(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    order, form = find_schedule(authority, id), Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            cancel_schedule(actor=authority.actor, schedule_id=id)
            messages.info(request, f"Called off the {order.state} of {order.scope.name}.")
            return redirect("board:schedules")
    return form.page(request, "board/schedules/cancel.html", order=order)


def _order_once(actor: Actor, key: str, terms: dict[str, Any]) -> Schedule:
    """A repeat gets the first click's order, unless that has been called off: then it is a new one."""
    while (order := add_schedule(actor=actor, idempotency_key=key, **terms)).status == Schedule.Status.CANCELLED:
        key = digest(key)
    return order


def _coming(rows: QuerySet[Schedule]) -> QuerySet[Schedule]:
    return rows.filter(status=Schedule.Status.PENDING).order_by("effective_at", "pk")
