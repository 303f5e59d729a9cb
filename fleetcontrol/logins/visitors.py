"""Telling apart those who try to log in: by a cookie from an earlier login, or else by address."""

import re
import secrets
from contextlib import suppress
from datetime import timedelta
from ipaddress import IPv6Address, ip_address, ip_network

from django.conf import settings
from django.core.signing import BadSignature, TimestampSigner
from django.http import HttpRequest, HttpResponseBase

from fleetcontrol.notifications.messages import board_link
from fleetcontrol.scopes.models import User

_REMEMBERED = timedelta(days=365)
PASS_LIFETIME = timedelta(days=1)


def remember_browser(response: HttpResponseBase, user: User) -> None:
    """The cookie is no login. It gives its browser an allowance of guesses that nobody else can use up."""
    set_private_cookie(response, _name(user), secrets.token_urlsafe(16), salt=_salt(user), lifetime=_REMEMBERED)


def pass_link(user: User) -> str:
    """A link to the login page that makes a browser known. All that open it share one allowance."""
    return f"{board_link('account_login')}?for={_pass_signer(user).sign(str(user.pk))}"


def take_pass(request: HttpRequest, response: HttpResponseBase) -> None:
    signed = request.GET.get("for", "")
    with suppress(BadSignature):
        if (found := re.match("[0-9]{1,9}", signed)) and (user := User.objects.filter(pk=found[0]).first()):
            _pass_signer(user).unsign(signed, PASS_LIFETIME)
            if not known_browser(request, user):
                set_private_cookie(response, _name(user), signed, salt=_salt(user), lifetime=PASS_LIFETIME)


def known_browser(request: HttpRequest, user: User) -> str:
    """Its name if it has logged in with this user's present password, and otherwise empty."""
    return request.get_signed_cookie(_name(user), "", salt=_salt(user), max_age=_REMEMBERED) or ""


def set_private_cookie(response: HttpResponseBase, name: str, value: str, *, salt: str, lifetime: timedelta) -> None:
    secure, path = settings.SESSION_COOKIE_SECURE, settings.SESSION_COOKIE_PATH
    response.set_signed_cookie(
        name, value, salt, max_age=lifetime, secure=secure, path=path, httponly=True, samesite="Lax"
    )


def address_of(request: HttpRequest) -> str:
    """The nearest public address, since those between are proxies; with none, the one that the proxy saw.

    It only divides an account's allowance among strangers, so one who forges it gains no guess beyond that.
    """
    hops = []
    for typed in [request.META.get("REMOTE_ADDR", ""), *request.headers.get("X-Forwarded-For", "").split(",")[:-9:-1]]:
        with suppress(ValueError):
            hop = ip_address(typed.strip())
            hops.append((hop.ipv4_mapped or hop) if isinstance(hop, IPv6Address) else hop)
    if not hops:
        return ""
    found = next((hop for hop in hops if hop.is_global), hops[:2][-1])
    # One subscriber has a whole /64.
    return str(ip_network((int(found), 64), strict=False) if found.version == 6 and found.is_global else found)


def _name(user: User) -> str:
    return f"{settings.SESSION_COOKIE_NAME.replace('session', 'browser')}-{user.pk}"


def _salt(user: User) -> str:
    return user.get_session_auth_hash()


def _pass_signer(user: User) -> TimestampSigner:
    return TimestampSigner(sep=".", salt=f"pass:{_salt(user)}")
