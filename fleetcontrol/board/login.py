"""Logging in with a local account: a password and then, if it is on, a code."""

from typing import Any

from allauth.account import views
from allauth.account.stages import LoginStageController
from django import forms
from django.conf import settings
from django.http import HttpRequest
from django.shortcuts import redirect

from fleetcontrol.board.forms import Form
from fleetcontrol.board.pages import open_page
from fleetcontrol.links import board_link
from fleetcontrol.logins.guesses import Throttled
from fleetcontrol.logins.totp import try_code
from fleetcontrol.logins.visitors import known_browser, take_pass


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
    if not user.is_active:
        return stage.abort()
    if form.is_valid():
        with form.catching_refusals():
            if try_code(user, form.cleaned_data["code"], known_browser(request, user)):
                return stage.exit()
            form.add_error("code", "That code is wrong, or has been used.")
    return form.page(request, "account/code.html")
