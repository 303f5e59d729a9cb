"""The list of records, and each one's incident report."""

import sys
from pathlib import Path
from typing import Any

from django.contrib.staticfiles import finders
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.http import content_disposition_header

from fleetcontrol.api.long_reads import long_read
from fleetcontrol.board.forms import Form, scope_field
from fleetcontrol.board.pages import PAGE_SIZE, page, paged
from fleetcontrol.epochs.history import visible_records
from fleetcontrol.reports.incident import Incident
from fleetcontrol.scopes.authority import Act, Authority

_STYLES = ("theme", "text", "layout", "tables", "status", "report")


class FilterForm(Form):
    scope = scope_field(required=False)


@page
def epochs(request: HttpRequest, authority: Authority) -> HttpResponse:
    scope = request.GET.get("scope", "").strip().lower()
    records = visible_records(authority, scope).select_related("in_force").order_by("-stop_epoch")
    form = FilterForm(initial={"scope": scope})
    form.offer_scopes(authority, Act.READ, blank="All scopes")
    return form.page(request, "board/epochs/list.html", page=paged(request, records))


@page
def epoch(request: HttpRequest, authority: Authority, number: int) -> HttpResponse:
    return render(request, "board/epochs/page.html", _report(request, authority, number, PAGE_SIZE))


@page
def download(request: HttpRequest, authority: Authority, number: int) -> HttpResponse:
    """One file with every row, which needs nothing from anywhere."""
    styles = "".join(Path(str(finders.find(f"board/{name}.css"))).read_text("utf-8") for name in _STYLES)
    with long_read():
        context = _report(request, authority, number, sys.maxsize) | {"standalone": True, "styles": styles}
        response = render(request, "board/epochs/file.html", context)
    response["Content-Disposition"] = str(content_disposition_header(True, f"fleetcontrol-epoch-{number}.html"))
    return response


def _report(request: HttpRequest, authority: Authority, number: int, size: int) -> dict[str, Any]:
    report = Incident(authority, number)
    lists = {
        "timeline": report.timeline,
        "workers": report.workers,
        "unattributed": report.unattributed(),
        "interruptions": report.interruptions(),
        "outcomes": report.outcomes,
        "deliveries": report.deliveries(),
        "fences": report.fences(),
        "credentials": report.credential_steps(),
    }
    pages = {name: paged(request, rows, size=size, parameter=name) for name, rows in lists.items()}
    return {"report": report, "record": report.record, **pages}
