"""Adding scopes, changing their settings and retiring them."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import Form, name_field, number_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.epochs.standing import standing_of, standings_under
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.policy import SETTINGS, own_settings, policy_of
from fleetcontrol.scopes.tree import add_scope, change_settings


class ScopeForm(Form):
    name = name_field("Name", "Such as fleet:research/crawlers. Missing scopes above it are added too.")


class SettingsForm(Form):
    ack_within_seconds = number_field("Acknowledge within, in seconds", "After this, a halted worker is overdue.")
    escalate_after_seconds = number_field("Escalate after, in seconds", "The second deadline of a halt.")
    lease_seconds = number_field("Lease, in seconds", "A worker that hears nothing for this long stops acting.")
    forget_after_seconds = number_field(
        "Forget after, in seconds", "Outside a halt, a worker that is silent for this long leaves the roster."
    )
    fencing = forms.TypedChoiceField(
        required=False,
        empty_value=None,
        choices=[("", "Inherit"), ("auto", "Automatic"), ("manual", "By hand")],
        help_text="Whether credentials are taken away without an owner's click.",
    )
    owners_to_resume = number_field("Owners to resume", "1, or 2 for a second owner to approve any loosening.")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for field in self.fields.values():
            field.show_hidden_initial = True

    def changes(self) -> dict[str, Any]:
        """What differs from the form as it was shown. The rest may have been saved anew since then."""
        return {name: self.cleaned_data[name] for name in self.changed_data}

    def show_inherited(self, above: Sequence[Scope]) -> None:
        inherited = policy_of(above)
        for name in SETTINGS:
            source = next((scope.name for scope in reversed(above) if getattr(scope, name) is not None), None)
            origin = f"from {source}" if source else "the default"
            self.fields[
                name
            ].help_text = f"{self.fields[name].help_text} Inherits {getattr(inherited, name)}, {origin}."
            if name != "fencing":
                self.fields[name].widget.attrs["placeholder"] = getattr(inherited, name)


@page
def scopes(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    live = [each for each in standings_under(*authority.tops(Act.ADMINISTER)).values() if not each.scope.retired_at]
    return render(request, "board/manage/scopes.html", {"page": paged(request, live)})


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    top = authority.tops(Act.ADMINISTER)[0]
    form = ScopeForm.of(request, initial={"name": "" if top == ROOT else f"{top}/"})
    if form.is_valid():
        with form.catching_refusals():
            scope = add_scope(actor=authority.actor, **form.cleaned_data)
            messages.info(request, f"Added '{scope.name}'.")
            return redirect("board:scope", scope.name)
    return form.page(request, "board/manage/add_scope.html")


@form_page
def settings(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope = authority.find(name, Act.ADMINISTER)
    form = SettingsForm.of(request, initial=own_settings(scope))
    form.show_inherited(standing_of(scope).chain[:-1])
    if form.is_valid():
        with form.catching_refusals():
            change_settings(actor=authority.actor, scope=scope.name, settings=form.changes())
            messages.info(request, f"Saved the settings of '{scope.name}'.")
            return redirect("board:scopes")
    return form.page(request, "board/manage/settings.html", scope=scope)


@form_page
def retire(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope = authority.find(name, Act.ADMINISTER)
    form = Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            retire_scope(actor=authority.actor, scope=scope.name)
            messages.info(request, f"Retired '{scope.name}'.")
            return redirect("board:overview")
    return form.page(request, "board/manage/retire_scope.html", scope=scope)
