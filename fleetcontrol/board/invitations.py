"""The page behind a one-time link."""

from typing import Any

from allauth.account.utils import perform_login
from django import forms
from django.contrib.auth import logout
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from fleetcontrol.board.forms import VERBATIM, Form, name_field, password_field
from fleetcontrol.board.pages import open_page
from fleetcontrol.refusals import NotFound
from fleetcontrol.scopes.invitations import Purpose, accept_invitation, find_invitation
from fleetcontrol.scopes.models import User


class NewPasswordForm(Form):
    password = password_field("New password", "new-password", "At least 8 characters, and not a common one.")
    again = password_field("New password, again", "new-password")

    def clean(self) -> dict[str, Any]:
        again = self.cleaned_data.pop("again", None)
        if again and again != self.cleaned_data.get("password", again):
            self.add_error("again", "The two passwords differ.")
        return self.cleaned_data


class FirstOwnerForm(NewPasswordForm):
    username = forms.CharField(
        help_text="Records name you by it.", widget=forms.TextInput(VERBATIM | {"autocomplete": "username"})
    )
    email = name_field("E-mail", required=False)
    field_order = ["username", "email"]


@open_page
def invitation(request: HttpRequest, secret: str) -> HttpResponse:
    try:
        found = find_invitation(secret)
    except NotFound:
        # The link in a terminal gets clicked a second time, to get back to the board.
        if request.user.is_authenticated and secret[-8:] == request.session.get("arrived_by"):
            return redirect("board:overview")
        raise
    if found.purpose == Purpose.LOG_IN:
        # A HEAD comes from something that checks links, and must not use this one up.
        return HttpResponse() if request.method == "HEAD" else _enter(request, secret, accept_invitation(secret=secret))
    form = (FirstOwnerForm if found.purpose == Purpose.FIRST_OWNER else NewPasswordForm).of(request)
    if form.is_valid():
        with form.catching_refusals():
            return _enter(request, secret, accept_invitation(secret=secret, **form.cleaned_data))
    return form.page(request, "board/invitation.html", invited=found.user)


def _enter(request: HttpRequest, secret: str, user: User) -> HttpResponse:
    logout(request)
    response: HttpResponse = perform_login(request, user)
    request.session["arrived_by"] = secret[-8:]
    return response
