"""Granting and revoking roles."""

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import Form, name_field, scope_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.grants import grant_role, ownerless_scopes, revoke_grant, visible_grants
from fleetcontrol.scopes.models import Role
from fleetcontrol.validation.refusals import NotFound

ROLES = [
    (Role.AUDITOR, "Auditor: reads the board and the history"),
    (Role.RESPONDER, "Responder: reads, and pauses"),
    (Role.OWNER, "Owner: pauses, stops, resumes, and answers for workers"),
    (Role.ADMIN, "Admin: manages scopes, roles and tokens, and cannot pause"),
]


class GrantForm(Form):
    user = name_field("Username")
    role = forms.ChoiceField(choices=ROLES, widget=forms.RadioSelect)
    scope = scope_field("The role holds there and in every scope below.")


class LastOwnerForm(Form):
    """Its box is shown only once the domain has asked for it."""

    confirm = forms.BooleanField(required=False, label="Go ahead, and leave that scope without an owner")


@page
def roles(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    grants = visible_grants(authority).order_by("scope__name", "user__username", "role")
    ownerless = ownerless_scopes(authority)
    return render(request, "board/manage/roles.html", {"page": paged(request, grants), "ownerless": ownerless})


@form_page
def grant(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = GrantForm.of(request, initial={"user": request.GET.get("user")})
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            granted = grant_role(actor=authority.actor, **form.cleaned_data)
            messages.info(request, f"{granted.user.username} is now {granted.role} of '{granted.scope.name}'.")
            return redirect("board:roles")
    return form.page(request, "board/manage/grant.html")


@form_page
def revoke(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    if not (found := visible_grants(authority).filter(pk=id).first()):
        raise NotFound(f"No grant {id}. It may have been revoked.")
    form = LastOwnerForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            revoke_grant(actor=authority.actor, grant_id=id, **form.cleaned_data)
            messages.info(request, f"{found.user.username} is no longer {found.role} of '{found.scope.name}'.")
            return redirect("board:account" if found.user == authority.actor.user else "board:roles")
    return form.page(request, "board/manage/revoke_role.html", grant=found)
