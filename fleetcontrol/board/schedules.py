"""The pages that list, add and call off scheduled halts."""

from datetime import UTC, datetime
from typing import Any

from django import forms, template
from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template import RequestContext

from fleetcontrol.audit.chain import digest
from fleetcontrol.board.decisions import DecisionForm
from fleetcontrol.board.forms import Form, scope_field
from fleetcontrol.board.narrowing import OnlyForm
from fleetcontrol.board.pages import authority_of, form_page, page, paged
from fleetcontrol.epochs.models import Schedule, State
from fleetcontrol.epochs.schedules import add_schedule, cancel_schedule, find_schedule, visible_schedules
from fleetcontrol.reports.history import parse_zone, zones
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Invalid

register = template.Library()


def moment_in(zone: str, typed: str) -> datetime:
    """Refuses a time that the zone's clocks skip or show twice: a guess could halt a fleet an hour off."""
    name = parse_zone(zone)
    wall = _read(typed)
    first, second = (wall.replace(tzinfo=name, fold=fold).astimezone(UTC) for fold in (0, 1))
    said = f"{wall:%H:%M} on {wall:%Y-%m-%d}"
    if first > second:
        raise Invalid(f"There is no {said} in {name}: the clocks go forward past it.", field="effective_at")
    if first < second:
        raise Invalid(
            f"{said} comes twice in {name}, as the clocks go back. Choose the zone UTC, and {first:%Y-%m-%d %H:%M} "
            f"for the first or {second:%Y-%m-%d %H:%M} for the second.",
            field="effective_at",
        )
    return first


def _read(typed: str) -> datetime:
    try:
        wall = datetime.fromisoformat(typed.strip().upper())
    except ValueError:
        wall = None
    if wall is None or wall.tzinfo or ":" not in typed or not 1970 <= wall.year < 9000:
        raise Invalid("Use a date and a time with no offset, like 2026-11-03 18:00.", field="effective_at")
    return wall


class ScheduleForm(DecisionForm, OnlyForm):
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
    form.fields["zone"].widget.choices = [(name, name) for name in zones().values()]
    form.fields["zone"].widget.attrs["data-own-zone"] = not form.is_bound
    if form.is_valid():
        with form.catching_refusals():
            terms = {name: value for name, value in form.decision().items() if name not in OnlyForm.base_fields}
            terms["only"] = form.only()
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
