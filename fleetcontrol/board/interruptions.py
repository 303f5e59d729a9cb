"""The work that halts and endings have cut short: listed, exported, and marked as dealt with."""

from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse

from fleetcontrol.api.long_reads import interruptions_response
from fleetcontrol.audit.writing import write
from fleetcontrol.board.epochs import FilterForm
from fleetcontrol.board.forms import Form, ProseField
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.board.vouching import MAX_AT_ONCE, warn_if_masked
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.workers import interruptions as stored


class DealtWithForm(Form):
    note = ProseField(label="What did you find, or do?", help_text="Kept in the history.", required=False)


@page
def interruptions(request: HttpRequest, authority: Authority) -> HttpResponse:
    filters = FilterForm(initial={"scope": request.GET.get("scope", "").strip().lower()})
    filters.offer_scopes(authority, Act.READ, blank="All scopes")
    context = {"page": paged(request, _asked_for(request, authority)), "owns_any": bool(authority.tops(Act.DECIDE))}
    return DealtWithForm().page(request, "board/interruptions/page.html", filters=filters, **context)


@form_page
def deal_with(request: HttpRequest, authority: Authority) -> HttpResponse:
    """Either all that were ticked are marked, or none."""
    authority.require_somewhere(Act.DECIDE)
    form, scope = DealtWithForm.of(request), request.GET.get("scope", "")
    rows = [
        stored.find_interruption(authority, pk) for pk in _ticked((request.POST or request.GET).getlist("interruption"))
    ]
    back = reverse("board:interruptions", query={"scope": scope} if scope else None)
    if form.is_valid():
        with form.catching_refusals():
            if not rows:
                raise Invalid("Nothing was ticked. Go back and tick those that you have dealt with.")
            with write():
                for row in rows:
                    stored.deal_with(actor=authority.actor, interruption=row.pk, **form.cleaned_data)
            messages.info(request, f"Marked {len(rows)} interruption{pluralize(len(rows))} as dealt with.")
            warn_if_masked(request, form.cleaned_data["note"])
            return redirect(back)
    return form.page(request, "board/interruptions/deal_with.html", rows=rows, back=back)


@page
def export(request: HttpRequest, authority: Authority) -> HttpResponseBase:
    return interruptions_response(request, _asked_for(request, authority), "csv")


def _asked_for(request: HttpRequest, authority: Authority) -> QuerySet[Any]:
    dealt_with = None if request.GET.get("all") else False
    return stored.visible_interruptions(authority, scope=request.GET.get("scope", ""), dealt_with=dealt_with)


def _ticked(values: list[str]) -> set[int]:
    if len(values) > MAX_AT_ONCE or not all(each.isascii() and each.isdecimal() and len(each) < 19 for each in values):
        raise Invalid(f"Tick at most {MAX_AT_ONCE} of the interruptions on this page.")
    return set(map(int, values))
