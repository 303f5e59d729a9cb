"""Where allauth's login meets the throttle."""

from functools import partial
from typing import Any

from allauth.account.adapter import DefaultAccountAdapter
from django.http import HttpRequest, HttpResponse

from fleetcontrol.logins.passwords import try_password
from fleetcontrol.logins.visitors import remember_browser
from fleetcontrol.scopes.models import User


class Adapter(DefaultAccountAdapter):  # type: ignore[misc]
    def authenticate(self, request: HttpRequest, **credentials: Any) -> Any:
        return try_password(request, credentials["username"], partial(super().authenticate, request, **credentials))

    def post_login(self, request: HttpRequest, user: User, **options: Any) -> HttpResponse:
        """allauth calls it after the last step, so a password alone earns no cookie where a code is needed too."""
        response: HttpResponse = super().post_login(request, user, **options)
        remember_browser(response, user)
        return response
