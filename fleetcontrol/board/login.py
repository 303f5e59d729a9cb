"""Logging in: with a password and a code, by single sign-on, or through a one-time link."""

import json
from datetime import timedelta
from functools import partial
from typing import Any

from allauth.account import views
from allauth.account.adapter import get_adapter
from allauth.account.stages import LoginStageController
from allauth.account.utils import perform_login
from django import forms
from django.conf import settings
from django.contrib.auth import logout
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.crypto import constant_time_compare

from fleetcontrol.board.forms import VERBATIM, Form, name_field, password_field
from fleetcontrol.board.pages import open_page
from fleetcontrol.logins.sso import admit
from fleetcontrol.logins.throttle import Lane, Throttled
from fleetcontrol.logins.totp import has_totp, try_code
from fleetcontrol.logins.visitors import address_of, known_browser, set_private_cookie, take_pass
from fleetcontrol.notifications.messages import board_link
from fleetcontrol.scopes.invitations import Purpose, accept_invitation, find_invitation
from fleetcontrol.scopes.models import User
from fleetcontrol.settings.oidc import Oidc
from fleetcontrol.validation.refusals import Forbidden, Invalid, NotFound

_PATIENCE = timedelta(minutes=10)
_LONGEST_NEXT = 1000
# A provider that hangs holds no more threads than this.
_waiting = Lane(room=4, at_once=4)
_by_link = partial(open_page, methods=("GET",))


def code_field(help_text: str = "") -> forms.CharField:
    widget = forms.TextInput({"inputmode": "numeric", "autocomplete": "one-time-code"})
    return forms.CharField(label="Code", help_text=help_text, widget=widget)


class CodeForm(Form):
    code = code_field("From your authenticator app, or one of your recovery codes.")


class _LoginView(views.LoginView):  # type: ignore[misc]
    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        take_pass(request, response := super().get(request, *args, **kwargs))
        return response

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().post(request, *args, **kwargs)
        except Throttled as refusal:
            form = self.get_form_class()(request=request, initial={"login": request.POST["login"]})
            context = self.get_context_data(form=form, refusal=refusal)
            return self.render_to_response(context, status=429, headers={"Retry-After": str(refusal.seconds)})

    def get_context_data(self, **context: Any) -> Any:
        # At the public address, to which the provider sends the browser back with the cookie that it got there.
        return super().get_context_data(**context, sso_url=settings.OIDC and board_link("sso"))


login = open_page(_LoginView.as_view())


@open_page
def code(request: HttpRequest) -> Any:
    if (stage := LoginStageController.enter(request, "mfa_authenticate")) is None:
        return redirect("account_login")
    if "start_over" in request.POST:
        return stage.abort()
    form, user = CodeForm.of(request), stage.login.user
    if not (user.is_active and has_totp(user)):
        return stage.abort()
    if form.is_valid():
        with form.catching_refusals():
            if try_code(user, form.cleaned_data["code"], known_browser(request, user)):
                return stage.exit()
            form.add_error("code", "That code is wrong, or has been used.")
    return form.page(request, "account/code.html")


@_by_link
def start(request: HttpRequest) -> HttpResponse:
    """What the return needs is kept in a cookie, so that a stranger writes nothing to the database."""
    oidc, wanted = _oidc(), request.GET.get("next", "")
    from fleetcontrol.logins.provider import begin

    with _waiting.turn(address_of(request)):
        url, attempt = begin(oidc, board_link("sso-return"))
    safe = len(ascii(wanted)) <= _LONGEST_NEXT and get_adapter().is_safe_url(wanted)
    response, kept = HttpResponseRedirect(url), json.dumps({**attempt, "next": wanted if safe else None})
    set_private_cookie(response, _cookie(), kept, salt="sso", lifetime=_PATIENCE)
    return response


@_by_link
def come_back(request: HttpRequest) -> HttpResponse:
    oidc, attempt = _oidc(), _attempt(request)
    from fleetcontrol.logins.provider import finish

    if not (code := request.GET.get("code")):
        raise Forbidden(f"The provider did not log you in. It said: {request.GET.get('error', 'nothing')[:100]!r}.")
    with _waiting.turn(address_of(request)):
        claims, refresh_token = finish(oidc, board_link("sso-return"), attempt, code)
    user = admit(oidc, claims, refresh_token)
    logout(request)
    response: HttpResponse = perform_login(request, user, redirect_url=attempt["next"])
    # A moment and not an age, which each change to the session would renew.
    request.session.set_expiry(timezone.now() + timedelta(seconds=settings.SSO_SESSION_SECONDS))
    response.delete_cookie(_cookie(), settings.SESSION_COOKIE_PATH)
    return response


def _attempt(request: HttpRequest) -> Any:
    kept = request.get_signed_cookie(_cookie(), "", salt="sso", max_age=_PATIENCE)
    if not (kept and constant_time_compare((attempt := json.loads(kept))["state"], request.GET.get("state", ""))):
        raise Invalid("This login took too long, or was begun in another browser or tab. Start it again.")
    return attempt


def _oidc() -> Oidc:
    if settings.OIDC is None:
        raise NotFound("Single sign-on is not set up here.")
    return settings.OIDC


def _cookie() -> str:
    return settings.SESSION_COOKIE_NAME.replace("session", "sso")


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
