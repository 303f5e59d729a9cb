"""What every page of the board has in common: a login, no caching, refusals, the side bar and paging."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from http import HTTPStatus
from typing import Any, Concatenate

from django.contrib.auth.views import redirect_to_login
from django.core.paginator import Paginator
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from fleetcontrol.audit.writing import snapshot
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Refusal

logger = logging.getLogger(__name__)

View = Callable[..., HttpResponseBase]
Page = Callable[Concatenate[HttpRequest, Authority, ...], HttpResponseBase]
_HEADINGS = {403: "You may not do that", 404: "Not found"}
PAGE_SIZE = 50


def page(view: Page) -> View:
    """For a view that only reads. It is called with the request, the visitor's `Authority` and the route's values."""
    return open_page(_logged_in(view), methods=("GET", "HEAD"))


def counting_page(view: Page) -> View:
    """As `page`, for one whose counts and rows must agree: all of it is read at one moment."""
    return page(snapshot()(view))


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


@dataclass(frozen=True)
class Entry:
    """Shown to those who may do `act` somewhere, or on the root. It is current on its page and those below it."""

    section: str
    label: str
    route: str
    icon: str
    act: Act | None = Act.READ
    on_root: bool = False

    def is_for(self, authority: Authority) -> bool:
        if self.act is None:
            return True
        return authority.may(self.act, ROOT) if self.on_root else bool(authority.tops(self.act))


DAILY, SET_UP = "Fleet", "Set up"
ENTRIES = [
    Entry(DAILY, "Overview", "board:overview", "tree", act=None),
    Entry(DAILY, "Agents", "board:agents", "held"),
    Entry(DAILY, "Interruptions", "board:interruptions", "cut"),
    Entry(DAILY, "Schedules", "board:schedules", "waiting"),
    Entry(DAILY, "Epochs", "board:epochs", "history"),
    Entry(DAILY, "History", "board:history", "ledger"),
    Entry(SET_UP, "Scopes", "board:scopes", "folder", Act.ADMINISTER),
    Entry(SET_UP, "People", "board:people", "person", Act.ADMINISTER, on_root=True),
    Entry(SET_UP, "Roles", "board:roles", "shield", Act.ADMINISTER),
    Entry(SET_UP, "Tokens", "board:tokens", "key", Act.ADMINISTER),
    Entry(SET_UP, "Channels", "board:channels", "bell"),
    Entry(SET_UP, "Tripwires", "board:tripwires", "limit"),
    Entry(SET_UP, "Credentials", "board:credentials", "fenced", Act.ADMINISTER),
    Entry(SET_UP, "Upstreams", "board:upstreams", "link"),
    Entry(SET_UP, "Destinations", "board:destinations", "link", Act.ADMINISTER, on_root=True),
    Entry(SET_UP, "API reference", "board:reference", "code", act=None),
]


def entries_for(request: HttpRequest, authority: Authority) -> dict[str, Any]:
    """The `daily` entries, and those for `set_up`, whose menu `is_open` on any of its pages."""
    links = [(entry, reverse(entry.route)) for entry in ENTRIES if entry.is_for(authority)]
    shown = [
        {**vars(entry), "url": url, "current": request.path == url or request.path.startswith(f"{url}/")}
        for entry, url in links
    ]
    daily, set_up = ([each for each in shown if each["section"] == section] for section in (DAILY, SET_UP))
    return {"daily": daily, "set_up": set_up, "is_open": any(each["current"] for each in set_up)}


@dataclass(frozen=True)
class Paged:
    rows: list[Any]
    first: int
    last: int
    total: int
    previous: str | None
    next: str | None


def paged(request: HttpRequest, rows: Any, *, size: int = PAGE_SIZE, parameter: str = "page") -> Paged:
    """A number past the end gives the last page, since a live list shrinks under its reader."""
    found = Paginator(rows, size).get_page(request.GET.get(parameter))

    def link(number: int) -> str:
        query = request.GET.copy()
        query[parameter] = str(number)
        return f"?{query.urlencode()}"

    return Paged(
        rows=list(found),
        first=found.start_index(),
        last=found.end_index(),
        total=found.paginator.count,
        previous=link(found.number - 1) if found.has_previous() else None,
        next=link(found.number + 1) if found.has_next() else None,
    )
