"""Tripwires with their plots, the form that tries a limit on the last days, and what to paste into an alert sender."""

import shlex
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.http import urlencode

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import head
from fleetcontrol.board.forms import Form, scope_field
from fleetcontrol.board.manage.tokens import server_url
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.guard.narrowing import KINDS
from fleetcontrol.scopes.authority import Act, Authority, visible_entries
from fleetcontrol.tripwires.figures import Hearing, Recent, highest_now, past_use, recent_use
from fleetcontrol.tripwires.models import SPANS, Each, Measure, Terms, Then, Tripwire
from fleetcontrol.tripwires.pausing import halts_in_force
from fleetcontrol.tripwires.wires import add_tripwire, draft_tripwire, find_tripwire, remove_tripwire, visible_tripwires

_EVENTS = (Action.TRIPWIRE_TRIPPED, Action.ALARM_RAISED, Action.ALERTS_FIRED, Action.ALERTS_RESOLVED)
# Pages ask every second. A plot that is slow to add up is kept for many times as long as that took.
_SLOW_SECONDS, _KEPT_TIMES = 0.05, 30
_slow_plots: dict[tuple[int, datetime], tuple[float, Recent]] = {}


def _recent(wire: Tripwire) -> Recent:
    began, key = time.thread_time(), (wire.pk, wire.tripped_at or wire.created_at)
    for stale in [each for each, (until, _) in _slow_plots.copy().items() if until < time.monotonic()]:
        _slow_plots.pop(stale, None)
    if kept := _slow_plots.get(key):
        return kept[1]
    recent = recent_use(wire)
    if (took := time.thread_time() - began) > _SLOW_SECONDS:
        _slow_plots[key] = time.monotonic() + _KEPT_TIMES * took, recent
    return recent


@dataclass(frozen=True)
class Card:
    wire: Tripwire
    hearing: Hearing
    recent: Recent

    @property
    def figure(self) -> str:
        return self.wire.number(self.recent.now)

    @property
    def percent(self) -> str:
        share = 100 * self.recent.now / max(self.wire.most, 1)
        return "under 1%" if 0 < share < 1 else "over 999%" if share > 999 else f"{share:.0f}%"

    @property
    def pauses(self) -> list[int]:
        return list(halts_in_force().filter(stop_owner=self.wire.subject).order_by("pk").values_list("pk", flat=True))

    @property
    def plot(self) -> dict[str, str]:
        """In a box of 100 by 100, whose top is a little over the limit, or up to twice that for use that was."""
        most, points = max(self.wire.most, 1), self.recent.points
        top, width = min(max(1.25 * most, *points), 2 * most), 100 / len(points)
        steps = "".join(f"V{100 - 100 * min(point / top, 1):.1f}h{width:.3f}" for point in points)
        return {
            "outline": f"M0 100{steps}V100z",
            "limit": f"{100 - 100 * most / top:.1f}",
            "peak": self.wire.number(max(points)),
        }


@page
def tripwires(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    scope = request.GET.get("scope", "")
    listed = paged(request, visible_tripwires(authority, scope), size=12)
    events = visible_entries(authority).filter(authority.narrowed(scope, "scope"), action__in=_EVENTS)
    # Entries have no index by action, so only the latest are looked through.
    last = head()[0]
    context = {
        "page": listed,
        "cards": [Card(wire, Hearing.of(wire), _recent(wire)) for wire in listed.rows],
        "events": events.filter(pk__gt=last - 50_000).order_by("-pk")[:10],
        "scope": scope.strip() and authority.find(scope, retired_too=True).name,
        "may_add": bool(authority.tops(Act.ADMINISTER)),
    }
    return render(request, "board/tripwires/page.html", context)


class TripwireForm(Form):
    scope = scope_field()
    measure = forms.ChoiceField(
        label="Count",
        initial=Measure.USD,
        choices=[
            (Measure.USD, "Dollars spent on models"),
            (Measure.TOKENS, "Tokens"),
            (Measure.REQUESTS, "Requests"),
            (Measure.REPEATS, "Repeats of one tool call"),
            (Measure.ACTIONS, "Actions of any kind"),
            *((f"{Measure.ACTIONS}:{kind}", f"Actions of the kind {kind}") for kind in KINDS),
        ],
    )
    each = forms.ChoiceField(
        label="For",
        initial=Each.SCOPE,
        widget=forms.RadioSelect,
        choices=[(Each.SCOPE, "The whole scope, added up"), (Each.WORKER, "Each worker by itself")],
    )
    length = forms.IntegerField(
        label="In any", initial=1, min_value=1, widget=forms.TextInput({"inputmode": "numeric"})
    )
    unit = forms.TypedChoiceField(
        label="Unit", initial=3600, coerce=int, choices=[(size, f"{name}s") for size, name in SPANS.items()]
    )
    limit = forms.CharField(label="Limit", widget=forms.TextInput({"inputmode": "decimal", "autocomplete": "off"}))
    then = forms.ChoiceField(
        label="Over the limit",
        initial=Then.PAUSE,
        widget=forms.RadioSelect,
        choices=[(Then.PAUSE, "Pause, and call people. Only an owner resumes."), (Then.NOTIFY, "Only call people")],
    )

    def clean_limit(self) -> float | None:
        """Commas only as they part thousands: 1,5 may mean one and a half."""
        whole, dot, fraction = self.cleaned_data["limit"].removeprefix("$").replace(" ", "").partition(".")
        if not (whole or dot) and not self.fields["limit"].required:
            return None
        first, *thousands = whole.split(",")
        try:
            if all(len(each) == 3 for each in thousands):
                return float("".join([first, *thousands, dot, fraction]))
        except ValueError:
            pass
        raise forms.ValidationError("Use a number, like 1500 or 12.50.")

    def terms(self) -> Terms:
        given = self.cleaned_data
        measure, _, kind = given["measure"].partition(":")
        limit = 1 if given["limit"] is None else given["limit"]
        return Terms(
            given["scope"], measure, limit, given["length"] * given["unit"], given["each"], kind, given["then"]
        )


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form, trial = TripwireForm.of(request, initial={"scope": request.GET.get("scope")}), None
    form.offer_scopes(authority, Act.ADMINISTER)
    only_trying = "try" in request.POST
    form.fields["limit"].required = not only_trying
    if form.is_valid():
        with form.catching_refusals():
            if not only_trying:
                wire = add_tripwire(actor=authority.actor, terms=form.terms())
                messages.info(request, f"{wire.scope.name} has a tripwire at {wire.rule}.")
                return redirect("board:tripwires")
            trial = _trial(authority, form)
    form.fields["limit"].required = True
    if request.headers.get("HX-Request"):
        return render(request, "board/tripwires/trial.html", {"trial": trial, "form": form})
    return form.page(request, "board/tripwires/add.html", trial=trial)


def _trial(authority: Authority, form: TripwireForm) -> dict[str, Any]:
    terms, has_limit = form.terms(), form.cleaned_data["limit"] is not None
    wire = draft_tripwire(authority.find(terms.scope, Act.ADMINISTER), terms)
    # With no limit to try, one that nothing reaches saves the work of tripping.
    wire.limit = wire.limit if has_limit else 1e18
    past = past_use(wire)
    return {
        "wire": wire,
        "past": past,
        "peak": wire.amount(past.peak),
        "has_limit": has_limit,
        "is_over_now": has_limit and highest_now(wire) > wire.most,
        "hearing": Hearing.of(wire),
    }


@form_page
def remove(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    wire, form = find_tripwire(authority, id), Form.of(request)
    if form.is_valid():
        remove_tripwire(actor=authority.actor, tripwire_id=id)
        messages.info(request, f"Removed the tripwire at {wire.rule} from {wire.scope.name}.")
        return redirect("board:tripwires")
    return form.page(request, "board/tripwires/remove.html", wire=wire)


class SenderForm(Form):
    scope = scope_field("What an alert pauses, unless its labels name a scope or a worker.")


@page
def alerts(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    name = authority.find(request.GET.get("scope") or authority.tops()[0]).name
    form = SenderForm(initial={"scope": name})
    form.offer_scopes(authority, Act.READ)
    [server] = shlex.split(server_url(request))
    context = {"form": form, "scope": shlex.quote(name), "url": f"{server}/api/v1/alerts?{urlencode({'scope': name})}"}
    return render(request, "board/tripwires/alerts.html", context)
