"""Starting, following and planning drills."""

from datetime import UTC

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import VERBATIM, Form, name_field, number_field
from fleetcontrol.board.pages import form_page, page
from fleetcontrol.drills import schedules, spares
from fleetcontrol.drills.models import Kind
from fleetcontrol.drills.starting import find_drill, start_drill
from fleetcontrol.fencing.credentials import usable_backends
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.reports.history import parse_span
from fleetcontrol.scopes.authority import Act, Authority


class RollCallForm(Form):
    ack_within_seconds = number_field("Seconds to wait for answers", "Leave it empty to wait as long as a halt would.")


class ScheduleForm(Form):
    kind = forms.ChoiceField(label="Drill", choices=[(kind.value, kind.label.capitalize()) for kind in Kind])
    every_days = forms.IntegerField(
        label="Days between drills", initial=7, widget=forms.TextInput({"inputmode": "numeric"})
    )
    first_at = forms.CharField(
        label="First drill, in UTC",
        help_text="Like 2027-01-05 14:00. Later ones keep that time of day. Leave it empty to count from now.",
        required=False,
        widget=forms.TextInput(VERBATIM),
    )


class SpareForm(Form):
    backend = forms.CharField(label="Back end", widget=forms.Select)
    ref = name_field("Reference", "What the back end knows it by, such as a user's name. Never the secret.")


@page
def drill(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    return render(request, "board/drills/page.html", {"drill": find_drill(authority, id)})


@form_page
def rehearse(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope, form = authority.find(name, Act.DRILL), Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            return redirect("board:drill", start_drill(actor=authority.actor, scope=name, kind=Kind.REHEARSAL).pk)
    paged = next(iter(Directory().ladder(scope.name).values()), [])
    return form.page(request, "board/drills/rehearse.html", scope=scope, paged=paged, spare=spares.spare_for(scope))


@form_page
def roll_call(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope, form = authority.find(name, Act.DRILL), RollCallForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            started = start_drill(actor=authority.actor, scope=name, kind=Kind.ROLL_CALL, **form.cleaned_data)
            return redirect("board:drill", started.pk)
    return form.page(request, "board/drills/roll_call.html", scope=scope)


@form_page
def schedule(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope, form = authority.find(name, Act.DRILL), ScheduleForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            typed = form.cleaned_data.pop("first_at")
            first_at = parse_span(typed, UTC, field="first_at")[0] if typed else None
            schedules.schedule_drill(actor=authority.actor, scope=name, first_at=first_at, **form.cleaned_data)
            messages.info(request, "The drill is scheduled.")
            return redirect("board:readiness", scope.name)
    return form.page(request, "board/drills/schedule.html", scope=scope)


@form_page
def unschedule(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = schedules.find_schedule(authority, id), Form.of(request)
    if form.is_valid():
        schedules.unschedule_drill(actor=authority.actor, schedule_id=id)
        messages.info(request, "The schedule has ended.")
        return redirect("board:readiness", found.scope.name)
    return form.page(request, "board/drills/unschedule.html", scope=found.scope, schedule=found)


@form_page
def set_spare(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope, form = authority.find(name, Act.ADMINISTER), SpareForm.of(request)
    backends = usable_backends(authority, scope.name)
    form.fields["backend"].widget.choices = [(each, each) for each in backends]
    if form.is_valid():
        with form.catching_refusals():
            spares.set_spare(actor=authority.actor, scope=name, **form.cleaned_data)
            messages.info(request, "The spare is set.")
            return redirect("board:readiness", scope.name)
    return form.page(request, "board/drills/set_spare.html", scope=scope, backends=backends)


@form_page
def remove_spare(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = spares.find_spare(authority, id), Form.of(request)
    if form.is_valid():
        spares.remove_spare(actor=authority.actor, spare_id=id)
        messages.info(request, "The spare is removed.")
        return redirect("board:readiness", found.scope.name)
    return form.page(request, "board/drills/remove_spare.html", scope=found.scope, spare=found)
