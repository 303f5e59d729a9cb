"""Accounts. Nobody is given a password: each gets a one-time link, and chooses their own."""

from typing import Any
from urllib.parse import urljoin

from django import forms
from django.conf import settings
from django.contrib import messages
from django.db.models import Prefetch
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from fleetcontrol.audit.writing import write
from fleetcontrol.board.forms import Form, name_field, scope_field
from fleetcontrol.board.manage.roles import ROLES, LastOwnerForm
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.scopes.authority import Act, Authority, live_grants
from fleetcontrol.scopes.grants import find_user, grant_role
from fleetcontrol.scopes.invitations import LIFETIME, invite, open_invitations
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.people import add_user, remove_user, require_local


class PersonForm(Form):
    username = name_field("Username", "Records name them by it, and it cannot be changed.")
    email = name_field("E-mail", required=False)
    role = forms.ChoiceField(choices=[*ROLES, ("", "None for now")], widget=forms.RadioSelect, required=False)
    scope = scope_field("Where the role holds. A role needs one.", required=False)

    def clean(self) -> dict[str, Any]:
        if self.cleaned_data.get("scope") and not self.cleaned_data.get("role"):
            self.add_error("role", "Choose the role that they have in that scope.")
        if self.cleaned_data.get("role") and not self.cleaned_data.get("scope"):
            self.add_error("scope", "Choose the scope in which they have that role, or choose no role for now.")
        return self.cleaned_data


@page
def people(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    grants = Prefetch("grants", live_grants().order_by("scope__name", "role"))
    links = Prefetch("invitations", open_invitations())
    users = User.objects.filter(is_active=True).prefetch_related(grants, links).order_by("username")
    return render(request, "board/manage/people.html", {"page": paged(request, users)})


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    form = PersonForm.of(request)
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        actor, given = authority.actor, form.cleaned_data
        with form.catching_refusals():
            with write():
                user = add_user(actor=actor, username=given["username"], email=given["email"])
                if given["role"]:
                    grant_role(actor=actor, user=user.username, role=given["role"], scope=given["scope"])
                secret = invite(actor=actor, username=user.username)
            return _show_link(request, user, secret)
    return form.page(request, "board/manage/add_person.html")


@form_page
def new_link(request: HttpRequest, authority: Authority, username: str) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    person, form = find_user(username), Form.of(request)
    require_local(person)
    if form.is_valid():
        return _show_link(request, person, invite(actor=authority.actor, username=person.username))
    return form.page(request, "board/manage/new_link.html", person=person)


@form_page
def remove(request: HttpRequest, authority: Authority, username: str) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    person, form = find_user(username), LastOwnerForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            remove_user(actor=authority.actor, username=person.username, **form.cleaned_data)
            messages.info(request, f"Removed {person.username}.")
            return redirect("board:people")
    return form.page(request, "board/manage/remove_person.html", person=person)


def _show_link(request: HttpRequest, person: User, secret: str) -> HttpResponse:
    link = urljoin(settings.PUBLIC_URL or request.build_absolute_uri(), reverse("board:invitation", args=[secret]))
    return render(request, "board/manage/link.html", {"person": person, "link": link, "days": LIFETIME.days})
