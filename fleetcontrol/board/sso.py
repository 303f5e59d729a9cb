"""Single sign-on. It starts from a link, not a form, whose redirect the policy's `form-action` would block."""

import json
from datetime import timedelta
from functools import partial
from typing import Any

from allauth.account.adapter import get_adapter
from allauth.account.utils import perform_login
from django.conf import settings
from django.contrib.auth import logout
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.crypto import constant_time_compare

from fleetcontrol.board.pages import open_page
from fleetcontrol.links import board_link
from fleetcontrol.logins.identities import admit
from fleetcontrol.logins.lanes import Lane
from fleetcontrol.logins.visitors import address_of, set_private_cookie
from fleetcontrol.oidc_settings import Oidc
from fleetcontrol.refusals import Forbidden, Invalid, NotFound

_PATIENCE = timedelta(minutes=10)
_LONGEST_NEXT = 1000
# A provider that hangs holds no more threads than this.
_waiting = Lane(room=4, at_once=4)
_by_link = partial(open_page, methods=("GET",))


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
        claims = finish(oidc, board_link("sso-return"), attempt, code)
    user = admit(oidc, claims)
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
