"""A scope's readiness: its latest check, its drills, and what each worker has shown."""

from django.db.models import Case, When
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import Form
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.drills.checks import guarded, in_contact, skipped
from fleetcontrol.drills.readiness import check_readiness, latest_readiness
from fleetcontrol.drills.schedules import live_schedules
from fleetcontrol.drills.spares import spare_for
from fleetcontrol.fencing.coverage import fenceable
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.verdicts.tally import roster_under


@page
def readiness(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope = authority.find(name, retired_too=True)
    roster = roster_under(scope.name)
    workers = guarded(roster).annotate(
        in_contact=Case(When(in_contact(roster), then=True), default=False),
        fenceable=Case(When(fenceable(), then=True), default=False),
        checks=Case(When(kinds=[], then=False), default=True),
    )
    worst_first = workers.order_by("in_contact", "checks", "fenceable", "worker_id", "pk")
    context = {
        "scope": scope,
        "above": roster.standings[scope.pk].chain,
        "latest": latest_readiness([scope.pk]).get(scope.pk),
        "drills": paged(request, scope.drills.order_by("-pk"), size=5, parameter="drills"),
        "schedules": live_schedules().filter(scope=scope).order_by("kind"),
        "skipped": skipped(scope),
        "spare": spare_for(scope),
        "workers": paged(request, worst_first, size=20),
    }
    return render(request, "board/readiness/page.html", context)


@form_page
def check(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    scope, form = authority.find(name, Act.CHECK), Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            check_readiness(actor=authority.actor, scope=scope.name)
            return redirect("board:readiness", scope.name)
    return form.page(request, "board/readiness/check.html", scope=scope)
