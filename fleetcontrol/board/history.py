"""The history across scopes: searched, exported, asked about a time, and verified. Each address can be shared."""

from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from fleetcontrol.api.long_reads import export_response, long_read
from fleetcontrol.board.forms import VERBATIM, Form, name_field, scope_field
from fleetcontrol.board.pages import PAGE_SIZE, page
from fleetcontrol.epochs.models import MAX_EPOCH
from fleetcontrol.reports import verify_database
from fleetcontrol.reports.exports import FORMATS
from fleetcontrol.reports.history import Search, parse_span, parse_zone, search, zones
from fleetcontrol.reports.history import in_force as in_force_at
from fleetcontrol.reports.verify_chain import Checkpoint
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import tree_order
from fleetcontrol.validation.refusals import Invalid

_STATES = [("", "Any entry"), ("pause", "Pauses"), ("stop", "Stops"), ("run", "Resumes")]


def _time_field(label: str, example: str, help_text: str = "") -> forms.CharField:
    widget = forms.TextInput(VERBATIM | {"placeholder": example})
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


class ZonedForm(Form):
    """Read from the address. Its times are in the zone that it names, so the address means the same to everyone."""

    scope = scope_field(required=False)
    zone = forms.CharField(label="Time zone", required=False, widget=forms.Select)

    def __init__(self, request: HttpRequest, authority: Authority, *, blank: str) -> None:
        authority.require_somewhere(Act.READ)
        typed = {name: value.strip() for name, value in request.GET.dict().items()}
        typed |= {name: typed.get(name, "").lower().removesuffix("/") for name in ("scope", "state")}
        zone = typed.get("zone") or "UTC"
        super().__init__(typed | {"zone": zones().get(zone.lower(), zone)})
        # Retired scopes too, since their history stays.
        names = sorted(Scope.objects.filter(authority.within()).values_list("name", flat=True), key=tree_order)
        self.fields["scope"].widget.choices = [("", blank), *((name, name) for name in names)]
        self.fields["zone"].widget.choices = [(name, name) for name in zones().values()]
        # Pages show times in the reader's zone, so a new search reads them in it too.
        self.fields["zone"].widget.attrs["data-own-zone"] = not any(map(typed.get, ("zone", "since", "until", "at")))


class SearchForm(ZonedForm):
    person = name_field("Person", required=False)
    state = forms.CharField(label="Decision", required=False, widget=forms.Select(choices=_STATES))
    worker = name_field("Worker", required=False)
    text = name_field("Text", required=False)
    since = _time_field("From", "YYYY-MM-DD hh:mm")
    until = _time_field("To", "YYYY-MM-DD hh:mm")
    before = forms.IntegerField(required=False, min_value=1, max_value=MAX_EPOCH, widget=forms.HiddenInput)
    field_order = ("scope", "person", "state", "worker", "text", "since", "until", "zone")

    def wanted(self) -> Search:
        return Search.in_zone(**{name: self.cleaned_data[name] for name in self.field_order})


class InForceForm(ZonedForm):
    at = _time_field("Time", "YYYY-MM-DD hh:mm:ss", "Empty means the present.")
    field_order = ("scope", "at", "zone")


class VerifyForm(Form):
    checkpoint = name_field(
        "Checkpoint", "From a notification, a report or an earlier verification: entry:hash.", required=False
    )


@page
def history(request: HttpRequest, authority: Authority) -> HttpResponse:
    form, context = SearchForm(request, authority, blank="All scopes"), dict[str, Any]()
    if form.is_valid():
        with form.catching_refusals():
            entries = search(authority, form.wanted()).filter(pk__lt=form.cleaned_data["before"] or MAX_EPOCH)
            found = list(entries.order_by("-pk")[: PAGE_SIZE + 1])
            context = {"entries": found[:PAGE_SIZE], "older": found[PAGE_SIZE:] and found[PAGE_SIZE - 1].pk}
    return form.page(request, "board/history/list.html", **context)


@page
def export(request: HttpRequest, authority: Authority) -> HttpResponseBase:
    form = SearchForm(request, authority, blank="All scopes")
    if (format := request.GET.get("format", "jsonl").strip().lower()) not in FORMATS:
        raise Invalid(f"The format must be {' or '.join(FORMATS)}.")
    if not form.is_valid():
        return form.page(request, "board/history/list.html")
    return export_response(request, search(authority, form.wanted()), format)


@page
def in_force(request: HttpRequest, authority: Authority) -> HttpResponse:
    form = InForceForm(request, authority, blank="Choose a scope")
    if form.is_valid() and "scope" in request.GET:
        with form.catching_refusals():
            typed, zone = form.cleaned_data["at"], parse_zone(form.cleaned_data["zone"])
            if typed and ":" not in typed:
                raise Invalid("Give the time of day too, like 2026-11-03 14:30.", field="at")
            span = parse_span(typed, zone, field="at") if typed else (None, None)
            then = in_force_at(authority, form.cleaned_data["scope"], *span)
            asked = f"{then.at.astimezone(zone):%Y-%m-%d %H:%M:%S} {zone}"
            return form.page(request, "board/history/in_force.html", then=then, asked=asked)
    return form.page(request, "board/history/in_force.html")


@page
def verify(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    form, result = VerifyForm(request.GET if "checkpoint" in request.GET else None), None
    if form.is_valid():
        with form.catching_refusals(), long_read():
            typed = form.cleaned_data["checkpoint"]
            result = verify_database.verify(authority, Checkpoint.parse(typed) if typed else None)
    return form.page(request, "board/history/verify.html", result=result)
