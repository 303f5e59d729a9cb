"""The history of records, and a page for each."""

from typing import Any

from django.db.models import OuterRef, Q, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetcontrol.board.forms import Form, scope_field
from fleetcontrol.board.pages import page
from fleetcontrol.board.paging import paged
from fleetcontrol.epochs.history import end_of_halt, find_record, visible_records
from fleetcontrol.epochs.models import Record
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.workers.models import Ack, Attestation, Worker
from fleetcontrol.workers.roster import NO_HALT, present_during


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
    record = find_record(authority, number)
    context = {"record": record, "successor": Record.objects.filter(supersedes=record).first()}
    if record.halts and record.halt_epoch:
        context |= _halt(request, authority, record, record.halt_epoch)
    return render(request, "board/epochs/page.html", context)


def _halt(request: HttpRequest, authority: Authority, record: Record, first: int) -> dict[str, Any]:
    """Who was on the roster in the record's halt, each with its last word on that record before the halt ended."""
    end = end_of_halt(record.scope, first)
    last = end.stop_epoch if end else NO_HALT
    acks = Ack.objects.filter(row=OuterRef("pk"), enforced_epoch__gte=record.stop_epoch, enforced_epoch__lt=last)
    during = Q(halt_epoch=first) | Q(at__gte=record.halt_started_at)
    vouched = Attestation.objects.filter(during, Q(at__lte=end.effective_at) if end else Q(), row=OuterRef("pk"))
    workers = Worker.objects.filter(
        present_during(first, last),
        at_or_below(record.scope.name, "scope__name"),
        authority.within(column="scope__name"),
    ).annotate(
        last_ack=Subquery(acks.order_by("-enforced_epoch", "-seq", "-pk").values("pk")[:1]),
        vouched_by=Subquery(vouched.order_by("-pk").values("by")[:1]),
    )
    page = paged(request, workers.select_related("scope").order_by("worker_id", "pk"))
    said = Ack.objects.in_bulk([row.last_ack for row in page.rows if row.last_ack])
    rows = [
        {"worker": row, "ack": said.get(row.last_ack), "signed_off": first <= (row.signed_off_epoch or 0) < last}
        for row in page.rows
    ]
    return {"end": end, "page": page, "rows": rows}
