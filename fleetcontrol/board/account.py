"""The visitor's own account: e-mail, password, tokens and two-step login."""

from typing import Any

from allauth.mfa.adapter import get_adapter
from django import forms
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.safestring import mark_safe

from fleetcontrol.board.forms import Form, name_field, password_field
from fleetcontrol.board.login import NewPasswordForm, code_field
from fleetcontrol.board.manage.tokens import expiry_field, server_url
from fleetcontrol.board.pages import form_page, page
from fleetcontrol.logins.passwords import is_own_password
from fleetcontrol.logins.totp import (
    disable_totp,
    enable_totp,
    has_totp,
    new_totp_secret,
    recovery_codes_left,
    replace_recovery_codes,
)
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


class EnableForm(CurrentPasswordForm):
    secret = forms.RegexField(r"\A[A-Z2-7]{32}\Z", widget=forms.HiddenInput)
    code = code_field("The six digits that the app shows now.")
    field_order = ["code"]


class ChangeForm(CurrentPasswordForm):
    action = forms.ChoiceField(
        label="What to do",
        widget=forms.RadioSelect,
        choices=[("codes", "Replace the recovery codes"), ("off", "Turn two-step login off")],
    )
    field_order = ["action"]


@form_page
def two_step(request: HttpRequest, authority: Authority) -> HttpResponse:
    require_local(user := own_user(authority))
    return _change(request, authority) if has_totp(user) else _enable(request, authority)


def _enable(request: HttpRequest, authority: Authority) -> HttpResponse:
    form, secret = EnableForm.of(request, user=own_user(authority)), new_totp_secret()
    if form.is_valid():
        given = form.cleaned_data
        with form.catching_refusals():
            return _show(request, enable_totp(actor=authority.actor, secret=given["secret"], code=given["code"]))
    # After a mistake, the app already has the first one.
    secret = form.cleaned_data.get("secret", secret) if form.is_bound else secret
    link = get_adapter().build_totp_url(own_user(authority), secret)
    drawing = get_adapter().build_totp_svg(link)
    picture = mark_safe(drawing[drawing.index("<svg") :])
    return form.page(request, "board/account/two_step_on.html", secret=secret, link=link, picture=picture)


def _change(request: HttpRequest, authority: Authority) -> HttpResponse:
    form = ChangeForm.of(request, user=own_user(authority))
    if form.is_valid():
        with form.catching_refusals():
            if form.cleaned_data["action"] == "codes":
                return _show(request, replace_recovery_codes(actor=authority.actor))
            disable_totp(actor=authority.actor, username=authority.actor.name)
            messages.info(request, "Turned two-step login off.")
            return redirect("board:account")
    return form.page(request, "board/account/two_step.html", left=recovery_codes_left(own_user(authority)))


def _show(request: HttpRequest, codes: list[str]) -> HttpResponse:
    return render(request, "board/account/recovery_codes.html", {"secret": "\n".join(codes)})
