"""Turning two-step login on and off for the visitor's own account."""

from allauth.mfa.adapter import get_adapter
from allauth.mfa.totp.internal.auth import generate_totp_secret
from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.safestring import mark_safe

from fleetcontrol.board.account import CurrentPasswordForm, own_user
from fleetcontrol.board.login import code_field
from fleetcontrol.board.pages import form_page
from fleetcontrol.logins.totp import disable_totp, enable_totp, has_totp, recovery_codes_left, replace_recovery_codes
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.people import require_local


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
    form, secret = EnableForm.of(request, user=own_user(authority)), generate_totp_secret()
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
