"""What every page of the board has in common: a login, no caching, and refusals shown as pages."""

import logging
from collections.abc import Callable
from functools import wraps
from http import HTTPStatus
from typing import Any, Concatenate

from django.contrib.auth.views import redirect_to_login
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.template.loader import render_to_string
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from fleetcontrol.refusals import Refusal
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Authority

logger = logging.getLogger(__name__)
View = Callable[..., HttpResponseBase]
Page = Callable[Concatenate[HttpRequest, Authority, ...], HttpResponseBase]
_HEADINGS = {403: "You may not do that", 404: "Not found"}


def page(view: Page) -> View:
    """For a view that only reads. It is called with the request, the visitor's `Authority` and the route's values."""
    return open_page(_logged_in(view), methods=("GET", "HEAD"))


def form_page(view: Page) -> View:
    """As `page`, for a view that also takes a POST."""
    return open_page(_logged_in(view))


def open_page(view: View, methods: tuple[str, ...] = ("GET", "HEAD", "POST")) -> View:
    """For a view that needs no login."""

    @never_cache
    @require_http_methods(list(methods))
    @wraps(view)
    def answer(request: HttpRequest, **route: Any) -> HttpResponseBase:
        try:
            return view(request, **route)
        except Refusal as refusal:
            heading = _HEADINGS.get(refusal.status, "That did not work")
            context = {"heading": heading, "refusal": refusal}
            response = render(request, "board/refused.html", context, status=refusal.status)
            if refusal.status in (429, 503):
                response["Retry-After"] = "1"
            return response
        except (OperationalError, InterfaceError) as error:
            logger.warning("The database did not answer: %s", error)
            return HttpResponse(render_to_string("503.html"), status=503, headers={"Retry-After": "1"})

    return answer


def authority_of(request: HttpRequest) -> Authority | None:
    """The visitor's powers, for templates. None outside the pages that need a login."""
    return getattr(request, "authority", None)


def _logged_in(view: Page) -> View:
    @wraps(view)
    def answer(request: HttpRequest, **route: Any) -> HttpResponseBase:
        if not request.user.is_authenticated:
            # A refresh would follow a redirect, and take the login page for news.
            if "HX-Request" in request.headers:
                return HttpResponse(status=HTTPStatus.UNAUTHORIZED)
            return redirect_to_login(request.get_full_path())
        authority = request.authority = Authority(Actor.of_user(request.user))  # type: ignore[attr-defined]
        return view(request, authority, **route)

    return answer


@page
def pulse(request: HttpRequest, authority: Authority) -> HttpResponse:
    """What a page with nothing live of its own asks for: the banners, and proof that server and login are there."""
    return render(request, "board/base.html")
