"""Vouching for workers, one or many."""

import re

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse

from fleetcontrol.audit.writing import write
from fleetcontrol.board.forms import Form, reason_field
from fleetcontrol.board.pages import form_page
from fleetcontrol.epochs.publishing import MASKED_WARNING
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.validation.refusals import Invalid, NotFound
from fleetcontrol.validation.text import mask_secrets
from fleetcontrol.verdicts import vouching
from fleetcontrol.workers.models import Worker

# All of them are written in one transaction, which a stop would have to wait for.
MAX_AT_ONCE = 200
_TICK = re.compile("([0-9]{1,18}):([0-9]{1,18})")


class AttestForm(Form):
    reason = reason_field("How do you know that they stopped?", "Kept in the history under your name.")


@form_page
def attest(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    """Each `worker` is a row's id and the halt in which it was seen. Either all are vouched for, or none."""
    scope = authority.find(name, Act.DECIDE)
    given = request.POST or request.GET
    # Ticks from a table that keeps moving are first shown by name.
    form = AttestForm(initial={"reason": given.get("reason")}) if "review" in given else AttestForm.of(request)
    ticks = _ticks(given.getlist("worker"))
    rows = Worker.objects.filter(at_or_below(scope.name, "scope__name"), pk__in=ticks).select_related("scope")
    workers = [(row, ticks[row.pk]) for row in rows.order_by("worker_id", "pk")]
    if len(workers) != len(ticks):
        raise NotFound(f"Not all of those workers are in '{scope.name}', so nobody was vouched for.")
    # The search and the filter that the ticks were made under.
    view = QueryDict(given.get("view", "")[:2000]).urlencode()
    back = reverse("board:scope", args=[scope.name]) + f"?{view}" * bool(view)
    if form.is_valid():
        with form.catching_refusals():
            if not workers:
                raise Invalid("No worker was ticked. Go back and tick those that you can vouch for.")
            with write():
                for row, halt in workers:
                    vouching.attest(actor=authority.actor, worker=row.pk, seen_halt=halt, **form.cleaned_data)
            messages.info(request, f"You vouched for {len(workers)} worker{pluralize(len(workers))}.")
            warn_if_masked(request, form.cleaned_data["reason"])
            return redirect(back)
    vouching.note_shown(authority.actor, (row for row, _ in workers))
    return form.page(request, "board/worker/attest.html", scope=scope, workers=workers, view=view, back=back)


def warn_if_masked(request: HttpRequest, typed: str) -> None:
    if mask_secrets(typed) != typed:
        messages.warning(request, MASKED_WARNING)


def _ticks(values: list[str]) -> dict[int, int]:
    if len(values) > MAX_AT_ONCE:
        raise Invalid(f"Vouch for at most {MAX_AT_ONCE} workers at a time.")
    found = [match for value in values if (match := _TICK.fullmatch(value))]
    if len(found) != len(values):
        raise Invalid("That is not a list of workers. Tick them on the scope's page.")
    return {int(match[1]): int(match[2]) for match in found}
