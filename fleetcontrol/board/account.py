"""The visitor's own account."""

from typing import Any

from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import Form, name_field, password_field
from fleetcontrol.board.invitations import NewPasswordForm
from fleetcontrol.board.manage.tokens import expiry_field, server_url
from fleetcontrol.board.pages import form_page, page
from fleetcontrol.logins.passwords import is_own_password
from fleetcontrol.logins.totp import has_totp
from fleetcontrol.logins.visitors import remember_browser
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.people import change_email, change_password, hash_password, require_local
from fleetcontrol.scopes.tokens import SSO_LIFETIME, add_user_token, visible_tokens


class EmailForm(Form):
    email = name_field("E-mail", "Leave it empty to have none.", required=False)


class OwnTokenForm(Form):
    name = name_field("Name", "What will use it, such as 'cost monitor'.", required=False)
    expires_at = expiry_field()


class CurrentPasswordForm(Form):
    current = password_field("Current password", "current-password")

    def __init__(self, *args: Any, user: User, **options: Any) -> None:
        super().__init__(*args, **options)
        self.user = user
        if not user.has_usable_password():
            del self.fields["current"]

    def clean_current(self) -> None:
        with self.catching_refusals():
            if not is_own_password(self.user, self.cleaned_data["current"]):
                self.add_error("current", "That is not your current password.")


class ChangePasswordForm(CurrentPasswordForm, NewPasswordForm):
    field_order = ["current"]


@page
def account(request: HttpRequest, authority: Authority) -> HttpResponse:
    tokens = visible_tokens(authority).filter(user=own_user(authority)).order_by("-pk")
    context = {"grants": authority.grants, "tokens": tokens, "has_totp": has_totp(own_user(authority))}
    return render(request, "board/account/page.html", context)


@form_page
def email(request: HttpRequest, authority: Authority) -> HttpResponse:
    form = EmailForm.of(request, initial={"email": own_user(authority).email})
    if form.is_valid():
        with form.catching_refusals():
            change_email(actor=authority.actor, username=authority.actor.name, **form.cleaned_data)
            messages.info(request, "Saved your e-mail address.")
            return redirect("board:account")
    return form.page(request, "board/account/email.html")


@form_page
def password(request: HttpRequest, authority: Authority) -> HttpResponse:
    require_local(own_user(authority))
    form = ChangePasswordForm.of(request, user=own_user(authority))
    if form.is_valid():
        with form.catching_refusals():
            hashed = hash_password(form.cleaned_data["password"])
            user = change_password(actor=authority.actor, username=authority.actor.name, password_hash=hashed)
            update_session_auth_hash(request, user)
            messages.info(request, "Changed your password, and logged you out everywhere else.")
            remember_browser(response := redirect("board:account"), user)
            return response
    return form.page(request, "board/account/password.html")


@form_page
def add_token(request: HttpRequest, authority: Authority) -> HttpResponse:
    form = OwnTokenForm.of(request)
    if own_user(authority).sso_id:
        limit = SSO_LIFETIME.days
        form.fields["expires_at"] = expiry_field("As late as it can", f"With single sign-on, in {limit} days at most.")
    if form.is_valid():
        with form.catching_refusals():
            token, secret = add_user_token(actor=authority.actor, user=own_user(authority), **form.cleaned_data)
            context = {"token": token, "secret": secret, "url": server_url(request)}
            return render(request, "board/account/token_issued.html", context)
    return form.page(request, "board/account/add_token.html")


def own_user(authority: Authority) -> User:
    assert authority.actor.user
    return authority.actor.user
